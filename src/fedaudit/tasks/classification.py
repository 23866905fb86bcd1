"""One class for each record, learnt by cross-entropy. Classes lie along the last axis."""

import copy
from collections.abc import Callable, Mapping
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedaudit.data.naming import listing, plural
from fedaudit.stats.rates import proportion
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate
from fedaudit.tasks.task import ClassWeights, Task, Utility

_NEVER = -1e30
"""Stands for the logarithm of 0, which a defence may answer."""


def is_right(logits: Floats, labels: Array) -> Bools:
    """Whether each predicted class is the true one. An answer that is not a number is wrong."""
    right: Bools = np.isfinite(logits.max(axis=-1)) & (logits.argmax(axis=-1) == labels)
    return right


def _accuracy(outcomes: Floats) -> float:
    return float(is_right(outcomes[:, :-1], outcomes[:, -1]).mean())


def _largest_share(outcomes: Floats) -> float:
    return float(np.bincount(outcomes[:, -1].astype(int)).max() / len(outcomes))


class Classification(Task):
    name = "classification"
    reads = "class"
    utilities: ClassVar[Mapping[str, Utility]] = {
        "accuracy": Utility("accuracy", _accuracy, _largest_share, is_percentage=True),
    }
    _class_weights: Tensor | None = None

    def check_outputs(self, outputs: Tensor) -> None:
        # Log-probabilities need no refusal: they are logits of the same probabilities.
        if outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 1e-4:
            cause = "the model returns probabilities, which would train badly and hide leaks"
            remedy = "Remove the last softmax, so that it returns logits"
            raise InputError.at("model.name", cause, remedy)
        refuse_sigmoid(outputs)

    def record_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if type(self).record_losses is not Classification.record_losses:
            weights = self.record_weights(targets)
            return self.record_losses(outputs, targets) @ weights / weights.sum()
        by_class = None if self._class_weights is None else self._class_weights.to(outputs)
        return functional.cross_entropy(outputs, targets, by_class)

    def weighted(self, class_weights: ClassWeights, targets: Callable[[], Array]) -> Self:
        if class_weights is None:
            return self
        if class_weights == "balanced":
            counts = np.bincount(targets(), minlength=self.num_outputs)
            class_weights = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        if len(class_weights) != self.num_outputs:
            raise InputError.at(
                "federation.class_weights",
                f"it has {plural(len(class_weights), 'number')}, "
                f"for {plural(self.num_outputs, 'class')}",
                f"Give one for each of {listing(self.names, 20)}, in that order",
            )
        task = copy.copy(self)
        task._class_weights = torch.tensor(class_weights, dtype=torch.float32)
        return task

    def record_weights(self, targets: Tensor) -> Tensor:
        if self._class_weights is None:
            return super().record_weights(targets)
        return self._class_weights.to(targets.device)[targets]

    def signal(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs.numpy(force=True).astype(np.float64)
        return torch.from_numpy(log_odds(logits, targets.numpy(force=True)))

    def estimate(self, utility: str, outcomes: Floats, groups: Ints | None) -> Estimate:
        if self.utilities[utility].measure is not _accuracy:
            return super().estimate(utility, outcomes, groups)
        right = is_right(outcomes[..., :-1], outcomes[..., -1])
        if len(right) == 1 and groups is None:
            return proportion(right[0])
        units = np.arange(right.shape[1]) if groups is None else groups
        return proportion(right.ravel(), np.tile(units, len(right)))

    def random_targets(self, targets: Array, rng: np.random.Generator) -> Array:
        return rng.integers(self.num_outputs, size=len(targets))


def refuse_sigmoid(outputs: Tensor) -> None:
    if outputs.grad_fn is not None and outputs.grad_fn.name().startswith("Sigmoid"):
        cause = "the model ends in a sigmoid, which would train badly and hide leaks"
        raise InputError.at("model.name", cause, "Remove it, so that the model returns logits")


def log_odds(logits: Floats, labels: Ints) -> Floats:
    """ln(p / (1 − p)) of the given class, which tells 1 − 10⁻²⁰ from 1."""
    others = np.maximum(logits, _NEVER)
    index = np.broadcast_to(labels, logits.shape[:-1])[..., None]
    own = np.take_along_axis(others, index, axis=-1)[..., 0]
    np.put_along_axis(others, index, -np.inf, axis=-1)
    top = others.max(axis=-1)
    odds: Floats = own - top - np.log(np.exp(others - top[..., None]).sum(axis=-1))
    return odds
