"""The client inference attack of the metric privacy paper (arXiv 2502.01352)."""

from fedaudit.attacks.participation.attack import RoundAttack
from fedaudit.attacks.participation.views import ParticipantView

_LEAST_LOSS = 1e-12


class LossGap(RoundAttack):
    """100 (L_shadow − L_test) / L_shadow, on the last global model."""

    name = "loss-gap"

    def observe(self, view: ParticipantView) -> list[float]:
        if view.number < view.rounds:
            return []
        losses = view.losses(view.after)
        return [100 * (losses.shadow - losses.test) / max(losses.shadow, _LEAST_LOSS)]
