"""A linear model of scikit-learn as a PyTorch module, since its weights are arrays."""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedaudit.data.dataset import TargetKind
from fedaudit.models.estimators import is_estimator, only_finished
from fedaudit.models.foreign import ForeignModule
from fedaudit.support.errors import InputError

_PLACE = "model.name"


class LinearEstimatorModule(ForeignModule):
    """A linear model whose arrays are `coef_` and `intercept_`, from the estimator or else 0."""

    def __init__(self, estimator: Any, shape: tuple[int, ...], outputs: int, reads: TargetKind):
        from sklearn.base import is_classifier

        super().__init__()
        name, self._classes = type(estimator).__name__, outputs if reads == "class" else 0
        if not _is_linear(estimator):
            raise only_finished(estimator)
        if reads not in ("class", "numbers") or is_classifier(estimator) != (reads == "class"):
            remedy = (
                'Use a classifier for task.name = "classification", or a regressor for "regression"'
            )
            raise InputError.at(_PLACE, f"{name} does not suit the task", remedy)
        self._estimator = copy.deepcopy(estimator)
        rows = 1 if self._classes == 2 else outputs
        self.flatten = nn.Flatten()
        self.output = nn.Linear(math.prod(shape), rows, bias=estimator.fit_intercept)
        self.array_names = ("coef", "intercept")[: 1 + estimator.fit_intercept]
        for parameter, array in zip(self.parameters(), self.array_names, strict=True):
            values = np.asarray(getattr(estimator, f"{array}_", 0.0), np.float32)
            # Flower's examples start two classes from two rows of zeros, though `fit` gives one.
            if values.any() and values.size != parameter.numel():
                cause = f"its {array}_ has shape {values.shape}, not {tuple(parameter.shape)}"
                raise InputError.at(_PLACE, cause, "Give it one column for each input")
            parameter.data = torch.tensor(np.resize(values, parameter.shape))

    def forward(self, inputs: Tensor) -> Any:
        return self.output(self.flatten(inputs))

    def native_inputs(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(1)

    def state_from(self, arrays: Sequence[Tensor]) -> dict[str, Tensor] | None:
        own = dict(self.named_parameters())
        if len(arrays) == len(own) + 1 and not arrays[-1].any():  # An intercept that is not fitted.
            arrays = arrays[:-1]
        if len(arrays) != len(own):
            return None
        state = {}
        for (name, parameter), array in zip(own.items(), arrays, strict=True):
            is_flat = array.ndim < parameter.ndim and array.numel() == parameter.numel()
            fits = is_flat or array.shape[1:] == parameter.shape[1:]
            if fits and self._classes == 2 and not array.any():
                array = torch.zeros_like(parameter)
            state[name] = array.reshape(parameter.shape) if is_flat else array
        return state

    def native(self) -> Any:
        estimator = copy.deepcopy(self._estimator)
        coef, *bias = (p.numpy(force=True).astype(np.float64) for p in self.parameters())
        estimator.coef_ = coef if self._classes or len(coef) > 1 else coef[0]
        estimator.intercept_ = bias[0] if bias else np.zeros(len(coef))
        if self._classes and not hasattr(estimator, "classes_"):
            estimator.classes_ = np.arange(self._classes)
        return estimator

    def arrays_of(self, native: Any) -> Sequence[Any] | None:
        if not is_estimator(native):
            return None
        return [getattr(native, f"{name}_") for name in self.array_names]

    def fit(self, native: Any, dataset: Dataset[Any], epochs: int, batch_size: int) -> None:
        """Call `fit` once. The estimator's own settings say how long it trains."""
        from sklearn.exceptions import ConvergenceWarning

        inputs, targets = (part.numpy() for part in dataset[:])
        options = {}
        if len(absent := np.setdiff1d(np.arange(self._classes), targets)):
            # `fit` would drop the rows of a class that this client lacks.
            options["sample_weight"] = np.repeat([1, 1e-12], [len(targets), len(absent)])
            inputs = np.vstack([inputs, np.zeros((len(absent), inputs.shape[1]))])
            targets = np.concatenate([targets, absent])
        targets = targets.ravel() if targets.size == len(targets) else targets
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            native.fit(inputs.astype(np.float64), targets, **options)


def _is_linear(estimator: Any) -> bool:
    """Tell whether the estimator's outputs are its inputs times `coef_`, plus `intercept_`."""
    modules = {kind.__module__ for kind in type(estimator).__mro__}
    bases = {"sklearn.linear_model._base", "sklearn.linear_model._stochastic_gradient"}
    return bool(modules & bases) and hasattr(estimator, "fit_intercept")
