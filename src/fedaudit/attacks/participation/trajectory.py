"""Following the shadow set's loss through the training."""

from torch import Tensor

from fedaudit.attacks.participation.attack import RoundAttack
from fedaudit.attacks.participation.views import ParticipantView


class Trajectory(RoundAttack):
    """The shadow set's loss against the test set's, in each round, on the others' work alone."""

    name = "trajectory"

    def observe(self, view: ParticipantView) -> list[float]:
        start = view.losses(view.before).gaps if view.number == 1 else []
        return start + view.losses(others_model(view)).gaps


def others_model(view: ParticipantView) -> Tensor:
    """The round's result with the attacker's own update taken out."""
    if view.neighbour is not None:
        return view.neighbour
    step, own = view.step, view.own_update
    if not 0 < view.own_weight < 1 or not own.any():
        return view.after
    # Clipping or a small server step leaves less of it in the step than its weight says.
    present = (step @ own / (own @ own)).clamp(0, view.own_weight)
    model = view.after.clone()
    model[: view.parameters] += (step - present * own) / (1 - view.own_weight) - step
    return model
