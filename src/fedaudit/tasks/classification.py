"""One class for each record, learnt by cross-entropy. Classes lie along the last axis."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedaudit.data.dataset import Dataset
from fedaudit.data.naming import listing, plural
from fedaudit.stats.rates import proportion
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate
from fedaudit.tasks import metrics
from fedaudit.tasks.task import ClassWeights, Measure, Task, Utility

_NEVER = -1e30
"""Stands for the logarithm of 0, which a defence may answer."""
_TRUE, _PREDICTED, _SCORES = 0, 1, slice(2, None)
"""The columns of a record's outcome."""
_MOST_SCORED_CLASSES = 100
"""Beyond this there is no AUROC, for which every score of every test record has to be kept."""
_RESHAPING = ("Cat", "Clone", "Select", "Slice", "Squeeze", "ToCopy", "Unsqueeze", "View")


def is_right(outcomes: Floats) -> Bools:
    """Tell whether each predicted class is the true one. An answer of NaN is wrong."""
    right: Bools = outcomes[..., _TRUE] == outcomes[..., _PREDICTED]
    return right


def _accuracy(outcomes: Floats) -> float:
    return float(is_right(outcomes).mean())


def _counts(outcomes: Floats) -> Ints:
    """Count each class's records, those predicted to be of it, and those that are both."""
    true, predicted = outcomes[:, _TRUE].astype(int), outcomes[:, _PREDICTED].astype(int)
    parts = (true, predicted[predicted >= 0], true[true == predicted])
    return np.array([np.bincount(p, minlength=max(true.max(), predicted.max()) + 1) for p in parts])


def _balanced_accuracy(outcomes: Floats) -> float:
    held, _, right = _counts(outcomes)
    return float(np.mean(right[held > 0] / held[held > 0]))


def _macro_f1(outcomes: Floats) -> float:
    held, said, right = _counts(outcomes)
    return float(np.mean(2 * right[held + said > 0] / (held + said)[held + said > 0]))


def _auroc(outcomes: Floats) -> float:
    """Return the mean AUROC of each class against the rest."""
    scores = outcomes[:, _SCORES]
    classes = [1] if scores.shape[1] == 1 else np.arange(scores.shape[1])
    return metrics.macro(metrics.auroc, scores, 1.0 * (outcomes[:, [_TRUE]] == classes))


def _average_precision(outcomes: Floats) -> float:
    return metrics.macro(metrics.average_precision, outcomes[:, _SCORES], outcomes[:, [_TRUE]])


def _largest_share(outcomes: Floats) -> float:
    return float(_counts(outcomes)[0].max() / len(outcomes))


def _equal_share(outcomes: Floats) -> float:
    return 1 / len(np.unique(outcomes[:, _TRUE]))


class Classification(Task):
    name = "classification"
    reads = "class"
    has_classes = True
    utilities: Mapping[str, Utility] = {
        "accuracy": Utility("accuracy", _accuracy, _largest_share, is_percentage=True),
        "balanced_accuracy": Utility(
            "balanced accuracy", _balanced_accuracy, _equal_share, is_percentage=True
        ),
        "macro_f1": Utility("macro F1", _macro_f1, _equal_share),
        "auroc": Utility("AUROC", _auroc, 0.5),
        "average_precision": Utility(
            "average precision", _average_precision, lambda rows: float(rows[:, _TRUE].mean())
        ),
    }
    _class_weights: Tensor | None = None
    _smoothing = 0.0

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        has = {"average_precision": len(names) == 2, "auroc": len(names) <= _MOST_SCORED_CLASSES}
        self._lacks = tuple(name for name, is_had in has.items() if not is_had)

    @classmethod
    def for_data(cls, dataset: Dataset) -> Self:
        """Return the task, with a fairer utility than accuracy if the classes differ in size."""
        task = super().for_data(dataset)
        counts = np.bincount(dataset.labels)
        # The margin keeps a small sample of equal classes from passing for unequal ones.
        if task.utility == "accuracy" and counts.max() > 1.5 * counts[counts > 0].min() + 10:
            fairer = "auroc" if task.num_outputs == 2 else "balanced_accuracy"
            task.utility = fairer if fairer in task.figures else task.utility
        return task

    @property
    def figures(self) -> list[str]:
        return [name for name in super().figures if name not in self._lacks]

    def check_outputs(self, outputs: Tensor) -> None:
        refuse_probabilities(outputs)

    def record_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        smoothing = self._smoothing
        return functional.cross_entropy(
            outputs, targets, reduction="none", label_smoothing=smoothing
        )

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if type(self).record_losses is not Classification.record_losses:
            weights = self.record_weights(targets)
            return self.record_losses(outputs, targets) @ weights / weights.sum()
        by_class = None if self._class_weights is None else self._class_weights.to(outputs)
        return functional.cross_entropy(outputs, targets, by_class, label_smoothing=self._smoothing)

    def smoothed(self, share: float) -> Self:
        if not share:
            return self
        task = copy.copy(self)
        task._smoothing = share
        return task

    def weighted(self, class_weights: ClassWeights, targets: Callable[[], Array]) -> Self:
        if class_weights is None:
            return self
        if class_weights == "balanced":
            counts = np.bincount(targets(), minlength=self.num_outputs)
            class_weights = counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        task = copy.copy(self)
        task._class_weights = listed_weights(class_weights, self.names, "class")
        return task

    def record_weights(self, targets: Tensor) -> Tensor:
        if self._class_weights is None:
            return super().record_weights(targets)
        return self._class_weights.to(targets.device)[targets]

    def signal(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return `log_odds`, computed with the classes first, along which it is fast."""
        logits = outputs.detach().T.double().clamp(min=_NEVER).contiguous()
        own = logits.gather(0, targets[None])[0]
        return own - logits.scatter_(0, targets[None], -torch.inf).logsumexp(dim=0)

    def attack_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy by way of the log odds, so that it does not round to 0."""
        if type(self).record_losses is not Classification.record_losses:
            return super().attack_losses(outputs, targets)
        odds = Classification.signal(self, outputs, targets)
        return torch.logaddexp(torch.zeros_like(odds), -odds)

    def outcomes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the true class, the predicted one or −1, and scores that rank the classes."""
        best, predicted = outputs.max(dim=1)
        columns = [targets[:, None], predicted.where(best.isfinite(), -1)[:, None]]
        if self.num_outputs == 2:
            columns.append(outputs.diff())
        elif "auroc" not in self._lacks:
            columns.append(outputs.log_softmax(dim=1))
        return torch.cat([column.double() for column in columns], dim=1)

    def estimate(self, utility: str, outcomes: Floats, groups: Ints | None) -> Estimate:
        if self.utilities[utility].measure is not _accuracy:
            return super().estimate(utility, outcomes, groups)
        right = is_right(outcomes)
        if len(right) == 1 and groups is None:
            return proportion(right[0])
        units = np.arange(right.shape[1]) if groups is None else groups
        return proportion(right.ravel(), np.tile(units, len(right)))

    def random_targets(self, targets: Array, rng: np.random.Generator) -> Array:
        return rng.integers(self.num_outputs, size=len(targets))

    def canary_gains(self, change: Callable[[Measure], Floats], targets: Array) -> Floats:
        """Return how far each label's logit rose, beyond the drift of its class and record."""
        rise = change(lambda outputs, _: outputs)
        rise -= rise.mean(axis=0)
        gains: Floats = rise[np.arange(len(targets)), targets] - rise.mean(axis=1)
        return gains


def listed_weights(weights: Sequence[float] | Floats, names: Sequence[str], noun: str) -> Tensor:
    if len(weights) != len(names):
        raise InputError.at(
            "federation.class_weights",
            f"it has {plural(len(weights), 'number')}, for {plural(len(names), noun)}",
            f"Give one for each of {listing(names, 20)}, in that order",
        )
    return torch.tensor(weights, dtype=torch.float32)


def refuse_probabilities(outputs: Tensor) -> None:
    """Raise `InputError` after a softmax or a sigmoid. Log-probabilities pass as logits."""
    if outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 1e-4:
        cause = "the model returns probabilities, which would train badly and hide leaks"
        remedy = "Remove the last softmax, so that it returns logits"
        raise InputError.at("model.name", cause, remedy)
    refuse_sigmoid(outputs)


def refuse_sigmoid(outputs: Tensor) -> None:
    step = outputs.grad_fn
    while step is not None and step.name().startswith(_RESHAPING):
        step = step.next_functions[-1][0]
    if step is not None and step.name().startswith("Sigmoid"):
        cause = "the model ends in a sigmoid, which would train badly and hide leaks"
        raise InputError.at("model.name", cause, "Remove it, so that the model returns logits")


def log_odds(logits: Floats, labels: Ints) -> Floats:
    """Return ln(p / (1 − p)) of the given class, which tells 1 − 10⁻²⁰ from 1."""
    others = np.maximum(logits, _NEVER)
    index = np.broadcast_to(labels, logits.shape[:-1])[..., None]
    own = np.take_along_axis(others, index, axis=-1)[..., 0]
    np.put_along_axis(others, index, -np.inf, axis=-1)
    top = others.max(axis=-1)
    odds: Floats = own - top - np.log(np.exp(others - top[..., None]).sum(axis=-1))
    return odds
