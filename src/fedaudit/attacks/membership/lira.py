"""The likelihood ratio attack (Carlini et al. 2022), with its estimates pooled across records."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedaudit.attacks.attack import Evidence, SignalAttack
from fedaudit.attacks.membership.gaussians import Curves, Gaussians, side_means
from fedaudit.attacks.membership.neighbours import neighbour_residuals
from fedaudit.support.arrays import Bools, Floats

_FEWEST_TO_COMPARE = 50
"""With fewer candidates, the others say too little of a model to be worth their noise."""
_RIDGE = 0.15
_UNBOUNDED = 1e20
"""A signal beyond this stands for a probability of 0 or 1, which a defence may answer."""


class Lira(SignalAttack):
    name = "lira"
    min_references = 1

    def score(self, evidence: Evidence) -> Floats:
        return joined_ratio(evidence.targets["signal"], evidence.references["signal"], evidence)

    def exposure(self, evidence: Evidence) -> Floats | None:
        return joined_separation(evidence.references["signal"], evidence)


@dataclass(frozen=True, eq=False)
class _Column:
    targets: Floats
    references: Floats
    gaussians: Gaussians


def joined_ratio(targets: Floats, references: Floats, evidence: Evidence) -> Floats:
    """Return each record's log likelihood ratio of being in to being out.

    Each column is calibrated alone, as it is and less what its neighbours predict. The columns are
    then joined as one Gaussian, so that those which repeat each other count once.

    Args:
        targets: (targets, records, columns). The first column rises with a better fit.
        references: (references, records, columns).
        evidence: For the references' mask, and the candidates.

    Returns:
        (targets, records); NaN for a signal that is not a number.
    """
    if not np.isfinite(references).all():
        return np.full(targets.shape[:2], np.nan)
    is_known = ~np.isnan(targets)
    targets = np.where(is_known, targets, references.mean(axis=0))
    columns = list(_columns(targets, references, evidence))
    departures = np.stack([_departures(column) for column in columns], axis=-1)
    ratio = (departures * _weights(columns, evidence.mask)).sum(axis=-1)
    first = columns[0]
    ratio += first.gaussians.spread_ratio(first.targets, first.references, evidence.mask)
    return np.where(is_known.all(axis=-1), ratio, np.nan)


def joined_separation(references: Floats, evidence: Evidence) -> Floats | None:
    """Return how many standard deviations lie between each record's signal in and out."""
    if len(references) < 2 or not np.isfinite(references).all():
        return None
    columns = list(_columns(references[:0], references, evidence))
    separations = np.stack([column.gaussians.separation for column in columns], axis=-1)
    squares = (separations * _weights(columns, evidence.mask)).sum(axis=-1)
    return np.asarray(np.sqrt(np.maximum(squares, 0)))


def _columns(targets: Floats, references: Floats, evidence: Evidence) -> Iterator[_Column]:
    first, mask = len(targets), evidence.mask
    signals = _bounded(np.concatenate([targets, references]), references)
    by_column = np.moveaxis(signals[first:], -1, 0)
    levels = np.column_stack([np.mean(side_means(own, mask), axis=0) for own in by_column])
    versions, isolation = [signals], None
    if evidence.candidates is not None and len(levels) >= _FEWEST_TO_COMPARE and len(mask) > 1:
        units = np.arange(len(levels)) if evidence.units is None else evidence.units
        residuals, isolation = neighbour_residuals(signals, levels, evidence.candidates, units)
        versions.append(residuals)
    for index, level in enumerate(levels.T):
        curves = Curves(level, evidence.labels, isolation)
        for version in versions:
            own = version[..., index]
            fitted = Gaussians.fit(own[first:], mask, curves, rises=index == 0)
            yield _Column(own[:first], own[first:], fitted)


def _bounded(signals: Floats, references: Floats) -> Floats:
    """Bound the signals, so that a few extreme ones cannot swamp a fit across records."""
    usual = np.where(np.abs(references) < _UNBOUNDED, references, 0.0)
    low, high = usual.min(axis=(0, 1)), usual.max(axis=(0, 1))
    reach = np.where(high > low, high - low, 1.0)
    bounded: Floats = signals.clip(low - reach, high + reach)
    return bounded


def _departures(column: _Column) -> Floats:
    """Return how far each target lies above a record's middle, in standard deviations.

    The middles are noisy, and a target may be surer or less sure than the references throughout.
    A line through all the records allows for both, and needs nobody's membership.
    """
    middle, deviation = column.gaussians.middle, column.gaussians.deviation
    departures: Floats = (column.targets - middle) / deviation
    if len(middle) < _FEWEST_TO_COMPARE:
        return departures
    line = np.vander(middle - middle.mean(), 2) / deviation[:, None]
    return np.asarray(departures - (line @ np.linalg.lstsq(line, departures.T)[0]).T)


def _weights(columns: list[_Column], mask: Bools) -> Floats:
    """Return Fisher's discriminant for each record, with one correlation of columns for all."""
    noise = np.array([own.gaussians.noise(own.references, mask).ravel() for own in columns])
    noise /= np.maximum(np.linalg.norm(noise, axis=1, keepdims=True), 1e-12)
    correlation = (1 - _RIDGE) * (noise @ noise.T)
    np.fill_diagonal(correlation, 1.0)
    separations = np.array([own.gaussians.separation for own in columns])
    return np.asarray(np.linalg.solve(correlation, separations).T)
