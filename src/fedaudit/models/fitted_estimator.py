"""A fitted estimator of any kind as a module, with refitted clones as its references.

Such a model has no arrays that could be saved or averaged. What stands for its weights is the set
of records that a clone is fitted on, from which any process can fit the same clone again.
"""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.data.dataset import Dataset
from fedaudit.data.naming import as_text, category_keys, listing
from fedaudit.models.boosted_trees import BoostedTrees
from fedaudit.models.estimator_inputs import EstimatorInputs
from fedaudit.models.foreign import ForeignModule
from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.usercode import UserCode
from fedaudit.tasks.task import Task

_PLACE = "model"
_SAMPLE = 2000
_MOST_FLOOR = 1e-3


@dataclass(frozen=True, eq=False)
class FittedEstimator:
    """The builder of a module that answers as a fitted estimator does."""

    code: UserCode
    """The user's code that holds the estimator."""
    dataset: Dataset = field(repr=False)
    task: Task
    inputs: EstimatorInputs
    labels: Array | None = None
    """The estimator's own label for each of the task's classes."""
    floor: float = _MOST_FLOOR
    """Stands for a probability of 0. It lies below all others that the estimator gave."""

    @classmethod
    def of(cls, code: UserCode, dataset: Dataset, task: Task, *, keeps_gaps: bool) -> Self:
        """Match a fitted estimator with the data, and try it. Raises `InputError`."""
        estimator = code.load()
        if task.reads not in ("class", "flags", "numbers") or dataset.extra_features:
            remedy = "Give it one input for classification, multi-label or regression"
            raise InputError.at(_PLACE, f"{code.name} does not suit the task", remedy)
        width = int(np.prod(dataset.input_shape))
        inputs = EstimatorInputs.of(estimator, width, dataset.encoding, keeps_gaps)
        labels = _labels(estimator, task.names) if task.reads == "class" else None
        fitted = cls(code, dataset, task, inputs, labels)
        sample = dataset.inputs(np.concatenate([dataset.train[:_SAMPLE], dataset.test[:_SAMPLE]]))
        with fitted.blaming("querying"):
            if task.reads != "numbers" and _has_probabilities(estimator):
                answers = _probabilities(estimator, inputs(sample), task)
                answers = np.concatenate([answers, 1 - answers], axis=None)
                fitted = replace(
                    fitted, floor=answers[answers > 0].min(initial=2 * _MOST_FLOOR) / 2
                )
            outputs = fitted.outputs(estimator, sample)
        if outputs.shape[1:] != (task.num_outputs,) or not np.isfinite(outputs).all():
            cause = f"{code.name} does not give {task.num_outputs} finite numbers for each record"
            raise InputError.at(
                _PLACE, cause, "Name the task and the labels that it was fitted for"
            )
        return fitted

    @property
    def refitting_note(self) -> str:
        """How the clones may differ from the estimator in their settings, if they may."""
        return str(getattr(self.code.load(), "refitting_note", ""))

    def __call__(self) -> nn.Module:
        return _EstimatorModule(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def outputs(self, estimator: Any, features: Array) -> Floats:
        """Return the estimator's answers, or a clone's, as the task reads them."""
        inputs, task, count = self.inputs(features), self.task, len(features)
        if task.reads == "numbers":
            predicted = np.asarray(estimator.predict(inputs), np.float64).reshape(count, -1)
            return np.asarray((predicted - getattr(task, "mean", 0.0)) / getattr(task, "std", 1.0))
        if _has_probabilities(estimator):
            answers = _probabilities(estimator, inputs, task)
            scores = np.log(np.where(answers > 0, answers, self.floor))
            if task.reads == "flags":
                return np.asarray(scores - np.log(np.where(answers < 1, 1 - answers, self.floor)))
        elif hasattr(estimator, "decision_function") and _is_one_against_rest(estimator):
            scores = np.asarray(estimator.decision_function(inputs), np.float64)
            scores = np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores
        else:
            predicted = np.asarray(estimator.predict(inputs)).reshape(count, -1)
            said = predicted if self.labels is None else predicted == self.labels
            return np.asarray(np.where(said, 0.0, np.log(self.floor)) - np.log(self.floor) / 2)
        if self.labels is None:
            return np.asarray(scores)
        classes = list(getattr(estimator, "classes_", range(scores.shape[1])))
        lowest = np.minimum(scores.min(axis=1), np.log(self.floor))
        return np.column_stack(
            [scores[:, classes.index(own)] if own in classes else lowest for own in self.labels]
        )

    def refitted(self, rows: Ints) -> Any:
        """Return a clone of the estimator that is fitted on these records."""
        estimator, seed = self.code.load(), zlib.crc32(rows.tobytes()) >> 1
        inputs, targets = self.inputs(self.dataset.inputs(rows)), self.dataset.targets_of(rows)
        if self.labels is not None:
            targets = self.labels[targets]
        elif self.task.reads == "flags":
            targets = np.nan_to_num(targets).astype(np.int64)
        elif targets.shape[1] == 1:
            targets = targets[:, 0]
        with seeded_globals(seed), self.blaming("fitting a clone of"):
            if isinstance(estimator, BoostedTrees):
                return estimator.refitted(inputs, targets, seed)
            (clone := _clone(estimator)).fit(inputs, targets)
        return clone

    @contextmanager
    def blaming(self, doing: str) -> Iterator[None]:
        """Silence the estimator's warnings, and turn its errors into an `InputError`."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            cause = self.code.blame(error, f"{doing} {self.code.name}").faults[0].cause
            remedy = "Give a fitted model, and the columns that it was fitted on"
            raise InputError.at(_PLACE, cause, remedy) from None


class _EstimatorModule(ForeignModule):
    """An estimator as a module. Its one array marks a clone's records, or none for the original."""

    def __init__(self, fitted: FittedEstimator) -> None:
        super().__init__()
        self._fitted, self._clone = fitted, (b"", None)
        self.fitted_on = nn.Parameter(torch.zeros(len(fitted.dataset)))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = np.flatnonzero(self.fitted_on.numpy(force=True) > 0.5)
        if len(rows) and self._clone[0] != rows.tobytes():
            self._clone = rows.tobytes(), self._fitted.refitted(rows)
        estimator = self._clone[1] if len(rows) else self._fitted.code.load()
        with self._fitted.blaming("querying"):
            outputs = self._fitted.outputs(estimator, inputs.numpy(force=True))
        return torch.tensor(outputs, dtype=torch.float32, device=inputs.device)

    def state_from(self, arrays: Sequence[Tensor]) -> dict[str, Tensor] | None:
        return {"fitted_on": arrays[0]} if len(arrays) == 1 else None

    def native(self) -> Array:
        return np.zeros(len(self.fitted_on), np.float32)

    def arrays_of(self, native: Any) -> Sequence[Any] | None:
        return [native] if isinstance(native, np.ndarray) else None

    def fit(self, native: Any, dataset: Any, epochs: int, batch_size: int) -> None:
        native[dataset.records.rows] = 1


def can_refit(estimator: Any) -> bool:
    """Return whether a clone would start afresh, with no part that stays fitted."""
    if isinstance(estimator, BoostedTrees):
        return True
    if not (hasattr(estimator, "get_params") and hasattr(estimator, "fit")):
        return False
    settings = estimator.get_params()
    parts = {type(part).__name__ for part in (estimator, *settings.values())}
    is_prefit = any(key.endswith("prefit") and value is True for key, value in settings.items())
    is_prefit |= any(isinstance(value, str) and value == "prefit" for value in settings.values())
    return "FrozenEstimator" not in parts and not is_prefit


def _clone(estimator: Any) -> Any:
    """Return an unfitted copy. A booster that stopped early gets the rounds that it kept."""
    from sklearn.base import clone

    copied = clone(estimator)
    for prefix, part in [("", estimator), *estimator.get_params().items()]:
        best = getattr(part, "best_iteration", None)
        if rounds := getattr(part, "best_iteration_", 0) if best is None else best + 1:
            keys = dict.fromkeys(k for k in part.get_params() if k.startswith("early_stopping_r"))
            keys |= {"n_estimators": rounds}
            copied.set_params(**{f"{prefix}__{k}".removeprefix("__"): v for k, v in keys.items()})
    return copied


def _labels(estimator: Any, names: Sequence[str]) -> Array:
    """Return the estimator's label for each class: the one of that name, or of that number."""
    classes = getattr(estimator, "classes_", None)
    if classes is None:
        is_plain = not isinstance(estimator, BoostedTrees) and not _has_probabilities(estimator)
        return _as_read(names) if is_plain else np.arange(len(names))
    classes = np.asarray(classes)
    texts = [as_text(label) for label in classes.tolist()]
    keys = category_keys([*names, *texts])
    by_key = {keys[text]: label for text, label in zip(texts, classes, strict=True)}
    if by_key.keys() == {keys[name] for name in names}:
        return np.array([by_key[keys[name]] for name in names], classes.dtype)
    if classes.tolist() == list(range(len(names))):
        return classes
    cause = f"the model's classes are {listing(texts)}, and the data's are {listing(names)}"
    raise InputError.at("data.classes", cause, "List the model's classes, and label the data so")


def _as_read(names: Sequence[str]) -> Array:
    is_whole = all(name.removeprefix("-").isdecimal() for name in names)
    return np.array([int(name) for name in names] if is_whole else names)


def _has_probabilities(estimator: Any) -> bool:
    return bool(getattr(estimator, "has_probabilities", hasattr(estimator, "predict_proba")))


def _is_one_against_rest(estimator: Any) -> bool:
    is_paired = getattr(estimator, "decision_function_shape", "") == "ovo"
    return not is_paired or len(estimator.classes_) == 2


def _probabilities(estimator: Any, inputs: Any, task: Task) -> Floats:
    """Return a column for each of the estimator's classes, or for the "yes" of each label."""
    answers = getattr(estimator, "predict_proba", None) or estimator.predict
    answers = answers(inputs)
    if isinstance(answers, list) and task.reads == "flags":
        answers = np.column_stack([own[:, -1] for own in answers])
    answers = np.asarray(answers, np.float64).reshape(len(inputs), -1)
    is_one_of_two = (
        task.reads == "class" and answers.shape[1] == 1 and not hasattr(estimator, "classes_")
    )
    return np.hstack([1 - answers, answers]) if is_one_of_two else answers
