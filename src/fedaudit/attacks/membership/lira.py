"""The likelihood ratio attack (Carlini et al. 2022), with its estimates pooled across records."""

import numpy as np

from fedaudit.attacks.attack import Evidence, SignalAttack
from fedaudit.support.arrays import Bools, Floats

_POOLED_WEIGHT = 16
"""The pooled variance counts as this many references of a record's own."""
_RECORDS_A_TERM = 20
_MOST_TERMS = 4
_LEAST_VARIANCE = 1e-12


class Lira(SignalAttack):
    name = "lira"
    min_references = 1

    def score(self, evidence: Evidence) -> Floats:
        targets, references = evidence.targets["signal"], evidence.references["signal"]
        return joined_ratio(targets, references, evidence.mask)


def joined_ratio(targets: Floats, references: Floats, mask: Bools) -> Floats:
    """The log ratio of a signal with several columns, along its last axis, taken as independent."""
    columns = zip(np.moveaxis(targets, -1, 0), np.moveaxis(references, -1, 0), strict=True)
    return np.asarray(np.sum([likelihood_ratio(*column, mask) for column in columns], axis=0))


def likelihood_ratio(targets: Floats, references: Floats, mask: Bools) -> Floats:
    """The log ratio of two Gaussians, fitted to each record's signal when it is in and when out.

    Rows are federations and columns are records. With few references, noise often gives the gap
    between a record's two means the wrong sign, and the attack then guesses backwards. So each
    gap is drawn towards that of similar records, as far as noise explains the difference.
    """
    if not np.isfinite(references).all():
        return np.full(targets.shape, np.nan)
    inside, outside = side_means(references, mask)
    ins, outs = mask.sum(axis=0), (~mask).sum(axis=0)
    variances = _variances(references, mask, inside, outside)
    noise = variances[0] / np.maximum(ins, 1) + variances[1] / np.maximum(outs, 1)
    gap = _shrunk(inside - outside, inside + outside, np.where(ins * outs > 0, noise, np.inf))
    lower = references.mean(axis=0) - gap * ins / len(mask)
    surprises = [
        (targets - mean) ** 2 / variance + np.log(variance)
        for mean, variance in zip((lower + gap, lower), variances, strict=True)
    ]
    ratio: Floats = (surprises[1] - surprises[0]) / 2
    return ratio


def side_means(references: Floats, mask: Bools) -> tuple[Floats, Floats]:
    """Each record's mean when in and when out. A missing one lies the usual gap from the other."""
    ins, outs = mask.sum(axis=0), (~mask).sum(axis=0)
    inside = np.where(mask, references, 0.0).sum(axis=0) / np.maximum(ins, 1)
    outside = np.where(mask, 0.0, references).sum(axis=0) / np.maximum(outs, 1)
    gap = inside[ins > 0].mean() - outside[outs > 0].mean() if ins.any() and outs.any() else 0.0
    return np.where(ins, inside, outside + gap), np.where(outs, outside, inside - gap)


def _variances(references: Floats, mask: Bools, inside: Floats, outside: Floats) -> Floats:
    """A row for each side: the side's pooled variance, times a scale for each record."""
    sides = np.array([mask, ~mask])
    squares = (sides * (references - np.where(mask, inside, outside)) ** 2).sum(axis=1)
    freedom = np.maximum(sides.sum(axis=1) - 1, 0)
    if not freedom.any(axis=1).all():
        # With one reference a side, the gaps hold the noise of both.
        variance = (inside - outside).var() / 2 if len(mask) > 1 else references.var()
        return np.full(squares.shape, max(variance, _LEAST_VARIANCE))
    pooled = np.maximum(squares.sum(axis=1) / freedom.sum(axis=1), _LEAST_VARIANCE)[:, None]
    scale = ((squares / pooled).sum(axis=0) + _POOLED_WEIGHT) / (freedom.sum(0) + _POOLED_WEIGHT)
    variances: Floats = pooled * scale
    return variances


def _shrunk(gaps: Floats, levels: Floats, noise: Floats) -> Floats:
    """Empirical Bayes, around a smooth curve in the level's rank: hard records gain the most."""
    measured = np.isfinite(noise)
    if not measured.any():
        return gaps
    ranks = np.searchsorted(np.sort(levels), levels) / len(levels)
    terms = np.vander(ranks, min(1 + measured.sum() // _RECORDS_A_TERM, _MOST_TERMS))
    usual = terms @ np.linalg.lstsq(terms[measured], gaps[measured])[0]
    spread = max(float(((gaps - usual) ** 2 - noise)[measured].mean()), 0.0)
    shrunk: Floats = usual + (gaps - usual) * spread / (spread + noise)
    return shrunk
