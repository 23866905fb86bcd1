"""Proportions and means, with intervals."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

from fedaudit.stats.inputs import as_flags, as_group_codes, as_numbers, refuse_rows, require_rows
from fedaudit.stats.intervals import effective_count, rate_interval, tail_of, unit_interval
from fedaudit.support.arrays import Floats, Ints
from fedaudit.support.estimate import Estimate

_EMPTY = Estimate(None, None, None, needs=1)
_ROUNDING = 1e-9


def proportion(successes: object, groups: object = None, confidence: float = 0.95) -> Estimate:
    """Estimate the share of records that are successes. With no records there is no estimate.

    Without groups the interval is Clopper-Pearson's. With groups it is that of a mean of the
    groups' own shares, so copies of a record add nothing. It stays open at 0 and at 1.
    """
    flags = as_flags(successes, "successes")
    codes = as_group_codes(groups, len(flags))
    tail = tail_of(confidence)
    if not len(flags):
        return _EMPTY
    value = float(flags.mean())
    if codes is None:
        return Estimate(value, *rate_interval(value, len(flags), tail))
    units = effective_count(np.bincount(codes))
    variance = _clustered_variance(flags - value, codes)
    return Estimate(value, *unit_interval(value, variance, units, tail))


def f1(
    predicted: object, members: object, groups: object = None, confidence: float = 0.95
) -> Estimate:
    """Estimate the F1 score of the guesses "member", if anybody is a member or is called one.

    F1 is 2J / (1 + J), where J is the proportion of hits among the records that are members or
    are called so. The interval is that of J, carried over.
    """
    guesses, truth = as_flags(predicted, "predicted"), as_flags(members, "members")
    require_rows(truth, len(guesses), "members")
    codes = as_group_codes(groups, len(guesses))
    counted = guesses | truth
    hits = proportion(
        (guesses & truth)[counted], None if codes is None else codes[counted], confidence
    )
    if hits.value is None or hits.low is None or hits.high is None:
        return hits
    value, low, high = (2 * share / (1 + share) for share in (hits.value, hits.low, hits.high))
    return Estimate(value, low, high)


def bounded_mean(
    values: object, bounds: tuple[float, float], clusters: object = None, confidence: float = 0.95
) -> Estimate:
    """Estimate the mean of values that lie within `bounds`, one for each trial.

    The interval lies within the bounds, and stays open when all values are equal. Trials that
    share a cluster count for less, as far as the clusters' means differ, with Student's allowance
    for few clusters. What the sample does not show is not allowed for: with one cluster, or with
    equal values throughout, the interval covers new trials in these clusters only.
    """
    numbers = as_numbers(values, "values", finite=True)
    codes = as_group_codes(clusters, len(numbers), "clusters")
    tail = tail_of(confidence)
    if not len(numbers):
        return _EMPTY
    least, most = bounds
    span = most - least
    scaled = (numbers - least) / span
    outside = (scaled < -_ROUNDING) | (scaled > 1 + _ROUNDING)
    refuse_rows(
        outside, "values", f"outside {least} to {most}", "Give bounds that hold every value"
    )
    scaled = scaled.clip(0, 1)
    if codes is None or codes.max() == 0 or np.ptp(scaled) < _ROUNDING:
        trials = len(scaled)
        low, high = unit_interval(float(scaled.mean()), float(scaled.var()) / trials, trials, tail)
    else:
        low, high = _clustered_interval(scaled, codes, tail)
    value = float(numbers.mean())
    return Estimate(value, min(least + span * low, value), max(least + span * high, value))


def mean(values: object, confidence: float = 0.95) -> Estimate:
    """Estimate the mean of independent values, with Student's interval if there are several."""
    numbers = as_numbers(values, "values", finite=True)
    tail = tail_of(confidence)
    count = len(numbers)
    if not count:
        return _EMPTY
    value = float(numbers.mean())
    if count == 1:
        return Estimate(value, None, None)
    margin = float(-stdtrit(count - 1, tail) * numbers.std(ddof=1)) / math.sqrt(count)
    return Estimate(value, value - margin, value + margin)


def difference(one: Estimate, other: Estimate) -> Estimate:
    """Subtract two independent estimates, and give the result Newcombe's interval."""
    if one.value is None or one.low is None or one.high is None:
        return _EMPTY
    if other.value is None or other.low is None or other.high is None:
        return _EMPTY
    value = one.value - other.value
    below = math.hypot(one.value - one.low, other.high - other.value)
    return Estimate(
        value, value - below, value + math.hypot(one.high - one.value, other.value - other.low)
    )


def _clustered_variance(residuals: Floats, codes: Ints) -> float:
    """Return the variance of the mean, from the totals of whole clusters."""
    totals = np.bincount(codes, weights=residuals)
    return float(totals @ totals) / len(residuals) ** 2


def _clustered_interval(values: Floats, codes: Ints, tail: float) -> tuple[float, float]:
    """Bound a mean in [0, 1], from two or more clusters and values that are not all equal."""
    centre, spread = float(values.mean()), float(values.var())
    sizes = np.bincount(codes)
    clusters = effective_count(sizes)
    # A large cluster pulls the mean towards itself, which hides that share of its residual.
    between = _clustered_variance(
        (values - centre) / np.sqrt(1 - sizes / len(values))[codes], codes
    )
    independent = spread / len(values)
    few_clusters = float(stdtrit(max(clusters - 1, 1), tail) / ndtri(tail)) ** 2
    units = spread / max(between, independent)
    low, high = unit_interval(centre, max(few_clusters * between, independent), units, tail)
    # At worst, each cluster is a single trial.
    lowest, highest = unit_interval(centre, spread / clusters, clusters, tail)
    return max(low, lowest), min(high, highest)
