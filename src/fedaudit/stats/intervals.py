"""The interval for a mean in [0, 1] that the other figures are built on."""

import numpy as np
from scipy.special import betaincinv

from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.support.errors import InputError


def tail_of(confidence: float) -> float:
    """Return the chance that a two-sided interval may miss on each side."""
    if not 0 < confidence < 1:
        raise InputError.at("confidence", f"it is {confidence}", "Give a number between 0 and 1")
    return (1 - confidence) / 2


def unit_interval(value: float, variance: float, units: float, tail: float) -> tuple[float, float]:
    """Bound a mean in [0, 1], given the variance of its estimate from independent `units`.

    Each bound supposes one more unit, unseen, at the far end of the range, and takes a quantile of
    the mean under Dirichlet weights (Gaffke's bound), through the beta distribution with the same
    two moments. For outcomes of 0 and 1 that is exactly Clopper-Pearson. A sample without any
    spread still gets the width that its size calls for.
    """
    largest_spread = value * (1 - value)
    if variance * units > largest_spread > 0:
        units = largest_spread / variance
    spread = min(variance * units, largest_spread)
    return _lower(value, spread, units, tail), 1 - _lower(1 - value, spread, units, tail)


def rate_interval(rate: float, units: float, tail: float) -> tuple[float, float]:
    """Return Clopper-Pearson bounds on a rate. The number of units need not be whole."""
    return unit_interval(rate, rate * (1 - rate) / units, units, tail)


def rate_upper_bounds(counts: Ints, trials: Ints | int, tail: float) -> Floats:
    """Return one-sided Clopper-Pearson upper bounds, for many counts at once."""
    bounds = 1 - betaincinv(np.maximum(trials - counts, 1), counts + 1, tail)
    return np.where(counts < trials, bounds, 1.0)


def effective_count(sizes: Array) -> float:
    """Return how many equal groups are worth as much as groups of these sizes (Kish)."""
    return float(sizes.sum()) ** 2 / float(sizes @ sizes)


def _lower(value: float, spread: float, units: float, tail: float) -> float:
    if value <= 0:
        return 0.0
    seen = units / (units + 1)
    mean = seen * value
    variance = seen * (spread + value**2 / (units + 1)) / (units + 2)
    concentration = mean * (1 - mean) / variance - 1
    matched = betaincinv(mean * concentration, (1 - mean) * concentration, tail)
    # Two moments miss the skew of a sample with little spread. With none, this bound is exact.
    without_spread = value * tail ** (1 / units)
    return float(min(matched, without_spread))
