"""Reading the size of the global model's steps. It needs none of the target's records."""

import math

from torch import Tensor

from fedaudit.attacks.participation.attack import RoundAttack
from fedaudit.attacks.participation.views import ParticipantView

_LEAST_SIZE = 1e-30


class UpdateNorm(RoundAttack):
    """The size of each round's global step: a client that pulls another way changes it."""

    name = "update-norm"

    def observe(self, view: ParticipantView) -> list[float]:
        return [log_rms(view.step)]


def log_rms(values: Tensor) -> float:
    return math.log(max(float(values.double().square().mean().sqrt()), _LEAST_SIZE))
