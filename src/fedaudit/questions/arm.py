"""One defence at one point of the sweep, with its data and model at hand."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import Partition
from fedaudit.data.settings import DataSettings
from fedaudit.federation.defense import Defense
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.view import FederationProtocol
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.questions.policy import Policy
from fedaudit.sources.recipe import Recipe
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


@dataclass(frozen=True, eq=False)
class Arm:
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

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(
            self.dataset,
            self.model,
            self.spec.federation,
            tuple(map(len, self.partition.records)),
            tuple(defense for defense in self.defenses if defense.changes_training),
            self.own_loop,
        )

    @property
    def query_defenses(self) -> tuple[Defense, ...]:
        return tuple(defense for defense in self.defenses if defense.changes_answers)

    @cached_property
    def protocol(self) -> FederationProtocol:
        return self.recipe.protocol(self.query_defenses)

    def limits(self, question: str) -> dict[str, float]:
        """The policy's limits on a question, by metric."""
        return self.spec.policy.limits(question) if self.spec.policy else {}
