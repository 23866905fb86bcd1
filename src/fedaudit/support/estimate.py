"""A figure with its confidence interval."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """A value and its two-sided interval, as finite Python floats.

    All three are None when the sample cannot resolve the figure. `needs` is then the number of
    independent units that would: non-member units, for a true positive rate.
    """

    value: float | None
    low: float | None
    high: float | None
    needs: int | None = None


def corrected(confidence: float, comparisons: int) -> float:
    """Return the confidence that each interval needs, so that all hold at once (Bonferroni)."""
    return confidence if comparisons <= 1 else 1 - (1 - confidence) / comparisons


def growth_to_settle(estimate: Estimate, limit: float) -> float | None:
    """Estimate by what factor the sample must grow for the interval to clear the limit.

    It supposes that the value stays and that the interval narrows with the square root of the
    sample. The factor is 1 if the interval is clear already, and None if there is no interval or
    the value sits on the limit.
    """
    value, low, high = estimate.value, estimate.low, estimate.high
    if value is None or low is None or high is None or math.isclose(value, limit, abs_tol=1e-9):
        return None
    margin = high - value if value < limit else value - low
    return max(1.0, (margin / (limit - value)) ** 2)
