"""The worst records for a claim about records: random patterns under random labels.

They replace the records of the smallest client, whose ε is the largest, and each is trained on by
a fair coin. The other clients stay away, so that nothing else hides them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedaudit.federation.guarantee import Guarantee
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.epsilon.plant import Plant
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Floats
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.tasks.task import Measure


@dataclass(frozen=True, eq=False)
class PlantedRecordsRun(Job):
    """Gives each planted record's `coin`, and its `score`: how far the updates favoured it."""

    recipe: Recipe
    count: int
    sees_updates: bool
    """Whether the observer gets the holder's own models, or only what is made of them."""
    seed: int

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        sizes = self.recipe.client_sizes
        holder = int(np.argmin(sizes))
        task, rng = self.recipe.model.task, stream(self.seed, "patterns")
        canaries = task.canaries(self.recipe.dataset, self.count, rng)
        planted = Records.of(canaries, canaries.train)
        coins = stream(self.seed, "coins").random(self.count) < 0.5
        clients = [planted.take(coins if c == holder else slice(0)) for c in range(len(sizes))]
        simulator = self.recipe.simulator(clients, self.seed, device)
        scores = np.zeros(self.count)
        for round_ in simulator:
            before = round_.received_by(holder)
            after = round_.after[round_.topology.model_of[holder]]
            if (seen := round_.sent_by(holder) if self.sees_updates else after) is not None:
                scores += _gain(simulator.network, planted, before, seen)
        return {"coin": coins, "score": np.nan_to_num(scores)}

    def effort(self) -> Effort:
        share = self.count / 2 / sum(self.recipe.client_sizes)
        return Effort(self.recipe, share, queries=2 * self.count * self.recipe.federation.rounds)


class PlantedRecords(Plant):
    attack = "planted-records"
    unit = "record"
    has_independent_scores = False

    def __init__(self, recipe: Recipe, claim: Guarantee, count: int, seed: int) -> None:
        self.claim, self.count, self.observer = claim, count, claim.observers[-1]
        self.description = f"{count:,} planted records, in one run"
        sees_updates = recipe.protocol().recipient("updates") in claim.observers
        self.calibration, self.judged = (
            [
                PlantedRecordsRun(
                    recipe, count, sees_updates, derive_seed(seed, "planted records", use)
                )
            ]
            for use in ("calibration", "judged")
        )


def _gain(network: Network, records: Records, before: Tensor, after: Tensor) -> Floats:
    def change(measure: Measure) -> Floats:
        return network.measure(measure, after, records) - network.measure(measure, before, records)

    return network.task.canary_gains(change, records.targets())
