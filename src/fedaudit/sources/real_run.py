"""What a recording and a finished model share: one real training, with a split that no coin made.

The references are small federations of the records at hand, which stand in for the real one.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from fedaudit.attacks.attack import Attack, QueryAttack, RoundAttack
from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import PartitionSettings, partition
from fedaudit.federation.guarantee import Guarantee, NoGuarantee, Observer
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.federations import Federations
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.positions import AttackAssignment, AttackerPosition
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.settings import SiteSettings
from fedaudit.sources.source import Source
from fedaudit.support.arrays import Bools, Ints
from fedaudit.support.exhibits import Table
from fedaudit.support.seeding import stream

_MOST_LOCAL_CLIENTS = 4


class RealRun(Source):
    """One real training. The training records are its members, and the test records are not."""

    settings: SiteSettings

    @abstractmethod
    def target(self, candidates: CandidateSet, attacks: tuple[Attack, ...] = ()) -> Federations:
        """Return the real training as a federation that these attacks watch."""

    @property
    @abstractmethod
    def guarantees(self) -> Sequence[Guarantee] | NoGuarantee:
        """The guarantees that the run is shown to have, the main one first."""

    @property
    def verified(self) -> Sequence[Guarantee]:
        """The guarantees that the site's own ledger bears out, which rest on nobody's word."""
        return ()

    @property
    def refutations(self) -> list[str]:
        """The claims about the run that its models disprove."""
        return []

    @property
    def sent_beside(self) -> list[str] | None:
        """What the site sent beside its updates, by name and size, if that is known."""
        return None

    @property
    def tables(self) -> list[Table]:
        """What the report shows of the run itself."""
        return []

    @property
    def min_cell(self) -> int:
        return self.settings.min_cell

    def with_attacker_records(self) -> tuple[Sequence[FederationJob], Ints]:
        # Half of the held-out units are the attacker's own, and the rest are the non-members.
        dataset = self.recipe.dataset
        held_out = dataset.units[dataset.test]
        units = stream(self.seed, "attacker's half").permutation(np.unique(held_out))
        is_own = np.isin(held_out, units[::2])
        judged = replace(dataset, test=dataset.test[~is_own])
        target = self.target(local_candidates(judged, 1, None, self.seed))
        own = stream(self.seed, "attacker's order").permutation(dataset.test[is_own])
        return target.targets, own

    def local_references(
        self, candidates: CandidateSet, attacks: tuple[Attack, ...], count: int
    ) -> "LocalFederations":
        """Return `count` references, and a decoy if there are any."""
        recipe = sized_for(self.recipe, candidates)
        return LocalFederations(recipe, candidates, self.seed, 0, count, attacks, (), count > 0)


@dataclass(frozen=True, eq=False)
class LocalFederations(Federations):
    """Federations of the records at hand alone."""

    calibration_count: ClassVar[int] = 0
    """An attack that needs no references gets none, so that no approximation touches it."""

    @cached_property
    def placed(self) -> tuple[AttackAssignment, ...]:
        """Each attack from one position on all candidates, so that all signals line up."""
        holders = tuple(map(int, np.unique(self.candidate_set.holders)))
        return tuple(
            AttackAssignment(attack, observer, (AttackerPosition(self.node(observer), holders),))
            for attack in self.attacks
            if (observer := attack.observer_in(self.protocol))
        )

    @property
    def watching(self) -> tuple[AttackAssignment, ...]:
        """The assignments of the attacks that read rounds."""
        return tuple(own for own in self.placed if isinstance(own.attack, RoundAttack))

    @property
    def members(self) -> Bools:
        """Which candidates the real run trained on."""
        return np.isin(self.candidate_set.rows, self.recipe.dataset.train)

    def node(self, observer: Observer) -> int | None:
        """Return the client in whose place the observer attacks, if any."""
        return None

    def asked_with(self, assignment: AttackAssignment) -> tuple[AttackAssignment, ...]:
        fellows = self.placed_for(assignment.attack.question)
        return tuple(own for own in fellows if isinstance(own.attack, QueryAttack))


def local_candidates(dataset: Dataset, clients: int, count: int | None, seed: int) -> CandidateSet:
    """Share members and non-members out among the clients of local federations."""
    settings = PartitionSettings(clients=min(clients, _MOST_LOCAL_CLIENTS))
    pool = np.concatenate([dataset.train, dataset.test])
    shares = partition(dataset, settings, stream(seed, "local clients"), pool)
    drawn = CandidateSet.draw(dataset, shares, count, stream(seed, "candidates"))
    return replace(drawn, always=tuple(rows[np.isin(rows, dataset.train)] for rows in drawn.always))


def held_by(candidates: CandidateSet, client: int) -> CandidateSet:
    """Give all the candidates to one client."""
    always = np.concatenate(candidates.always)
    holders = np.full_like(candidates.holders, client)
    return replace(candidates, holders=holders, always=(*[always[:0]] * client, always))


def sized_for(recipe: Recipe, candidates: CandidateSet) -> Recipe:
    """Return the recipe with the clients' sizes that these candidates give."""
    drawn = np.bincount(candidates.holders, minlength=len(candidates.always))
    sizes = tuple(int(n) + len(rows) for n, rows in zip(drawn, candidates.always, strict=True))
    return replace(recipe, client_sizes=sizes)
