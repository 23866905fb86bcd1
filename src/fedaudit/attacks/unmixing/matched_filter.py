"""Unmixing an update that is mostly white noise, as DP-SGD's are.

Such noise is alike in every weight, so whitening the gradients only loses signal, and replays are
too noisy to tune anything on. Every round tells as much as the next.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.unmixing.equations import Equation, white_equation_of
from fedaudit.attacks.unmixing.gradients import Gradients, mean_of
from fedaudit.attacks.unmixing.regression import WhiteRegression
from fedaudit.attacks.unmixing.solver import EquationsOf, Reading, Solver, clipping_of
from fedaudit.attacks.unmixing.unmixer import POINT
from fedaudit.support.arrays import Floats, Ints

_MOST_POINTS = 3


def even_readings(updates: int, count: int) -> set[int]:
    """Return at most `count` numbers of updates, evenly spaced and ending with the last."""
    return {math.ceil(updates * part / count) for part in range(1, count + 1)}


class MatchedFilter(Solver):
    """A solver that matches the updates, as they are, with the clipped gradients along them."""

    regression = WhiteRegression

    def _equations_of(self, reading: Reading) -> EquationsOf:
        window = reading.window
        totals = [window.total[index] for index in reading.moved]
        deviation = torch.cat([total.flatten() for total in totals]).square().mean().sqrt()
        # A record acts once in each epoch, by its gradient from before that step.
        epochs = round(self._training.epochs * sum(window.shares.values()))
        count = min(epochs, _MOST_POINTS)
        along = np.arange(count) / count if count > 1 else [POINT]
        points = [window.first_start.lerp(reading.trained, float(share)) for share in along]

        def equations(records: Ints, shares: Floats) -> list[Equation]:
            gains = torch.from_numpy(shares).to(deviation) / window.squared_shares**0.5
            each = (self._clipped(point, records, reading.moved, gains) for point in points)
            found = (
                white_equation_of(mean_of(gradients), total / deviation)
                for total, *gradients in zip(totals, *each, strict=True)
            )
            return [equation for equation in found if equation]

        return equations

    def _clipped(
        self, point: Tensor, records: Ints, moved: Sequence[int], gains: Tensor
    ) -> list[Gradients]:
        gradients = self._gradients(point, records, moved)
        factors = gains * self._clipping(gradients, records, clipping_of(self._training))
        return [gradients[index].scaled(factors) for index in moved]
