"""Each record's signal when it is in and when it is out, from few references and many records.

A record's own references say little: with four, noise often gives the gap between its two means
the wrong sign. So the gap and the variance are fitted as smooth curves over similar records, and a
record departs from the curves only as far as its references repeat the departure.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedaudit.support.arrays import Bools, Floats, Ints

_KNOTS = (0, 0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.92, 1)
"""Quantiles of the level. They crowd among the worst fitted records, which gain the most."""
_RECORDS_A_KNOT = 10
_RIDGE = 3.0
_MOST_CLASSES = 32
_POOLED_PAIRS = 16
"""The curve's variance counts as this many pairs of a record's own references."""
_LEAST_GAP = 0.02
"""The least gap between a record's two means, in standard deviations."""
_LEAST_VARIANCE = 1e-12
_NEGLIGIBLE_LOG_RATIO = 0.5


@dataclass(frozen=True, eq=False)
class Gaussians:
    """One column of a signal. Each field has a number for each record."""

    middle: Floats
    """Halfway between the mean when in and the mean when out."""
    gap: Floats
    deviation: Floats

    @classmethod
    def fit(cls, references: Floats, mask: Bools, curves: "Curves", *, rises: bool) -> Self:
        """Fit each record's Gaussians to the references.

        `rises` says that training raises the signal, unless the references show otherwise.
        """
        inside, outside = side_means(references, mask)
        gaps, is_measured = inside - outside, np.asarray(mask.any(axis=0) & ~mask.all(axis=0))
        if is_measured.any():
            gap, error = _pooled_gaps(gaps, is_measured, references, mask, curves)
        else:
            gap, error = gaps, np.full(len(gaps), np.inf)
        shifts = gap * (mask - 0.5)
        middle = (references - shifts).mean(axis=0)
        # One reference says nothing of a record's own noise, and the records' spread stands in.
        centre = middle if len(mask) > 1 else middle.mean()
        squares, pairs = ((references - shifts - centre) ** 2).mean(axis=0), len(mask) / 2
        pooled = curves.positive(squares) if len(mask) > 1 else squares.mean()
        variance = (pairs * squares + _POOLED_PAIRS * pooled) / (pairs + _POOLED_PAIRS)
        # The pairs' own means take up noise that a target has in full.
        variance *= 1 + 1 / len(mask)
        deviation = np.sqrt(np.maximum(variance, _LEAST_VARIANCE))
        if rises:
            gap = np.where(gap < -3 * error, gap, np.maximum(gap, _LEAST_GAP * deviation))
        return cls(middle, gap, deviation)

    @property
    def separation(self) -> Floats:
        """The gap in standard deviations, which signal detection calls d′."""
        return self.gap / self.deviation

    def noise(self, references: Floats, mask: Bools) -> Floats:
        """Return what the fit leaves of the references' signals, in standard deviations."""
        return (references - self.middle - self.gap * (mask - 0.5)) / self.deviation

    def spread_ratio(self, targets: Floats, references: Floats, mask: Bools) -> Floats:
        """Return what the log likelihood ratio gains if one side is clearly the noisier.

        A defence that disturbs the answers to members alone makes it so.
        """
        squares = (
            (references - np.where(mask, *side_means(references, mask))) / self.deviation
        ) ** 2
        freedom = np.array([np.maximum(side.sum(axis=0) - 1, 0).sum() for side in (mask, ~mask)])
        if not freedom.all():
            return np.zeros(targets.shape)
        variances = np.array([squares[mask].sum(), squares[~mask].sum()]) / freedom
        ratio = float(np.log(np.divide(*np.maximum(variances, _LEAST_VARIANCE))))
        excess = abs(ratio) - _NEGLIGIBLE_LOG_RATIO - 3 * np.sqrt((2 / freedom).sum())
        share = 1 / (1 + np.exp(-np.sign(ratio) * np.clip(excess, 0, 5)))
        gains = [
            self.noise(targets, np.array(is_in)) ** 2 * (1 - 1 / scale) - np.log(scale)
            for is_in, scale in ((True, 2 * share), (False, 2 - 2 * share))
        ]
        gain: Floats = (gains[0] - gains[1]) / 2
        return gain


class Curves:
    """Ridge regression over the records, piecewise linear in their level.

    Args:
        levels: Each record's mean signal.
        labels: Each record's class, which shifts a curve.
        isolation: A further trait of each record, which tilts a curve.
    """

    def __init__(
        self, levels: Floats, labels: Ints | None = None, isolation: Floats | None = None
    ) -> None:
        shares = [q for q in _KNOTS if not 0 < min(q, 1 - q) * len(levels) < _RECORDS_A_KNOT]
        knots = np.unique(np.quantile(levels, shares))
        terms = [np.interp(levels, knots, corner) for corner in np.eye(len(knots))]
        if isolation is not None:
            trait = (isolation - isolation.mean()) / (isolation.std() + 1e-6)
            terms += [trait, trait * np.interp(levels, knots, np.linspace(-1, 1, len(knots)))]
        if labels is not None:
            commonest = np.argsort(-np.bincount(labels), kind="stable")[:_MOST_CLASSES]
            terms += [(labels == label) / 4 for label in commonest]
        self._terms = np.column_stack(terms)

    def fit(self, values: Floats, weights: Floats | None = None) -> Floats:
        weights = np.ones(len(values)) if weights is None else weights / weights.mean()
        mean = np.average(values, weights=weights)
        moments = (weights * (values - mean)) @ self._terms
        fitted: Floats = mean + self._terms @ np.linalg.solve(self._normal(weights), moments)
        return fitted

    def error(self, weights: Floats) -> Floats:
        """Return the standard error of `fit`, if the weights are the values' inverse variances."""
        inverse = np.linalg.inv(self._normal(weights / weights.mean())) / weights.mean()
        variances: Floats = ((self._terms @ inverse) * self._terms).sum(axis=1) + 1 / weights.sum()
        return np.sqrt(variances)

    def positive(self, squares: Floats) -> Floats:
        """Fit a curve for variances, by a few steps of a gamma regression with a log link."""
        logs = np.full(len(squares), np.log(squares.mean() + _LEAST_VARIANCE))
        for _ in range(4):
            logs = self.fit(logs + np.minimum(squares / np.exp(logs) - 1, 8))
        return np.asarray(np.exp(logs))

    def _normal(self, weights: Floats) -> Floats:
        normal: Floats = (self._terms.T * weights) @ self._terms
        return normal + _RIDGE * np.eye(len(normal))


def side_means(references: Floats, mask: Bools) -> tuple[Floats, Floats]:
    """Return each record's mean when in and when out.

    A missing mean is taken to lie the usual gap from the other.
    """
    ins, outs = mask.sum(axis=0), (~mask).sum(axis=0)
    inside = np.where(mask, references, 0.0).sum(axis=0) / np.maximum(ins, 1)
    outside = np.where(mask, 0.0, references).sum(axis=0) / np.maximum(outs, 1)
    gap = inside[ins > 0].mean() - outside[outs > 0].mean() if ins.any() and outs.any() else 0.0
    return np.where(ins, inside, outside + gap), np.where(outs, outside, inside - gap)


def _pooled_gaps(
    gaps: Floats, is_measured: Bools, references: Floats, mask: Bools, curves: Curves
) -> tuple[Floats, Floats]:
    """Return empirical Bayes estimates of the gaps, and their standard errors."""
    scatter = curves.positive((gaps - curves.fit(gaps, is_measured.astype(float))) ** 2)
    weights = is_measured / scatter
    usual, share = curves.fit(gaps, weights), 0.0
    # A pair's masks mirror each other, and so does the noise that the other records cause. Spread
    # within a side would miss that, so two sets of whole pairs show how much of a gap repeats.
    if half := len(mask) // 4 * 2:
        first, second = (
            np.subtract(*side_means(references[rows], mask[rows])) - usual
            for rows in (slice(half), slice(half, None))
        )
        share = float(np.clip((first * second / scatter)[is_measured].mean(), 0, 1))
    pooled = usual + share * is_measured * (gaps - usual)
    return pooled, np.sqrt(curves.error(weights) ** 2 + share * (1 - share) * scatter)
