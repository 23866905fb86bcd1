"""Attacks on the size of the global model's steps. They need none of the target's records."""

import math

import numpy as np
from torch import Tensor

from fedaudit.attacks.participation.discriminant import FittedRoundAttack
from fedaudit.attacks.participation.view import ParticipationView
from fedaudit.support.arrays import Floats

_LEAST_SIZE = 1e-30


class UpdateNorm(FittedRoundAttack):
    """The size of each round's global step: a client that pulls another way changes it."""

    name = "update-norm"

    def measure(self, view: ParticipationView) -> list[float]:
        return [_log_rms(view.step)]


class NoiseScale(FittedRoundAttack):
    """Measures the server's noise, which under metric privacy depends on who took part.

    It reads the half of the coordinates where the attacker's own update is smallest. Other clients
    hardly move those either, so what moves there is noise.
    """

    name = "noise-scale"

    def measure(self, view: ParticipationView) -> list[float]:
        sizes = view.own_update.abs().numpy(force=True)
        half = max(1, len(sizes) // 2)
        return [_log_rms(view.step[np.argpartition(sizes, half - 1)[:half]])]

    def features(self, signals: Floats) -> Floats:
        mean: Floats = signals.mean(axis=1, keepdims=True)
        return mean


def _log_rms(values: Tensor) -> float:
    return math.log(max(float(values.double().square().mean().sqrt()), _LEAST_SIZE))
