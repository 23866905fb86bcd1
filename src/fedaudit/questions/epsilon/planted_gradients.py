"""The worst gradients for a claim about records or groups: huge, and each on a weight of its own.

Such a claim holds whatever the model is. So the arm's own trainer, with the smallest client's
sampling, clipping and noise, trains a linear model on which each planted unit moves one
weight alone. These are the gradient canaries of Nasr et al. (2023), many in each run.

At a small ε one unit barely shows through even half the noise. So the test of the curve plants a
crowd of units on each weight, and holds it against what the stated noise allows for such a crowd.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.special import ndtri

from fedaudit.data.naming import plural
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.federation.guarantee import Guarantee
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.privacy.accounting import for_group
from fedaudit.questions.epsilon.plant import (
    Plant,
    Vantage,
    records_in_unit,
    samples_of,
    stand_in_setup,
)
from fedaudit.sources.recipe import Recipe
from fedaudit.stats.tradeoff import CurveCheck, check_curve
from fedaudit.support.arrays import Bools, Floats
from fedaudit.support.seeding import derive_seed, stream

_WEIGHTS_IN_A_RUN = 500
_MOST_STEPS = 20_000
_STEP_SECONDS, _VALUE_SECONDS = 1e-3, 1e-8
_GRADIENT = 1e3
"""The size of a planted gradient, in clip norms."""
_BIAS = 1e9
"""In gradients. No training makes up for it, so every record is always as wrong as can be."""
_CROWD_SHIFT, _SHARED_CROWD_SHIFT = 1.5, 2.5
"""How many standard deviations a crowd moves its weight. One missing site takes the keener test."""
_LARGEST_CROWD = 12
_PLAIN_STEPS = {
    "optimizer": "sgd",
    "aggregator": "fedavg",
    "learning_rate": 1.0,
    "schedule": "constant",
    "momentum": 0.0,
    "weight_decay": 0.0,
    "max_grad_norm": None,
}
"""The ε of `dp-sgd` holds under any optimiser, and this one hides the least."""


@dataclass(frozen=True, eq=False)
class PlantedGradientRuns(Job):
    """Gives each weight's `coin`, true if its units were trained on, and how far it moved."""

    recipe: Recipe
    count: int
    """The weights in each run."""
    crowd: int
    """The units on each weight."""
    records: int | None
    """The records in each unit, if the units are groups."""
    vantage: Vantage
    seed: int
    numbers: tuple[int, ...]

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        model = ModelFactory.create(ModelSettings(hidden=[]), Path(), (self.count,), 2)
        defenses = self.recipe.defenses
        size = _GRADIENT * max(getattr(defense, "clip_norm", 1.0) for defense in defenses)
        network, planted = Network(model, self.seed, device), self._planted(size)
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
        federation = self.recipe.federation
        values = federation.rounds * federation.local_epochs * self._rows * self.count**2
        seconds = _steps(self.recipe) * _STEP_SECONDS + values * _VALUE_SECONDS
        return Effort(self.recipe, seconds=len(self.numbers) * seconds)

    @property
    def _rows(self) -> int:
        """The records on each weight."""
        return self.crowd * (self.records or 1)

    def _planted(self, size: float) -> Records:
        # No two are equal, since a trainer would rightly join equal records into one unit.
        sizes = (size * (1 + np.arange(self._rows) / self._rows)).astype(np.float32)
        features = np.kron(np.eye(self.count, dtype=np.float32), sizes[:, None])
        rows = np.arange(len(features))
        groups = rows // self.records if self.records else None
        return Records(features, rows, np.zeros_like(rows), groups)

    def _scores(self, network: Network, planted: Records, coins: Bools, number: int) -> Floats:
        sizes, setup = self.recipe.client_sizes, stand_in_setup(self.recipe, network.factory)
        if all(isinstance(defense, DPSGD) for defense in self.recipe.defenses):
            setup = replace(setup, federation=setup.federation.model_copy(update=_PLAIN_STEPS))
        holder, seed = _holder(self.recipe), derive_seed(self.seed, "run", number)
        held = coins.repeat(self._rows)
        clients = [planted.take(held if c == holder else slice(0)) for c in range(len(sizes))]
        moved = network.initial.new_zeros(network.layout.size)
        # All runs sample the same rounds, or the scores of one run would rise and fall together.
        simulator = Simulator(network, setup, clients, seed, self.recipe.defenses, self.seed)
        for before, seen in self.vantage.changes(simulator, holder):
            moved += seen - before
        right, wrong = network.layout.views(moved)["output.weight"].double()
        return np.asarray((right - wrong).numpy(force=True))


class PlantedGradients(Plant):
    attack = "planted-gradients"
    unit = "record"

    def __init__(self, recipe: Recipe, claim: Guarantee, wanted: int, seed: int) -> None:
        each, vantage = min(wanted, _WEIGHTS_IN_A_RUN), Vantage.of(recipe, claim)
        runs = max(1, min(math.ceil(wanted / each), _MOST_STEPS // _steps(recipe)))
        self.claim, self.count, self.observer = claim, runs * each, vantage.observer
        records = records_in_unit(recipe, claim) if claim.unit == "group" else None
        kind = f"groups of {plural(records, 'gradient')}" if records else "gradients"
        self.description = f"{self.count:,} planted {kind}, in {plural(runs, 'run')}"
        seed = derive_seed(seed, "planted gradients")
        self.calibration, self.judged = alone = [
            [PlantedGradientRuns(recipe, each, 1, records, vantage, seed, tuple(numbers))]
            for numbers in (range(-math.ceil(runs / 3), 0), range(runs))
        ]
        self._crowd = _crowd_for(
            claim, _SHARED_CROWD_SHIFT if vantage.own_clients else _CROWD_SHIFT
        )
        self._crowds = [[replace(job, crowd=self._crowd) for job in jobs] for jobs in alone]

    def jobs(self) -> list[Job]:
        return list(dict.fromkeys([*super().jobs(), *self._crowds[0], *self._crowds[1]]))

    def curve_check(self, outputs: Outputs) -> CurveCheck | None:
        if not self.tests_curve or not (samples := samples_of(outputs, *self._crowds)):
            return None
        allowed = self.claim if self._crowd == 1 else for_group(self.claim, self._crowd)
        check = check_curve(*samples[0], *samples[1], allowed.highest_tpr)
        return replace(check, units=self._crowd)


def _crowd_for(claim: Guarantee, wanted: float) -> int:
    """Return how many units to plant on a weight. Only a known mechanism allows several."""
    if not claim.mechanisms:
        return 1
    shift = math.sqrt(2) * float(ndtri(min(claim.auc_at_most, 0.999)))
    return int(np.clip(round(wanted / max(shift, 1e-9)), 1, _LARGEST_CROWD))


def _holder(recipe: Recipe) -> int:
    """Return the client with the fewest units, whose ε is the largest."""
    return int(np.argmin(recipe.client_groups or recipe.client_sizes))


def _steps(recipe: Recipe) -> int:
    """Return the steps of one run, with a few for what each round costs."""
    federation = recipe.federation
    batches = math.ceil(min(recipe.client_sizes) / federation.batch_size)
    return federation.rounds * (federation.local_epochs * batches + 3)
