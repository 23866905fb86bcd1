"""Measuring the server's noise, which under metric privacy depends on who took part."""

import numpy as np

from fedaudit.attacks.participation.attack import RoundAttack
from fedaudit.attacks.participation.update_norm import log_rms
from fedaudit.attacks.participation.views import ParticipantView
from fedaudit.support.arrays import Floats


class NoiseScale(RoundAttack):
    """The log of the global step's RMS where the attacker's own update is smallest.

    Other clients hardly move that half of the coordinates either, so what moves there is noise.
    """

    name = "noise-scale"

    def observe(self, view: ParticipantView) -> list[float]:
        sizes = view.own_update.abs().numpy(force=True)
        half = max(1, len(sizes) // 2)
        return [log_rms(view.step[np.argpartition(sizes, half - 1)[:half]])]

    def features(self, signals: Floats) -> Floats:
        mean: Floats = signals.mean(axis=1, keepdims=True)
        return mean
