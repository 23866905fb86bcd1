"""Weight decay, the usual remedy for overfitting and a baseline of the AugMixCloak paper."""

from dataclasses import replace
from typing import ClassVar

from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.training import LocalTraining
from fedaudit.support.settings import Positive


class L2(Defense):
    """Clients add (λ/2)‖w‖² to their loss."""

    name: ClassVar[str] = "l2"

    weight_decay: Positive = 0.001
    """λ, on top of any `federation.weight_decay`."""

    def in_training(self, training: LocalTraining, setup: Setup) -> LocalTraining:
        return replace(training, weight_decay=training.weight_decay + self.weight_decay)
