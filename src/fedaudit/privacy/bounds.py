"""What a guarantee proves of each metric."""

from collections.abc import Callable, Mapping

from fedaudit.federation.guarantee import Guarantee

_GAINS = ("rebuilt", "attribute_gain", "site_gain", "regurgitated")
"""Each is the share of members for whom something happens, less that share of non-members."""

_BOUNDS: dict[str, Callable[[Guarantee], float]] = {
    "auc": lambda claim: claim.auc_at_most,
    # A guarantee holds for each unit by itself, and so for any part of them.
    "auc_most_exposed": lambda claim: claim.auc_at_most,
    "tpr_at_1pct_fpr": lambda claim: claim.tpr_at_1pct_fpr_at_most,
    "tpr_at_0.1pct_fpr": lambda claim: dict(claim.roc_at_most).get(0.001, 1.0),
    **dict.fromkeys(_GAINS, lambda claim: claim.advantage_at_most),
}


def bound_on(claim: Guarantee, metric: str) -> float | None:
    """Return the most that any attack can score on a metric, or None if nothing is proven of it.

    The caller sees to it that the guarantee is for the question's unit and observer.
    """
    return _BOUNDS[metric](claim) if metric in _BOUNDS else None


def proves(claim: Guarantee, limits: Mapping[str, float]) -> bool:
    """Return whether a guarantee keeps every attack within all of these limits, by metric."""
    bounds = ((bound_on(claim, metric), limit) for metric, limit in limits.items())
    return bool(limits) and all(bound is not None and bound <= limit for bound, limit in bounds)
