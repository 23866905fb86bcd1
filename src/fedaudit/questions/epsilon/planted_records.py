"""The worst records for a claim about records or groups: random patterns under random labels.

They replace the records of the smallest client, whose ε is the largest, and each is trained on by
a fair coin. A planted group is one pattern several times over. The other clients hold no records,
so that nothing else hides them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fedaudit.federation.guarantee import Guarantee
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.epsilon.plant import Plant, Vantage, records_in_unit
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Floats
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.tasks.task import Measure


@dataclass(frozen=True, eq=False)
class PlantedRecordsRun(Job):
    """Gives each planted record's `coin`, and its `score`: how far the updates favoured it."""

    recipe: Recipe
    count: int
    records: int | None
    """The records in each unit, if the units are groups."""
    vantage: Vantage
    seed: int

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        sizes = self.recipe.client_sizes
        holder = int(np.argmin(sizes))
        task, rng = self.recipe.model.task, stream(self.seed, "patterns")
        canaries = task.canaries(self.recipe.dataset, self.count, rng)
        planted = Records.of(canaries, canaries.train)
        coins = stream(self.seed, "coins").random(self.count) < 0.5
        members = np.flatnonzero(coins).repeat(self.records or 1)
        held = replace(planted.take(members), groups=members if self.records else None)
        clients = [held if c == holder else held.take(slice(0)) for c in range(len(sizes))]
        simulator = self.recipe.simulator(clients, self.seed, device)
        scores = np.zeros(self.count)
        for before, seen in self.vantage.changes(simulator, holder):
            scores += _gain(simulator.network, planted, before, seen)
        return {"coin": coins, "score": np.nan_to_num(scores)}

    def effort(self) -> Effort:
        share = self.count * (self.records or 1) / 2 / sum(self.recipe.client_sizes)
        return Effort(self.recipe, share, queries=2 * self.count * self.recipe.federation.rounds)


class PlantedRecords(Plant):
    attack = "planted-records"
    unit = "record"
    has_independent_scores = False

    def __init__(self, recipe: Recipe, claim: Guarantee, count: int, seed: int) -> None:
        vantage = Vantage.of(recipe, claim)
        self.claim, self.count, self.observer = claim, count, vantage.observer
        records = records_in_unit(recipe, claim) if claim.unit == "group" else None
        self.description = f"{count:,} planted {claim.unit}s, in one run"
        seeds = (derive_seed(seed, "planted records", use) for use in ("calibration", "judged"))
        self.calibration, self.judged = (
            [PlantedRecordsRun(recipe, count, records, vantage, own)] for own in seeds
        )


def _gain(network: Network, records: Records, before: Tensor, after: Tensor) -> Floats:
    def change(measure: Measure) -> Floats:
        return network.measure(measure, after, records) - network.measure(measure, before, records)

    return network.task.canary_gains(change, records.targets())
