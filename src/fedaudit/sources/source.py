"""What every source gives to the questions: federations to attack, and what it can show."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from fedaudit.attacks.attack import Attack
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.sources.federations import Federations
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.settings import MIN_CELL, SourceKind
from fedaudit.support.arrays import Ints


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The federations that are attacked, and those that the attacker trains for comparison."""

    targets: Federations
    references: Federations
    replays: Federations | None = None
    """The real run played again with other members, where the source allows that."""
    passed: tuple[tuple[Observer, Federations], ...] = ()
    """The run as seen by each observer who was passed a site's own models."""


class Source(ABC):
    """Where an audit's rounds and references come from."""

    kind: ClassVar[SourceKind]
    observers: ClassVar[tuple[Observer, ...]] = OBSERVERS
    """The observers whose view it can show."""

    recipe: Recipe
    """How a client trains, which is also how the attacker trains its references."""
    seed: int

    @abstractmethod
    def federations(
        self, attacks: tuple[Attack, ...] = (), candidates: int | None = None, references: int = 0
    ) -> Ensemble:
        """Return the federations that these attacks watch.

        Args:
            attacks: The attacks that observe each federation while it is played.
            candidates: How many records are in question. None means all of them.
            references: How many reference federations the attacker trains.
        """

    @abstractmethod
    def with_attacker_records(self) -> tuple[Sequence[FederationJob], Ints]:
        """Return the targets, and rows that an attacker may hold since they are no candidates."""

    @property
    def min_cell(self) -> int:
        """The fewest members, and non-members, for which a figure may be shown."""
        return MIN_CELL

    def offered(self, attacks: Sequence[Attack]) -> tuple[Attack, ...]:
        """Return the attacks that some observer of this source could run."""
        return tuple(attacks)

    def why_unable(self, attack: Attack) -> str | None:
        """Say why the source cannot feed an attack that a real observer could have run."""
        return None

    def credited(self, observer: Observer) -> Observer:
        """Return the observer of this source to whom an observer's attack is credited."""
        return observer
