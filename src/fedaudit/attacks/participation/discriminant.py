"""How the built-in attacks make one score of their signals, fitted on few federations."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedaudit.attacks.attack import Attack, Evidence, RoundAttack, Signals
from fedaudit.attacks.participation.view import ParticipationView
from fedaudit.attacks.views import RoundView
from fedaudit.stats.ranking import Ranking
from fedaudit.support.arrays import Bools, Floats

SIGNALS = "signals"
_LEAST_SPREAD = 1e-6


class FittedAttack(Attack):
    """Learns the direction and the weights of its `signals` on the attacker's own federations."""

    def score(self, evidence: Evidence) -> Floats:
        known, judged = (self.features(s[SIGNALS]) for s in (evidence.references, evidence.targets))
        return Discriminant.fit(known, evidence.mask[:, 0])(judged)[:, None]

    def features(self, signals: Floats) -> Floats:
        """Return the columns that the discriminant is fitted on: by default, all the signals."""
        return signals


class FittedRoundAttack(FittedAttack, RoundAttack):
    """A fitted attack whose signals are those of all the rounds, joined end to end."""

    @abstractmethod
    def measure(self, view: ParticipationView) -> Sequence[float]:
        """Return this round's signals."""

    def observe(self, view: RoundView) -> Signals:
        assert isinstance(view, ParticipationView)
        view.state.setdefault(SIGNALS, []).extend(self.measure(view))
        return {}

    def finish(self, view: RoundView) -> Signals:
        return {SIGNALS: np.array(view.state[SIGNALS])}


@dataclass(frozen=True, eq=False)
class Discriminant:
    """Fisher's linear discriminant. With one signal, all that it learns is the direction.

    A signal that is not finite, as after divergence, counts as an ordinary one.
    """

    centre: Floats
    weights: Floats

    @classmethod
    def fit(cls, signals: Floats, truth: Bools) -> Self:
        """Fit it on a row of signals for each federation, and whether the target took part."""
        finite = (column[np.isfinite(column)] for column in signals.T)
        centre = np.array([np.median(values) if len(values) else 0.0 for values in finite])
        centred = _centred(signals, centre)
        inside, outside = centred[truth].mean(axis=0), centred[~truth].mean(axis=0)
        residuals = centred - np.where(truth[:, None], inside, outside)
        spread = np.maximum(residuals.std(axis=0), _LEAST_SPREAD * centred.std(axis=0))
        spread[spread == 0] = 1
        samples, size = signals.shape
        correlation = (residuals / spread).T @ (residuals / spread) / samples
        # The fewer the federations for each signal, the less their correlations are believed.
        doubt = size / (size + samples)
        shrunk = (1 - doubt) * correlation + doubt * np.eye(size)
        weights = np.linalg.solve(shrunk, (inside - outside) / spread) / spread
        if not weights.any():
            weights = 1 / spread
        # An outlier can turn the means around, and cannot turn the ranks.
        auc = Ranking(centred @ weights, truth).auc().value
        return cls(centre, -weights if auc is not None and auc < 0.5 else weights)

    def __call__(self, signals: Floats) -> Floats:
        scores: Floats = (_centred(signals, self.centre) * self.weights).sum(axis=1)
        return scores


def _centred(signals: Floats, centre: Floats) -> Floats:
    return np.where(np.isfinite(signals), signals - centre, 0.0)
