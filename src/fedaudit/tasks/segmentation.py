"""A class for each pixel or voxel. Outputs are (records, classes, ...), background first.

A pixel whose target is no class is not annotated, and counts in no loss, figure or signal.
"""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedaudit.data.dataset import Dataset
from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.tasks.classification import listed_weights, refuse_probabilities
from fedaudit.tasks.task import ClassWeights, Task, Utility

_SMOOTHING = 1.0
"""Added above and below in the soft Dice, so that it is 1 where nothing is there or drawn."""
_MOST_LOSS = 1e4
_RANDOM_CELLS = 4


def _counts(outcomes: Floats) -> tuple[Floats, Floats, Floats]:
    """Return for each record and structure how many pixels were found, are true and were drawn."""
    found, true, drawn = (part[:, 1:] for part in np.hsplit(outcomes, 3))
    return found, true, drawn


def _mean_ratio(above: Floats, below: Floats, true: Floats) -> float:
    """Return the mean ratio over the structures that are there."""
    return float(np.mean(above[true > 0] / below[true > 0])) if true.any() else math.nan


def _dice(outcomes: Floats) -> float:
    found, true, drawn = (part.sum(axis=0) for part in _counts(outcomes))
    return _mean_ratio(2 * found, true + drawn, true)


def _iou(outcomes: Floats) -> float:
    found, true, drawn = (part.sum(axis=0) for part in _counts(outcomes))
    return _mean_ratio(found, true + drawn - found, true)


def _record_dice(outcomes: Floats) -> float:
    found, true, drawn = _counts(outcomes[_counts(outcomes)[1].any(axis=1)])
    scores = 2 * found / np.maximum(true + drawn, 1) * (true > 0)
    return float(np.mean(scores.sum(axis=1) / (true > 0).sum(axis=1))) if len(true) else math.nan


def _drawn_everywhere(measure: Callable[[Floats], float]) -> Callable[[Floats], float]:
    """Return the figure with each structure drawn everywhere, which no random guess beats."""

    def chance(outcomes: Floats) -> float:
        true = np.hsplit(outcomes, 3)[1]
        everything = np.broadcast_to(true.sum(axis=1, keepdims=True), true.shape)
        return measure(np.hstack([true, true, everything]))

    return chance


def _outlines(masks: Tensor, is_known: Tensor) -> Tensor:
    """Return the annotated pixels that have an annotated neighbour of another class."""
    pool = functional.max_pool2d if masks.ndim == 3 else functional.max_pool3d

    def largest_near(values: Tensor) -> Tensor:
        # Unlike the padding of a pool, this also suits a side of one pixel.
        known = values.where(is_known, -math.inf)[:, None]
        return pool(functional.pad(known, [1, 1] * (masks.ndim - 1), "replicate"), 3, 1)[:, 0]

    return (largest_near(masks.float()) != -largest_near(-masks.float())) & is_known


class Segmentation(Task):
    """A class for each pixel, learnt by cross-entropy plus each record's soft Dice loss."""

    name = "segmentation"
    reads = "mask"
    utilities: Mapping[str, Utility] = {
        "dice": Utility("Dice", _dice, _drawn_everywhere(_dice)),
        "record_dice": Utility("Dice per record", _record_dice, _drawn_everywhere(_record_dice)),
        "iou": Utility("mean IoU", _iou, _drawn_everywhere(_iou)),
    }
    _class_weights: Tensor | None = None

    def output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.num_outputs, *input_shape[1:])

    def check_outputs(self, outputs: Tensor) -> None:
        refuse_probabilities(outputs)

    def record_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logs, truth = outputs.flatten(2).log_softmax(1), self._one_hot(targets).to(outputs.dtype)
        weighted = truth
        if self._class_weights is not None:
            weighted = truth * self._class_weights.to(outputs)[:, None]
        total = weighted.sum((1, 2))
        entropy = -(logs * weighted).sum((1, 2)) / total.where(total > 0, 1)
        drawn, true = logs[:, 1:].exp() * truth.sum(1, keepdim=True), truth[:, 1:]
        dice = (2 * (drawn * true).sum(2) + _SMOOTHING) / ((drawn + true).sum(2) + _SMOOTHING)
        return entropy + 1 - dice.mean(1)

    def weighted(self, class_weights: ClassWeights, targets: Callable[[], Array]) -> Self:
        """Return the task with each class's pixels weighted in the cross-entropy."""
        if class_weights is None:
            return self
        if class_weights == "balanced":
            class_weights = (1 / np.maximum(self._pixel_counts(targets()).sum(axis=0), 1)).tolist()
        assert not isinstance(class_weights, str | None)
        task = copy.copy(self)
        task._class_weights = listed_weights(class_weights, self.names, "class")
        return task

    def signal(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return minus the root of the summed cross-entropy, of all pixels and of the outlines.

        The background's mean log odds say more about a model's confidence than about its
        members. Under a logarithm, an empty slice would count for as much as a full one.
        """
        is_known = (targets >= 0) & (targets < self.num_outputs)
        logs = outputs.double().log_softmax(1).gather(1, (targets * is_known)[:, None])[:, 0]
        losses = (-logs.clamp(min=-_MOST_LOSS)).where(is_known, 0)
        sums = [part.flatten(1).sum(1) for part in (losses, losses * _outlines(targets, is_known))]
        return -torch.stack(sums, dim=1).sqrt()

    def outcomes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Count each class's pixels that were found, then its true ones, then those drawn."""
        is_answered = outputs.amax(1).isfinite().flatten(1)[:, None]
        true = self._one_hot(targets)
        drawn = self._one_hot(outputs.argmax(1)) & is_answered & true.any(1, keepdim=True)
        return torch.cat([part.sum(2) for part in (true & drawn, true, drawn)], dim=1).double()

    def strata(self, dataset: Dataset) -> tuple[Ints, tuple[str, ...]]:
        """Return the source's own classes if it has any, or else each record's rarest structure."""
        if dataset.num_classes > 1:
            return dataset.labels, dataset.class_names
        assert dataset.targets is not None
        has = self._pixel_counts(dataset.targets)
        rarity = np.where(has > 0, (has > 0).sum(axis=0), np.inf)
        rarity[:, 0] = len(dataset) + 1
        present, strata = np.unique(rarity.argmin(axis=1), return_inverse=True)
        names = ["no structure", *(f"with {name}" for name in self.names[1:])]
        return strata, tuple(names[kind] for kind in present)

    def random_targets(self, targets: Array, rng: np.random.Generator) -> Array:
        """Draw large cells of random classes. The gradients of random pixels would cancel out."""
        sides = targets.shape[1:]
        cells = rng.integers(self.num_outputs, size=(len(targets), *[_RANDOM_CELLS] * len(sides)))
        places = np.ix_(*(np.arange(side) * _RANDOM_CELLS // side for side in sides))
        return np.asarray(cells.astype(targets.dtype)[:, *places])

    def _pixel_counts(self, masks: Array) -> Ints:
        """Return each mask's number of pixels of each class."""
        classes = self.num_outputs
        counts = [np.bincount(mask[mask >= 0], minlength=classes)[:classes] for mask in masks]
        return np.array(counts).reshape(-1, classes)

    def _one_hot(self, masks: Tensor) -> Tensor:
        """Return (records, classes, pixels), by a comparison, which `torch.vmap` can follow."""
        classes = torch.arange(self.num_outputs, device=masks.device)
        return masks.flatten(1)[:, None] == classes[:, None]
