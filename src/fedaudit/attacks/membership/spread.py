"""How much a record's loss varies over the rounds, which stands in for its exposure.

A record that has to be memorised starts with a high loss and ends with a low one (Pollock et al.
2025). It takes no reference, and says something only of records that were trained on.
"""

import numpy as np

from fedaudit.attacks.attack import Evidence, RoundAttack, Signals
from fedaudit.attacks.views import RoundView
from fedaudit.support.arrays import Floats


class LossSpread(RoundAttack):
    name = "loss-spread"

    def observe(self, view: RoundView) -> Signals:
        losses = view.losses(view.seen.after)
        return {"mean": losses, "square": losses**2}

    def score(self, evidence: Evidence) -> Floats:
        mean, square = evidence.targets["mean"], evidence.targets["square"]
        return np.asarray(np.sqrt(np.maximum(square - mean**2, 0)))
