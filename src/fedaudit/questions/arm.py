"""One defence at one point of the sweep, with its data and model at hand."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import Partition
from fedaudit.data.settings import DataSettings
from fedaudit.federation.defense import Defense
from fedaudit.federation.guarantee import HONEST, Guarantee, NoGuarantee, Observer
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.view import FederationProtocol
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.questions.policy import Policy
from fedaudit.questions.registry import QUESTIONS
from fedaudit.sources.real_run import RealRun
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.settings import MIN_CELL
from fedaudit.sources.simulation import Simulation
from fedaudit.sources.source import Source
from fedaudit.support.settings import Settings
from fedaudit.support.usercode import UserCode

_Table = TypeVar("_Table", bound=Settings)


class SpecTables(Protocol):
    """What a game reads of a spec."""

    @property
    def seed(self) -> int: ...
    @property
    def repeats(self) -> int: ...
    @property
    def base(self) -> Path: ...
    @property
    def data(self) -> DataSettings: ...
    @property
    def model(self) -> ModelSettings: ...
    @property
    def federation(self) -> FederationSettings: ...
    @property
    def policy(self) -> Policy | None: ...
    def table(self, kind: type[_Table]) -> _Table | None: ...


def questions_of(spec: SpecTables) -> list[str]:
    """Return the names of the questions that a spec asks."""
    return [name for name in QUESTIONS if getattr(spec, name, None) is not None]


def cells_of(spec: SpecTables, *, has_server: bool) -> list[tuple[str, Observer]]:
    """Return each question of a spec with each observer who exists and has to find out."""
    return [
        (name, observer)
        for name in questions_of(spec)
        for observer in QUESTIONS[name].observers
        if observer != "server" or has_server
        if observer in HONEST or getattr(getattr(spec, name), "malicious", False)
    ]


@dataclass(frozen=True, eq=False)
class Arm:
    """What a game is made from: one simulated defence, one site of a recording, or one model."""

    name: str
    """`none`, a defence's name or label, or a stack's names joined by `+`."""
    place: str
    """Where the spec describes its defence, such as `defenses[0]`, for errors."""
    swept: Mapping[str, Any]
    spec: SpecTables
    """With the swept keys set."""
    defenses: tuple[Defense, ...]
    dataset: Dataset
    model: ModelFactory
    partition: Partition
    """The same for every defence, so that arms differ in nothing else."""
    own_loop: UserCode | None = None
    real_run: RealRun | None = None
    """The recording or the finished model that is audited. A simulated arm has none."""
    loop_guarantee: Guarantee | NoGuarantee | None = None
    """What watching `own_loop` has shown, if it uses Opacus."""

    @cached_property
    def source(self) -> Source:
        """Where the rounds and the references come from."""
        spec = self.spec
        return self.real_run or Simulation(
            self.recipe, spec.seed, self.partition, spec.repeats, self.query_defenses
        )

    @cached_property
    def recipe(self) -> Recipe:
        """How the clients train."""
        if self.real_run:
            return self.real_run.recipe
        groups, shares = self.dataset.groups, self.partition.records
        return Recipe(
            self.dataset,
            self.model,
            self.spec.federation,
            tuple(map(len, shares)),
            tuple(defense for defense in self.defenses if defense.changes_training),
            self.own_loop,
            () if groups is None else tuple(len(np.unique(groups[rows])) for rows in shares),
        )

    @property
    def query_defenses(self) -> tuple[Defense, ...]:
        return tuple(defense for defense in self.defenses if defense.changes_answers)

    @cached_property
    def protocol(self) -> FederationProtocol:
        return self.recipe.protocol(self.query_defenses)

    @property
    def questions(self) -> list[str]:
        return questions_of(self.spec)

    @property
    def cells(self) -> list[tuple[str, Observer]]:
        """Each question that is asked, with each observer of the source who can be judged on it."""
        cells = cells_of(self.spec, has_server=self.recipe.federation.has_server)
        return list(dict.fromkeys((name, self.source.credited(who)) for name, who in cells))

    def can_play(self, question: str) -> bool:
        """Tell whether the source shows a question to any observer who can attack it."""
        asked, source = QUESTIONS[question], self.source
        return source.kind in asked.sources and bool(set(asked.observers) & set(source.observers))

    @property
    def has_real_sites(self) -> bool:
        """Whether the simulated clients are the data's own sites."""
        return self.real_run is None and self.spec.federation.partition == "site"

    @cached_property
    def small_sites(self) -> list[int]:
        """The clients that are real sites with too few people to be named in a report."""
        records = self.partition.records if self.has_real_sites else ()
        people = (len(np.unique(self.dataset.units[rows])) for rows in records)
        return [client for client, count in enumerate(people) if count < MIN_CELL]

    @cached_property
    def client_names(self) -> tuple[str, ...]:
        """The names that a report may show. A real run is not broken down by client."""
        hidden = {client: f"small site {n}" for n, client in enumerate(self.small_sites, 1)}
        names = () if self.real_run else self.partition.names
        return tuple(hidden.get(client, name) for client, name in enumerate(names))

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        """The names that a report may show."""
        dataset = self.dataset
        pairs = np.unique([dataset.labels, dataset.units], axis=1)
        people = np.bincount(pairs[0], minlength=len(dataset.class_names))
        rare = np.flatnonzero((people > 0) & (people < self.source.min_cell)).tolist()
        hidden = {label: f"rare class {n}" for n, label in enumerate(rare, 1)}
        return tuple(hidden.get(label, name) for label, name in enumerate(dataset.class_names))

    def limits(self, question: str) -> dict[str, float]:
        """Return the policy's limits on a question, by metric."""
        return self.spec.policy.limits(question) if self.spec.policy else {}
