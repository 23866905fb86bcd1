"""The worst gradients for a claim about records: each is huge, and has a coordinate to itself.

Such a claim holds whatever the model is. So the arm's own trainer, with the smallest client's
sampling, clipping, noise and optimiser, trains a linear model on which record i moves weight i
alone. These are the gradient canaries of Nasr et al. (2023), many in each run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import Guarantee
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.questions.epsilon.plant import Plant, stand_in_setup
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Bools, Floats
from fedaudit.support.seeding import derive_seed, stream

_MOST_IN_A_RUN = 2000
_MOST_STEPS = 20_000
_STEP_SECONDS = 6e-4
_GRADIENT = 1e3
"""In clip norms."""
_BIAS = 1e9
"""In gradients. No training makes up for it, so every record is always as wrong as can be."""


@dataclass(frozen=True, eq=False)
class PlantedGradientRuns(Job):
    """Gives each planted record's `coin`, and its `score`: how far its own weights moved."""

    recipe: Recipe
    count: int
    """In each run."""
    sees_updates: bool
    """Whether the observer gets the holder's own models, or only what is made of them."""
    seed: int
    numbers: tuple[int, ...]

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        model = ModelFactory.create(ModelSettings(hidden=[]), Path(), (self.count,), 2)
        defenses = self.recipe.defenses
        size = _GRADIENT * max(getattr(defense, "clip_norm", 1.0) for defense in defenses)
        features = np.eye(self.count, dtype=np.float32) * np.float32(size)
        planted = Records(features, np.arange(self.count), np.zeros(self.count, np.int64))
        network = Network(model, self.seed, device)
        network.layout.views(network.initial.zero_())["output.bias"][1] = _BIAS * size
        coins = [stream(self.seed, "coins", n).random(self.count) < 0.5 for n in self.numbers]
        try:
            scores = [
                self._scores(network, planted, own, number)
                for own, number in zip(coins, self.numbers, strict=True)
            ]
        except Exception:
            # A defence of the user's may be written for their model alone.
            if not any(defense.origin for defense in defenses):
                raise
            return {"coin": np.zeros(0, np.bool_), "score": np.zeros(0)}
        return {"coin": np.concatenate(coins), "score": np.nan_to_num(np.concatenate(scores))}

    def effort(self) -> Effort:
        seconds = len(self.numbers) * _steps(self.recipe) * _STEP_SECONDS
        return Effort(self.recipe, seconds=seconds)

    def _scores(self, network: Network, planted: Records, coins: Bools, number: int) -> Floats:
        sizes, setup = self.recipe.client_sizes, stand_in_setup(self.recipe, network.factory)
        holder, seed = int(np.argmin(sizes)), derive_seed(self.seed, "run", number)
        clients = [planted.take(coins if c == holder else slice(0)) for c in range(len(sizes))]
        moved = network.initial.new_zeros(network.layout.size)
        # All runs sample the same rounds, or the scores of one run would rise and fall together.
        for round_ in Simulator(network, setup, clients, seed, self.recipe.defenses, self.seed):
            after = round_.after[round_.topology.model_of[holder]]
            if (seen := round_.sent_by(holder) if self.sees_updates else after) is not None:
                moved += seen - round_.received_by(holder)
        right, wrong = network.layout.views(moved)["output.weight"].double()
        return np.asarray((right - wrong).numpy(force=True))


class PlantedGradients(Plant):
    attack = "planted-gradients"
    unit = "record"

    def __init__(self, recipe: Recipe, claim: Guarantee, wanted: int, seed: int) -> None:
        each = min(wanted, _MOST_IN_A_RUN, *recipe.client_sizes)
        runs = max(1, min(math.ceil(wanted / each), _MOST_STEPS // _steps(recipe)))
        self.claim, self.count = claim, runs * each
        sees_updates = recipe.protocol().recipient("updates") in claim.observers
        self.observer = recipe.protocol().recipient("updates" if sees_updates else "global-models")
        self.description = f"{self.count:,} planted gradients, in {plural(runs, 'run')}"
        seed = derive_seed(seed, "planted gradients")
        self.calibration, self.judged = (
            [PlantedGradientRuns(recipe, each, sees_updates, seed, tuple(numbers))]
            for numbers in (range(-math.ceil(runs / 3), 0), range(runs))
        )


def _steps(recipe: Recipe) -> int:
    """Of one run, with a few for what each round costs."""
    federation = recipe.federation
    batches = math.ceil(min(recipe.client_sizes) / federation.batch_size)
    return federation.rounds * (federation.local_epochs * batches + 3)
