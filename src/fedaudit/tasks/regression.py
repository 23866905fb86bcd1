"""One or more numbers for each record, learnt by the mean squared error."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedaudit.data.dataset import Dataset
from fedaudit.data.naming import plural
from fedaudit.support.arrays import Array, Floats
from fedaudit.support.errors import InputError
from fedaudit.tasks.settings import Normalization
from fedaudit.tasks.task import Task, Utility

_LEAST_ERROR = 1e-12


def _r2(outcomes: Floats) -> float:
    """Return the mean over the columns that vary."""
    predicted, true = np.hsplit(outcomes, 2)
    varies = np.ptp(true, axis=0) > 0
    if not varies.any():
        return math.nan
    return 1 - float(np.mean(((predicted - true) ** 2).mean(0)[varies] / true.var(0)[varies]))


def _mae(outcomes: Floats) -> float:
    predicted, true = np.hsplit(outcomes, 2)
    return float(np.abs(predicted - true).mean())


def _mae_of_the_median(outcomes: Floats) -> float:
    true = np.hsplit(outcomes, 2)[1]
    return float(np.abs(true - np.median(true, axis=0)).mean())


class Regression(Task):
    name = "regression"
    reads = "numbers"
    utilities: Mapping[str, Utility] = {
        "r2": Utility("R²", _r2, 0.0),
        "mae": Utility("mean absolute error", _mae, _mae_of_the_median, higher_is_better=False),
    }
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """The model predicts (target − mean) / std."""

    def normalize(self, by: Normalization | None, dataset: Dataset) -> None:
        """Scale the targets, by default by the test records, as an ε requires."""
        if by is None:
            known = dataset.targets_of(dataset.test).astype(np.float64)
            spread = np.where(np.ptp(known, axis=0) > 0, known.std(axis=0), 1.0)
            by = Normalization(mean=known.mean(axis=0).tolist(), std=spread.tolist())
        for key, values in by:
            if len(values) not in (1, self.num_outputs):
                cause = f"it has {len(values)} numbers, for {plural(self.num_outputs, 'label')}"
                raise InputError.at(f"task.normalize.{key}", cause, "Give one, or one for each")
        self.mean, self.std = tuple(by.mean), tuple(by.std)

    def targets(self, stored: Array, device: torch.device | str = "cpu") -> Tensor:
        return super().targets((stored - np.array(self.mean)) / self.std, device)

    def record_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().mean(dim=1)

    def signal(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return minus the log of the squared error, and then each prediction's error.

        Training draws a prediction towards its target from one side, which the references show.
        """
        errors = outputs - targets
        fit = -(errors.square().mean(dim=1, keepdim=True) + _LEAST_ERROR).log()
        return torch.cat([fit, errors], dim=1)

    def random_targets(self, targets: Array, rng: np.random.Generator) -> Array:
        """Draw targets that are standard normal on the scale of the model's outputs."""
        return np.asarray(rng.normal(self.mean, self.std, targets.shape), np.float32)

    def outcomes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return outputs and targets in the data's units, less the mean, which no figure needs."""
        std = outputs.new_tensor(self.std)
        return torch.cat([outputs * std, targets * std], dim=1)
