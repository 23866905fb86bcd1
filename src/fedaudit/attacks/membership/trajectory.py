"""Attacks on a record's signal over the whole training, calibrated on the references."""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from fedaudit.attacks.attack import Evidence, RoundAttack, Signals
from fedaudit.attacks.membership.gaussians import side_means
from fedaudit.attacks.membership.lira import joined_ratio, joined_separation
from fedaudit.attacks.views import RoundView
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.view import FederationProtocol
from fedaudit.support.arrays import Bools, Floats

_RIDGE = 1e-3


class _OverRounds(RoundAttack):
    """An attack that sums a signal over periods, weighted by the references, and runs LiRA."""

    min_references = 1

    @abstractmethod
    def models(self, view: RoundView) -> Mapping[str, Tensor]: ...

    def observe(self, view: RoundView) -> Signals:
        return {
            f"{name} {view.seen.period}": view.signal(model)
            for name, model in self.models(view).items()
        }

    def score(self, evidence: Evidence) -> Floats:
        is_seen = [~np.isnan(signal).all(axis=-1) for signal in evidence.targets.values()]
        scores = joined_ratio(*_weighted_periods(evidence), evidence)
        return np.where(np.any(is_seen, axis=0), scores, np.nan)

    def exposure(self, evidence: Evidence) -> Floats | None:
        return joined_separation(_weighted_periods(evidence)[1], evidence)


class Trajectory(_OverRounds):
    """Follows the global models or, with no server, those of the holder's nearest neighbour."""

    name = "trajectory"

    def reads_holder(self, protocol: FederationProtocol) -> bool:
        return not protocol.has_server

    def models(self, view: RoundView) -> Mapping[str, Tensor]:
        seen = view.seen
        if seen.topology.has_server:
            undone = {} if seen.aggregate is None else {"aggregate": seen.aggregate}
            return {"global": seen.after, **undone}
        if view.holder in seen.sent:
            return {"holder": seen.sent[view.holder]}
        neighbours = [client for client in seen.sent if client != seen.node]
        if not neighbours:
            return {}
        nearest = min(neighbours, key=lambda client: seen.topology.distance(client, view.holder))
        return {"neighbour": seen.sent[nearest]}


class PeerTrajectory(_OverRounds):
    """Follows the global models less the observer's own part, which of two leaves the other's."""

    name = "peer-trajectory"

    def observer_in(self, protocol: FederationProtocol) -> Observer | None:
        return self.observer if protocol.has_server else None

    def models(self, view: RoundView) -> Mapping[str, Tensor]:
        return {"peers": view.seen.peers}

    def reads_holder(self, protocol: FederationProtocol) -> bool:
        return False


class LocalTrajectory(_OverRounds):
    """Follows the holder's own models, beside the global ones."""

    name = "local-trajectory"
    needs = "updates"
    observer = "server"  # Without one, `trajectory` reads the holder's models.

    def models(self, view: RoundView) -> Mapping[str, Tensor]:
        seen = view.seen
        if view.holder not in seen.sent:
            return {}
        return {"holder": seen.sent[view.holder], "global": seen.after}


def _weighted_periods(evidence: Evidence) -> tuple[Floats, Floats]:
    """Return the signals of the targets and of the references, each summed over the periods."""
    names = sorted(evidence.targets)
    targets = np.stack([evidence.targets[name] for name in names], axis=-1)
    references = np.stack([evidence.references[name] for name in names], axis=-1)
    usual = np.stack([_usual(column) for column in np.moveaxis(references, -2, 0)], axis=-2)
    targets, references = (np.where(np.isnan(x), usual, x) for x in (targets, references))
    weights = _discriminant(references[:, :, 0], evidence.mask)
    return targets @ weights, references @ weights


def _usual(references: Floats) -> Floats:
    """Return the nearest known mean, to stand in for a period in which the holder was silent."""
    known = ~np.isnan(references)
    values = np.where(known, references, 0.0)
    usual = np.zeros(references.shape[1:])
    for axes in ((0, 1), (0, 2), (0,)):
        counts = known.sum(axis=axes, keepdims=True)[0]
        means = values.sum(axis=axes, keepdims=True)[0] / np.maximum(counts, 1)
        usual = np.where(counts > 0, means, usual)
    return usual


def _discriminant(references: Floats, mask: Bools) -> Floats:
    """Return Fisher's direction, in which training moves a record most against its noise."""
    gaps, residuals = [], []
    for signal in np.moveaxis(references, -1, 0):
        inside, outside = side_means(signal, mask)
        gaps.append((inside - outside).mean())
        # One reference says nothing of a record's own noise, and the records' spread stands in.
        centre = signal.mean(axis=0) if len(signal) > 1 else signal.mean()
        residuals.append((signal - centre - gaps[-1] * (mask - 0.5)).ravel())
    covariance = np.atleast_2d(np.cov(residuals, bias=True))
    ridge = _RIDGE * np.trace(covariance) / len(gaps) + np.finfo(np.float32).tiny
    weights = np.linalg.solve(covariance + ridge * np.eye(len(gaps)), gaps)
    size = np.abs(weights).sum()
    return np.asarray(weights / size if size else np.ones(len(gaps)), dtype=np.float64)
