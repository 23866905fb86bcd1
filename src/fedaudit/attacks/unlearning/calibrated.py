"""`calibrated`: one logistic regression, shared by all labels, fitted on simulated requests.

ULIA keeps only the size of a change. Its sign says more: a label that loses records loses bias,
and its loss rises. How much each sign counts depends on the method, so that is learnt.
"""

from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np
from scipy.special import log_softmax
from torch import Tensor

from fedaudit.attacks.attack import Evidence, Signals
from fedaudit.attacks.unlearning.regression import fit_scorer
from fedaudit.attacks.unlearning.ulia import label_scores, z_scores
from fedaudit.attacks.unlearning.view import (
    ModelChange,
    RequesterView,
    UnlearningAttack,
    UnlearningView,
)
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.view import Access, FederationProtocol
from fedaudit.support.arrays import Bools, Floats

_LEAST_ODDS = 1e-3


class Calibrated(UnlearningAttack):
    """Reads the requester's models and the global ones."""

    name = "calibrated"
    needs: ClassVar[Access] = "updates"
    min_references = 1

    def observe(self, view: RequesterView) -> Signals:
        return {"changes": np.hstack(list(map(_Meter(view), _all_changes(view))))}

    def score(self, evidence: Evidence) -> Floats:
        assert evidence.prior is not None
        score = _fit(evidence.references["changes"], evidence.mask, evidence.prior)
        return score(evidence.targets["changes"])

    @property
    def column(self) -> str:
        return f"{self.name}-{self.needs}"


class CalibratedOnGlobalModels(Calibrated):
    """Reads the global models alone, which are all that a participant receives."""

    needs = "global-models"

    def observer_in(self, protocol: FederationProtocol) -> Observer | None:
        return None if protocol.recipient("updates") == self.observer else self.observer

    def observe(self, view: UnlearningView) -> Signals:
        return {"changes": np.hstack(list(map(_Meter(view), (view.shared, view.first_shared))))}


class _Meter:
    """Measures changes for each label, and passes the population through each model only once."""

    def __init__(self, view: UnlearningView) -> None:
        self._view = view
        self._losses: dict[int, Floats] = {}

    def __call__(self, change: ModelChange) -> Floats:
        """Return each label's change in bias, in its row's mean and size, and in loss."""
        output, delta = self._view.output, change.delta
        rows = output.rows(delta).double()
        signed = (output.biases(delta).numpy(force=True), rows.mean(dim=1).numpy(force=True))
        loss = self._loss(change.after) - self._loss(change.before)
        return np.column_stack([*signed, label_scores(rows), loss])

    def _loss(self, weights: Tensor) -> Floats:
        if weights.data_ptr() not in self._losses:
            probe = self._view.population
            logs = log_softmax(self._view.network.logits(weights, probe), axis=1)
            own, classes = logs[np.arange(len(probe)), probe.labels], logs.shape[1]
            counts = np.bincount(probe.labels, minlength=classes).clip(min=1)
            self._losses[weights.data_ptr()] = -np.bincount(probe.labels, own, classes) / counts
        return self._losses[weights.data_ptr()]


def _all_changes(view: RequesterView) -> Iterator[ModelChange]:
    # Both runs start from one model, so their first rounds differ by little but the request.
    for shared, local in ((view.shared, view.local), (view.first_shared, view.first_local)):
        yield from (shared, local)
        # What sets the requester apart from the others cancels a change of optimiser.
        yield from (
            ModelChange(shared.before, local.before),
            ModelChange(shared.after, local.after),
        )


def _fit(signals: Floats, truth: Bools, odds: Floats) -> Callable[[Floats], Floats]:
    """Fit on simulated requests, and return a function from requests' signals to log-odds.

    Signals are (requests, labels, columns). `odds` is what `prior` knows of each label.
    """
    usual = np.median(signals, axis=0)
    prior = np.log(odds + _LEAST_ODDS)[:, None]

    def features(values: Floats) -> Floats:
        known = np.broadcast_to(prior, (len(values), *prior.shape))
        columns = np.concatenate([z_scores(values, 1), z_scores(values - usual, 1), known], axis=2)
        return columns.reshape(-1, columns.shape[2])

    score = fit_scorer(features(signals), truth.ravel())
    return lambda values: score(features(values)).reshape(values.shape[:2])
