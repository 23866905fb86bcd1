"""Asking the served model about the target's records."""

from fedaudit.attacks.participation.attack import QueryAttack
from fedaudit.attacks.participation.views import OutsiderView


class ShadowLoss(QueryAttack):
    """The loss on the shadow set, against the loss on other data."""

    name = "shadow-loss"

    def observe(self, view: OutsiderView) -> list[float]:
        return view.losses.gaps
