"""A simulated federation as a source. Coins decide who is a member."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedaudit.attacks.attack import Attack
from fedaudit.data.partition import Partition
from fedaudit.federation.defense import Defense
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.federations import Federations
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.source import Ensemble, Source
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import stream


@dataclass(frozen=True, eq=False)
class Simulation(Source):
    kind = "simulation"

    recipe: Recipe
    seed: int
    partition: Partition
    repeats: int = 1
    query_defenses: tuple[Defense, ...] = ()

    def __post_init__(self) -> None:
        colluders, clients = self.recipe.federation.colluders, len(self.partition.records)
        if colluders >= clients:
            cause = f"it is {colluders}, which leaves none of the {clients} sites to attack"
            raise InputError.at("federation.colluders", cause, f"Use at most {clients - 1}")

    def federations(
        self, attacks: tuple[Attack, ...] = (), candidates: int | None = None, references: int = 0
    ) -> Ensemble:
        drawn = self._draw(candidates)
        if (planted := self.recipe.dataset.planted) is not None:
            clients = len(drawn.always)
            shares = (planted[planted % clients == client] for client in range(clients))
            drawn = replace(drawn, always=tuple(map(np.append, drawn.always, shares)))
        federations = Federations(
            self.recipe,
            drawn,
            self.seed,
            self.repeats,
            references,
            attacks,
            self.query_defenses,
            has_decoy=bool(attacks),
        )
        return Ensemble(federations, federations)

    def with_attacker_records(self) -> tuple[Sequence[FederationJob], Ints]:
        targets = Federations(self.recipe, self._draw(None), self.seed, self.repeats).targets
        return targets, self.recipe.population.rows

    def _draw(self, count: int | None) -> CandidateSet:
        rng = stream(self.seed, "candidates")
        return CandidateSet.draw(self.recipe.dataset, self.partition, count, rng)
