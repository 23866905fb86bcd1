"""Attacks that compare the loss on some of the target's records, the shadow set, with others'."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from torch import Tensor

from fedaudit.attacks.attack import QueryAttack, Signals
from fedaudit.attacks.participation.discriminant import SIGNALS, FittedAttack, FittedRoundAttack
from fedaudit.attacks.participation.view import ParticipationView
from fedaudit.attacks.views import QueryView
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Floats

_LEAST_LOSS = 1e-12
_MOST_LOSS = 1e30
"""Stands for the loss at a probability of 0, which a defence may answer."""


class ShadowLoss(FittedAttack, QueryAttack):
    """The served model's loss on the shadow set, against its loss on other data."""

    name = "shadow-loss"

    def observe(self, view: QueryView) -> Signals:
        measure = partial(view.measure, view.model.task.attack_losses)
        return {SIGNALS: np.array(Losses.of(measure, view.candidates, view.population).gaps)}


class LossGap(FittedRoundAttack):
    """100 (L_shadow − L_test) / L_shadow, on the last global model.

    It is the client inference attack of the metric privacy paper (arXiv 2502.01352).
    """

    name = "loss-gap"

    def measure(self, view: ParticipationView) -> list[float]:
        if view.seen.number < view.seen.rounds:
            return []
        losses = _under(view, view.seen.after)
        return [100 * (losses.shadow - losses.test) / max(losses.shadow, _LEAST_LOSS)]


class Trajectory(FittedRoundAttack):
    """The shadow set's loss against the test set's, in each round, on the others' work alone."""

    name = "trajectory"

    def measure(self, view: ParticipationView) -> list[float]:
        start = _under(view, view.seen.before).gaps if view.seen.number == 1 else []
        return start + _under(view, others_model(view)).gaps


def others_model(view: ParticipationView) -> Tensor:
    """Return the round's result less the attacker's own update, or else the target's model."""
    if view.holder in view.seen.sent:
        return view.seen.sent[view.holder]
    step, own = view.step, view.own_update
    if not 0 < view.own_weight < 1 or not own.any():
        return view.seen.after
    # Clipping or a small server step leaves less of it in the step than its weight says.
    present = (step @ own / (own @ own)).clamp(0, view.own_weight)
    model = view.seen.after.clone()
    model[: view.seen.parameters] += (step - present * own) / (1 - view.own_weight) - step
    return model


@dataclass(frozen=True)
class Losses:
    """A model's mean loss on the attacker's data."""

    shadow: float
    test: float
    test_like_shadow: float
    """On the test set, with its classes or strata weighted as in the shadow set."""

    @classmethod
    def of(cls, losses: Callable[[Records], Floats], shadow: Records, test: Records) -> Self:
        """Measure both sets with a function that gives each record's loss."""
        on_shadow, on_test = (np.minimum(losses(own)[:, 0], _MOST_LOSS) for own in (shadow, test))
        classes = int(max(shadow.labels.max(), test.labels.max())) + 1
        wanted = np.bincount(shadow.labels, minlength=classes)
        held = np.bincount(test.labels, minlength=classes)
        weights = wanted[test.labels] / held[test.labels]
        alike = np.average(on_test, weights=weights if weights.any() else None)
        return cls(float(on_shadow.mean()), float(on_test.mean()), float(alike))

    @property
    def gaps(self) -> list[float]:
        """How much better the shadow set is fitted: in all, and beyond what its classes explain."""
        return [self.test - self.shadow, self.test_like_shadow - self.shadow]


def _under(view: ParticipationView, model: Tensor) -> Losses:
    measure = partial(view.network.measure, view.task.attack_losses, model)
    return Losses.of(measure, view.candidates, view.population)
