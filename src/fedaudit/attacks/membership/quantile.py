"""An attack that needs no reference model (after Bertran et al. 2023).

It learns from non-members what signal the model gives to a record that it has never seen, and asks
how far above that each candidate lies.
"""

import numpy as np

from fedaudit.attacks.attack import Evidence, QueryAttack, Signals
from fedaudit.attacks.membership.gaussians import Curves
from fedaudit.attacks.membership.neighbours import kernel, points_of
from fedaudit.attacks.views import QueryView
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Floats, Ints
from fedaudit.support.seeding import stream

_FOLDS = 5
_NUGGET = 0.3
_SAME_CLASS = 0.8
"""The share of the covariance that only records of one class have in common."""
_BLOCK = 4096


class Quantile(QueryAttack):
    """A Gaussian process gives each record's expected signal, and a curve the spread around it."""

    name = "quantile"

    def observe(self, view: QueryView) -> Signals:
        """Score each fold by a fit to the others, as known non-members may be candidates too."""
        known, records = view.population, Records.joined([view.population, view.candidates])
        signal = np.concatenate([view.measure(view.model.task.signal, known), view.signal])[:, 0]
        signal = np.nan_to_num(signal).clip(*np.nanquantile(signal, [0.001, 0.999]))
        points, units = (
            points_of(records),
            records.rows if records.groups is None else records.groups,
        )
        distinct, places = np.unique(units, return_inverse=True)
        folds = stream(0, "folds").permutation(len(distinct))[places] % _FOLDS
        is_known, scores = np.arange(len(records)) < len(known), np.zeros(len(records))
        for fold in np.unique(folds[~is_known]):
            fitted, asked = (np.flatnonzero(x) for x in (is_known & (folds != fold), ~is_known))
            asked = asked[folds[asked] == fold]
            scores[asked] = _excess(points, records.labels, signal, fitted, asked)
        return {"excess": np.where(np.isnan(view.signal[:, 0]), np.nan, scores[~is_known])}

    def score(self, evidence: Evidence) -> Floats:
        return evidence.targets["excess"]


def _excess(points: Floats, labels: Ints, signal: Floats, fitted: Ints, asked: Ints) -> Floats:
    """Return how many standard deviations each asked record lies above its prediction."""
    if len(fitted) < 2:
        return signal[asked]

    def covariance(rows: Ints) -> Floats:
        is_alike = labels[rows, None] == labels[fitted]
        shared = 1 - _SAME_CLASS + _SAME_CLASS * is_alike
        return np.asarray(kernel(points[rows], points[fitted]) * shared)

    precision = np.linalg.inv(covariance(fitted) + _NUGGET * np.eye(len(fitted)))
    mean = signal[fitted].mean()
    weights = precision @ (signal[fitted] - mean)
    left_out = weights / np.diag(precision)
    blocks = np.array_split(asked, len(asked) // _BLOCK + 1)
    expected = mean + np.concatenate([covariance(block) @ weights for block in blocks])
    levels = signal[fitted] - left_out
    order = np.argsort(levels)
    variances = np.interp(expected, levels[order], Curves(levels).positive(left_out**2)[order])
    return np.asarray((signal[asked] - expected) / np.sqrt(variances))
