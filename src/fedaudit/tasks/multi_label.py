"""Several yes-or-no labels for each record, with a logit for each. A label may be unknown."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedaudit.support.arrays import Array, Bools, Floats
from fedaudit.tasks import metrics
from fedaudit.tasks.classification import listed_weights, refuse_sigmoid
from fedaudit.tasks.task import ClassWeights, Task, Utility


def _macro(figure: Callable[[Floats, Bools], float], outcomes: Floats) -> float:
    return metrics.macro(figure, *np.hsplit(outcomes, 2))


def _always_yes(figure: Callable[[Floats, Bools], float], outcomes: Floats) -> float:
    truths = np.hsplit(outcomes, 2)[1]
    return metrics.macro(figure, np.ones_like(truths), truths)


def _over_labels(title: str, figure: Callable[[Floats, Bools], float]) -> Utility:
    return Utility(title, partial(_macro, figure), partial(_always_yes, figure))


class MultiLabel(Task):
    name = "multi-label"
    reads = "flags"
    utilities: Mapping[str, Utility] = {
        "auroc": _over_labels("macro AUROC", metrics.auroc),
        "average_precision": _over_labels("mean average precision", metrics.average_precision),
        "macro_f1": _over_labels("macro F1", metrics.f1),
    }
    _positive_weights: Tensor | None = None

    def check_outputs(self, outputs: Tensor) -> None:
        refuse_sigmoid(outputs)

    def record_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the losses of `BCEWithLogitsLoss`, to which an unknown label adds nothing."""
        weights = None if self._positive_weights is None else self._positive_weights.to(outputs)
        losses = functional.binary_cross_entropy_with_logits(
            outputs, targets.nan_to_num(), pos_weight=weights, reduction="none"
        )
        return (losses * ~targets.isnan()).mean(dim=1)

    def weighted(self, class_weights: ClassWeights, targets: Callable[[], Array]) -> Self:
        """Return the task with each label's "yes" weighted, as by PyTorch's `pos_weight`."""
        if class_weights is None:
            return self
        if class_weights == "balanced":
            no, yes = (np.maximum((targets() == answer).sum(axis=0), 1) for answer in (0, 1))
            class_weights = no / yes
        task = copy.copy(self)
        task._positive_weights = listed_weights(class_weights, self.names, "label")
        return task

    def signal(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the whole record's fit, and then each label's logit, signed by its truth."""
        signed = outputs * (2 * targets - 1).nan_to_num()
        losses = (functional.softplus(-signed) * ~targets.isnan()).mean(dim=1, keepdim=True)
        return torch.cat([-losses.clamp(min=1e-30).log(), signed], dim=1)

    def random_targets(self, targets: Array, rng: np.random.Generator) -> Array:
        return rng.integers(2, size=targets.shape).astype(np.float32)
