"""Whether a client's update descends a record's gradient more than others' do (after FedMIA)."""

import numpy as np
from torch import Tensor

from fedaudit.attacks.attack import Evidence, RoundAttack, Signals
from fedaudit.attacks.views import RoundView
from fedaudit.support.arrays import Floats

_RELATIVE_STEP = 3e-4
"""Small enough for the network to be linear over it, and large enough for float32."""


class UpdateAlignment(RoundAttack):
    """Scores a record's gradient times the others' mean model less the holder's model."""

    name = "update-alignment"
    needs = "updates"

    def observe(self, view: RoundView) -> Signals:
        seen = view.seen
        if view.holder not in seen.sent:
            return {}
        direction = seen.mean_without(view.holder) - seen.sent[view.holder]
        direction[seen.parameters :] = 0
        return {"alignment": _loss_slope(view, direction)}

    def score(self, evidence: Evidence) -> Floats:
        return evidence.targets["alignment"]


def _loss_slope(view: RoundView, direction: Tensor) -> Floats:
    """Return each candidate's gradient times the direction, by two forward passes."""
    start, length = view.seen.before, float(direction.norm())
    if not length:
        return np.zeros(len(view.candidates))
    step = _RELATIVE_STEP * max(float(start[: view.seen.parameters].norm()), 1.0) / length
    ahead, behind = view.losses(start + step * direction), view.losses(start - step * direction)
    return (ahead - behind) / (2 * step)
