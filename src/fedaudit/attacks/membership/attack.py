"""What a membership attack is: it observes inside a job, and later scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from fedaudit.attacks.membership.views import OutsiderView, RoundView, Situation
from fedaudit.federation.guarantee import Observer
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.usercode import Pluggable

Signals = Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Evidence:
    """The signals of several federations, stacked along a new first axis."""

    targets: Signals
    """Of the federations to be judged, whose coins are secret."""
    references: Signals
    """Of the attacker's own federations."""
    coins: Bools
    """A row for each reference: which candidates it trained on."""
    labels: Ints


class MembershipAttack(Pluggable, ABC):
    """Subclass `QueryAttack` or `RoundAttack`. An attack keeps no state."""

    name: ClassVar[str]
    observer: ClassVar[Observer]
    min_references: ClassVar[int] = 0
    """The fewest reference federations that `score` can do with."""

    def observer_in(self, situation: Situation) -> Observer | None:
        """The weakest observer who can run it here, if anybody can."""
        return self.observer if situation.has_server or self.observer != "server" else None

    @abstractmethod
    def score(self, evidence: Evidence) -> Floats:
        """A row for each target and a column for each candidate. Higher means "trained on"."""

    def details(self, evidence: Evidence) -> Mapping[str, float]:
        """Further figures for the report."""
        return {}

    @property
    def fingerprint(self) -> str:
        return self.origin.fingerprint if self.origin else self.name


class QueryAttack(MembershipAttack):
    """An attack on the answers of the served model."""

    observer = "outsider"

    def observe(self, view: OutsiderView) -> Signals:
        """By default the plain `answers`, which are asked for once and shared among attacks."""
        return {"answers": view.answers}

    @property
    def signal_set(self) -> str:
        return "answers" if type(self).observe is QueryAttack.observe else self.name


class RoundAttack(MembershipAttack):
    """An attack on the models that pass during training."""

    observer: ClassVar[Observer] = "participant"
    needs_holders_model: ClassVar[bool] = False
    """Whether it judges only the candidates of clients whose own models its observer receives."""

    @abstractmethod
    def observe(self, view: RoundView) -> Signals:
        """One number for each candidate under each name; nothing, if the round shows nothing.

        `score` gets each name's mean over the rounds, with NaN where there never was a number.
        """
