"""The settings of DP-SGD that are tuned for utility, and the job that tries them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any, Self

import numpy as np
from torch import nn

from fedaudit.audit.remedies import SpecChange
from fedaudit.data.dataset import as_inputs
from fedaudit.data.naming import plural
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.models.settings import BACKBONE, BUILT_IN
from fedaudit.questions.arm import Arm
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Ints

AVERAGED_SHARES = (0.0, 0.25, 0.5)
"""The last parts of a run whose global models may be averaged."""
_ADAM_SCALE = 1 / 50
"""Adam's best rate is about this share of SGD's."""
_IMAGES_READ = 1000
_RESET = ("train", "momentum", "weight_decay", "max_grad_norm", "schedule", "aggregator")
"""Keys that were set for another loop or another learning rate."""


@dataclass(frozen=True)
class Knobs:
    """One way to train privately, in terms that can be changed one at a time."""

    reach: float = 64.0
    """The learning rate times the clip norm times the steps: how far the weights can travel."""
    epochs: int = 16
    """Over the whole run."""
    batches: int = 4
    """In an epoch. Large batches suit DP-SGD, since a step's noise is shared by its batch."""
    clip_norm: float = 1.0
    optimizer: str = "sgd"
    is_shared: bool = False
    is_centred: bool = False
    has_fewer_weights: bool = False
    averaged_share: float = 0.0


@dataclass(frozen=True)
class TuningSpace:
    """What a federation allows the search to change."""

    federation: FederationSettings
    planned_size: int
    """The sites' mean number of units, rounded."""
    needed: dict[str, Any]
    """The keys of `[model]` without which it cannot train privately."""
    centred: dict[str, Any]
    """The keys of `[model]` that centre its inputs, if any can."""
    fewer_weights: dict[str, Any]
    """The keys of `[model]` that leave fewer weights to take noise, if any can."""

    @classmethod
    def of(cls, arm: Arm) -> Self:
        recipe, model = arm.recipe, arm.spec.model
        is_pretrained = bool(model.weights or model.downloads_weights or model.kind == "hf")
        layers = arm.model.build(0).modules()
        has_batch_norm = any(
            isinstance(x, nn.modules.batchnorm._BatchNorm) and x.training for x in layers
        )
        needed: dict[str, Any] = {}
        fewer: dict[str, Any] = {}
        if is_pretrained and BACKBONE not in model.freeze:
            (needed if has_batch_norm else fewer).update(freeze=[BACKBONE])
        elif has_batch_norm and model.kind in BUILT_IN:
            needed = {"norm": "group"}
        if model.kind == "mlp" and not is_pretrained and model.hidden != []:
            fewer = {"hidden": []}
        can_centre = arm.dataset.is_images and not (is_pretrained or arm.model.normalization)
        size = _rounded(mean(recipe.client_groups or recipe.client_sizes))
        centred = {"normalize": _channel_scales(arm)} if can_centre else {}
        return cls(recipe.federation, max(1, round(size)), needed, centred, fewer)

    def change(self, knobs: Knobs, epsilon: float) -> SpecChange:
        """Return the change to the spec that trains with these knobs at this ε."""
        batch = math.ceil(self.planned_size / knobs.batches)
        batches = math.ceil(self.planned_size / batch)
        if knobs.is_shared:
            rounds, epochs, steps = knobs.epochs * batches, 1, knobs.epochs * batches
        else:
            epochs = math.ceil(knobs.epochs / self.federation.rounds)
            rounds = round(knobs.epochs / epochs)
            steps = rounds * epochs * batches
        scale = _ADAM_SCALE if knobs.optimizer != "sgd" else 1 / knobs.clip_norm
        rate = _rounded(knobs.reach / steps * scale)
        defaults, own = FederationSettings(), self.federation
        keys: dict[str, Any] = {k: None for k in _RESET if getattr(own, k) != getattr(defaults, k)}
        keys |= {"class_weights": None} if own.class_weights == "balanced" else {}
        keys |= {"rounds": rounds, "local_epochs": epochs, "batch_size": batch}
        keys |= {"optimizer": knobs.optimizer, "learning_rate": rate}
        defense: dict[str, Any] = {"name": "dp-sgd", "epsilon": epsilon}
        defense |= {"clip_norm": knobs.clip_norm, "planned_size": self.planned_size}
        words = [
            f"DP-SGD with ε = {epsilon:g} ({plural(steps, 'step')} in {plural(rounds, 'round')}, "
            f"batches of {batch:,}, {knobs.optimizer} at {rate:g}, clipped at {knobs.clip_norm:g})"
        ]
        model = dict(self.needed)
        if knobs.is_shared:
            keys["secure_aggregation"] = defense["shared_noise"] = True
            words.append("noise shared behind secure aggregation")
        if knobs.is_centred:
            model |= self.centred
            words.append("centred inputs")
        if knobs.has_fewer_weights:
            model |= self.fewer_weights
        words += [text for key, text in _MODEL_WORDS.items() if key in model]
        if (last := averaged_rounds(knobs.averaged_share, rounds)) > 1:
            keys["average_last"] = last
            words.append(f"the mean of the last {last} global models")
        return SpecChange(tuple(words), keys, defense, "dp-sgd", model)


_MODEL_WORDS = {
    "norm": "GroupNorm in place of BatchNorm",
    "freeze": "a frozen backbone",
    "hidden": "no hidden layer",
}


@dataclass(frozen=True, eq=False)
class UtilityTrial(Job):
    """Trains on these records of each client, with no attack.

    It gives the `utility` for each of `AVERAGED_SHARES`, and the figure of `chance`.
    """

    recipe: Recipe
    shares: tuple[Ints, ...]
    seed: int

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        dataset, task = self.recipe.dataset, self.recipe.model.task
        clients = [Records.of(dataset, rows) for rows in self.shares]
        simulator, rounds = self.recipe.simulator(clients, self.seed, device), self._rounds
        lasts = [averaged_rounds(share, rounds) for share in AVERAGED_SHARES]
        means = simulator.network.initial.new_zeros(len(lasts), simulator.network.layout.size)
        for round_ in simulator:
            for model, last in zip(means, lasts, strict=True):
                if round_.number > rounds - last:
                    model += simulator.served[0] / last
        test, measure = Records.of(dataset, dataset.test), task.utilities[task.utility].measure
        outcomes = [simulator.network.measure(task.outcomes, model, test) for model in means]
        with np.errstate(all="ignore"):
            utility, chance = list(map(measure, outcomes)), task.chance(task.utility, outcomes[0])
        return {"utility": np.array(utility), "chance": np.array(chance, dtype=float)}

    def effort(self) -> Effort:
        return Effort(self.recipe, 1, len(AVERAGED_SHARES) * len(self.recipe.dataset.test))

    @property
    def _rounds(self) -> int:
        return self.recipe.federation.rounds


def averaged_rounds(share: float, rounds: int) -> int:
    return max(1, int(share * rounds))


def _channel_scales(arm: Arm) -> dict[str, list[float]]:
    """Return each channel's mean and standard deviation on held-out images, to two digits."""
    pixels = as_inputs(arm.dataset.features[arm.dataset.test[:_IMAGES_READ]])
    means, spreads = pixels.mean((0, 2, 3)), pixels.std((0, 2, 3))
    return {"mean": list(map(_rounded, means)), "std": [_rounded(s) or 1.0 for s in spreads]}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
