"""The likelihood ratio attack (Carlini et al. 2022)."""

import numpy as np

from fedaudit.arrays import Bools, Floats
from fedaudit.attacks.membership.attack import Evidence, QueryAttack
from fedaudit.attacks.membership.probabilities import log_odds

_POOLED_WEIGHT = 16
"""The pooled variance counts as this many references of a record's own."""
_LEAST_VARIANCE = 1e-12


class Lira(QueryAttack):
    name = "lira"
    min_references = 1

    def score(self, evidence: Evidence) -> Floats:
        return likelihood_ratio(
            log_odds(evidence.targets["answers"], evidence.labels),
            log_odds(evidence.references["answers"], evidence.labels),
            evidence.coins,
        )


def likelihood_ratio(targets: Floats, references: Floats, coins: Bools) -> Floats:
    """The log ratio of two Gaussians, fitted to each record's signal when it is in and when out.

    Rows are federations and columns are records.
    """
    means = side_means(references, coins)
    fallback = _variance_without_repeats(references, coins)
    likelihoods = []
    for side, mean in zip((coins, ~coins), means, strict=True):
        squares = np.where(side, (references - mean) ** 2, 0.0).sum(axis=0)
        freedom = np.maximum(side.sum(axis=0) - 1, 0)
        pooled = squares.sum() / freedom.sum() if freedom.any() else fallback
        variance = (squares + _POOLED_WEIGHT * pooled) / (freedom + _POOLED_WEIGHT)
        variance = np.maximum(variance, _LEAST_VARIANCE)
        likelihoods.append(-((targets - mean) ** 2 / variance + np.log(variance)) / 2)
    ratio: Floats = likelihoods[0] - likelihoods[1]
    return ratio


def side_means(references: Floats, coins: Bools) -> tuple[Floats, Floats]:
    """Each record's mean when in and when out. A missing one lies the usual gap from the other."""
    ins, outs = coins.sum(axis=0), (~coins).sum(axis=0)
    inside = np.where(coins, references, 0.0).sum(axis=0) / np.maximum(ins, 1)
    outside = np.where(coins, 0.0, references).sum(axis=0) / np.maximum(outs, 1)
    gap = inside[ins > 0].mean() - outside[outs > 0].mean() if ins.any() and outs.any() else 0.0
    return np.where(ins, inside, outside + gap), np.where(outs, outside, inside - gap)


def _variance_without_repeats(references: Floats, coins: Bools) -> float:
    """For one reference a side: the gaps between the sides hold the noise of both."""
    paired = coins.any(axis=0) & ~coins.all(axis=0)
    if paired.sum() < 2:
        return float(references.var())
    inside, outside = side_means(references[:, paired], coins[:, paired])
    return float((inside - outside).var() / 2)
