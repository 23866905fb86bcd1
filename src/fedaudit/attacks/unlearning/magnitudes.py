"""ULIA on an observer's view, and the baselines that read the same rows in the same way."""

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.attack import Evidence, Signals
from fedaudit.attacks.unlearning.ulia import estimate_gradient, label_scores
from fedaudit.attacks.unlearning.view import RequesterView, UnlearningAttack, UnlearningView
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.view import FederationProtocol
from fedaudit.support.arrays import Floats


def gradient(view: RequesterView, *, history: bool = True) -> Tensor:
    """Return ULIA's estimate G of the forgotten records' gradient, over all the parameters."""
    rate = view.rate if history else 1.0
    estimate = estimate_gradient(view.local.delta, view.shared.delta, view.weight, rate)
    return estimate[: view.network.layout.parameters]


class Ulia(UnlearningAttack):
    name = "ulia"
    needs = "updates"

    def observe(self, view: RequesterView) -> Signals:
        return {"scores": label_scores(view.output.rows(gradient(view)))}


class LocalOnly(UnlearningAttack):
    name = "local-only"
    needs = "updates"

    def observe(self, view: RequesterView) -> Signals:
        return {"scores": label_scores(view.output.rows(view.local.delta))}


class GlobalOnly(UnlearningAttack):
    name = "global-only"

    def observe(self, view: UnlearningView) -> Signals:
        return {"scores": label_scores(view.output.rows(view.shared.delta))}


class RandomDirection(UnlearningAttack):
    """ULIA's last two steps, on a random G that has the real one's norm in the output layer."""

    name = "random-direction"
    needs = "updates"
    is_baseline = True

    def observer_in(self, protocol: FederationProtocol) -> Observer:
        """Return the weakest observer, since the norm changes no ranking unless it is 0."""
        return self.observer

    def observe(self, view: RequesterView) -> Signals:
        real = view.output.rows(gradient(view))
        direction = torch.from_numpy(view.rng.standard_normal(real.shape))
        return {"scores": label_scores(direction * float(real.double().norm() / direction.norm()))}


class Prior(UnlearningAttack):
    """The best guess that looks at no model."""

    name = "prior"
    is_baseline = True

    def observe(self, view: UnlearningView) -> Signals:
        return {"scores": np.ones(view.output.weight.shape[0])}

    def score(self, evidence: Evidence) -> Floats:
        assert evidence.prior is not None
        return evidence.targets["scores"] * evidence.prior
