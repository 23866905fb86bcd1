"""A test of the trade-off curve that a privacy claim puts on every attack."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, ndtr, ndtri

from fedaudit.stats.inputs import scores_and_members
from fedaudit.support.arrays import Bools, Floats

Curve = Callable[[Floats], Floats]
"""Maps false positive rates to the highest true positive rates that a claim allows."""

SIGNIFICANCE = 0.001
"""A planted attack can reach the curve itself, and a refutation fails an audit."""
_THRESHOLDS = 60
_NOISE_SHARES = np.arange(1, 100) / 100
_BAD_LUCK = 1.28
"""Standard errors by which each figure is taken to fall short, in judging a test's power."""


@dataclass(frozen=True)
class CurveCheck:
    """One attack against a claimed curve. Its rates are one-sided bounds, in the claim's favour."""

    tpr: float
    fpr: float
    allowed: float
    """The highest TPR that the claim allows at `fpr`."""
    detectable: float | None
    """The largest share of the noise that would have been refuted nine times in ten, estimated
    from how far the scores lie apart. None if they do not show that any would."""
    units: int = 1
    """How many units came and went together in each trial."""

    @property
    def is_refuted(self) -> bool:
        return self.tpr > self.allowed


def check_curve(
    calibration_scores: Floats,
    calibration_truth: Bools,
    scores: Floats,
    truth: Bools,
    curve: Curve,
) -> CurveCheck:
    """Test whether an attack lies above a curve, as in Nasr et al. (2023).

    Args:
        calibration_scores: Higher for members. They only choose the threshold.
        calibration_truth: Which of them are members.
        scores: Those of other trials, which have to be independent of each other.
        truth: Which of those are members.
        curve: The claim.

    Returns:
        A check that refutes a true curve with a chance of at most `SIGNIFICANCE`.
    """
    calibration = _sides(*scores_and_members(calibration_scores, calibration_truth))
    inside, outside = _sides(*scores_and_members(scores, truth))
    sizes = len(inside), len(outside)
    levels = np.unique(np.quantile(np.concatenate(calibration), np.linspace(0, 1, _THRESHOLDS)))
    thresholds = np.append(levels[1:] / 2 + levels[:-1] / 2, levels[-1])
    # The calibration's rates are judged at its own size, which makes the choice a cautious one.
    rates = [(side >= thresholds[:, None]).mean(axis=1) for side in calibration]
    tpr, fpr = _bounds(rates[0], rates[1], len(calibration[0]), len(calibration[1]))
    threshold = thresholds[np.argmax(_probit(tpr) - _probit(curve(fpr)))]
    seen = [(side >= threshold).mean(keepdims=True) for side in (inside, outside)]
    tpr, fpr = _bounds(seen[0], seen[1], *sizes)
    pooled = [np.concatenate(parts) for parts in zip(calibration, (inside, outside), strict=True)]
    detectable = _detectable(pooled[0], pooled[1], sizes, curve)
    return CurveCheck(float(tpr[0]), float(fpr[0]), float(curve(fpr)[0]), detectable)


def _sides(scores: Floats, truth: Bools) -> tuple[Floats, Floats]:
    return scores[truth], scores[~truth]


def _bounds(tpr: Floats, fpr: Floats, members: int, non_members: int) -> tuple[Floats, Floats]:
    """Bound the TPR from below and the FPR from above, by Clopper-Pearson at any real count."""

    def from_below(rate: Floats, trials: int) -> Floats:
        hits = rate * trials
        bound = betaincinv(np.maximum(hits, 1e-9), trials - hits + 1, SIGNIFICANCE / 2)
        return np.where(hits > 0, bound, 0.0)

    return from_below(tpr, members), 1 - from_below(1 - fpr, non_members)


def _probit(rate: Floats) -> Floats:
    return np.asarray(ndtri(np.clip(rate, 1e-12, 1 - 1e-12)))


def _detectable(
    inside: Floats, outside: Floats, sizes: tuple[int, int], curve: Curve
) -> float | None:
    """Estimate `CurveCheck.detectable`, taking scores as normal and a non-member's as all noise."""
    error = math.sqrt(inside.var() / len(inside) + outside.var() / len(outside))
    shift = float(inside.mean() - outside.mean()) - _BAD_LUCK * error
    if not (shift > 2 * error and outside.var() > 0):
        return None
    noise = _NOISE_SHARES[:, None] * outside.std()
    spread = np.sqrt(noise**2 + max(inside.var() - outside.var(), 0))
    thresholds = shift * np.linspace(0.1, 1.5, 15)
    tpr, fpr = ndtr((shift - thresholds) / spread), ndtr(-thresholds / noise)
    tpr = tpr - _BAD_LUCK * np.sqrt(tpr * (1 - tpr) / sizes[0])
    fpr = fpr + _BAD_LUCK * np.sqrt(fpr * (1 - fpr) / sizes[1])
    tpr, fpr = _bounds(tpr.clip(0, 1), fpr.clip(0, 1), *sizes)
    found = _NOISE_SHARES[(tpr > curve(fpr)).any(axis=1)]
    return float(found.max()) if len(found) else None
