"""What a defence is: settings, hooks, and a formal guarantee or the reason for having none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedaudit.federation.aggregation import AggregationHook
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.training import LocalTraining
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Array, Floats
from fedaudit.support.errors import Fault
from fedaudit.support.exhibits import Exhibit
from fedaudit.support.settings import Settings
from fedaudit.support.usercode import Pluggable, UserCode

Query = Callable[[Array], Floats]
"""A served model: from features as stored, such as 8-bit images, to logits or log-probabilities."""


@dataclass(frozen=True, eq=False)
class Setup:
    """The public facts of the federation that a defence is put into."""

    federation: FederationSettings
    model: ModelFactory
    client_sizes: tuple[int, ...]
    """The records that each client plans to train on. No coin of a game changes these."""
    feature_type: str = "uint8"
    largest_group: int | None = None
    """The most records in one group, where the data has groups."""
    own_loop: UserCode | None = None
    """The function that `federation.train` names."""
    population: Records | None = None
    """Records that no client trains on, and that an observer may hold."""
    client_groups: tuple[int, ...] = ()
    """The groups that each client plans to train on, where that is known."""

    @property
    def has_groups(self) -> bool:
        return self.largest_group is not None

    def training(self, defenses: Sequence["Defense"] = ()) -> LocalTraining:
        """Return how the clients train under these defences."""
        training = replace(LocalTraining.of(self.federation), own_loop=self.own_loop)
        for defense in defenses:
            training = defense.in_training(training, self)
        return training


@dataclass(frozen=True, eq=False)
class Host:
    """What the owner of a served model has to defend it with."""

    own: Records
    """The owner's training records. A server's are those of every client."""
    aggregation_group: Sequence[Records]
    """The training records of each client whose model it averages, its own included."""
    num_classes: int


class Defense(Pluggable, Settings):
    """The base of every defence. Its fields are its keys in the spec. Override what it needs."""

    name: ClassVar[str]
    reads_records: ClassVar[bool] = False
    """Whether it reads training records outside any accounting, which voids a stack's ε."""
    works_on_sums: ClassVar[bool] = False
    """Whether its part in aggregation can do without single updates at the server."""

    def faults(self, setup: Setup) -> list[Fault]:
        """Return the reasons why the defence cannot work here, each at one of its keys or none."""
        return []

    def guarantees(self, setup: Setup) -> Sequence[Guarantee] | NoGuarantee:
        """Return what is proven of the defence in this federation, the main claim first."""
        return NoGuarantee("It is a heuristic, with no formal guarantee.")

    def exhibits(self, setup: Setup) -> Sequence[Exhibit]:
        """Return what a report should show of the defence that needs no training."""
        return ()

    def caveats(self, setup: Setup) -> Sequence[str]:
        """Return what `check` and a report should say of the defence beside the verdict."""
        return ()

    def in_training(self, training: LocalTraining, setup: Setup) -> LocalTraining:
        """Change how clients train."""
        return training

    def in_aggregation(self, setup: Setup, rng: np.random.Generator) -> AggregationHook | None:
        """Return a new hook for one federation's aggregator, drawing its noise from `rng`."""
        return None

    def at_query(self, query: Query, host: Host) -> Query:
        """Return the served model as the outsider meets it, behind this defence."""
        return query

    @property
    def fingerprint(self) -> str:
        code = self.origin.fingerprint if self.origin else type(self).__qualname__
        return f"{code} {self.model_dump_json()}"

    @property
    def changes_training(self) -> bool:
        """Whether the defence changes training.

        If not, its arm shares the undefended federations.
        """
        return self._overrides("in_training") or self.changes_aggregation

    @property
    def changes_aggregation(self) -> bool:
        return self._overrides("in_aggregation")

    @property
    def changes_answers(self) -> bool:
        return self._overrides("at_query")

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Defense, hook)
