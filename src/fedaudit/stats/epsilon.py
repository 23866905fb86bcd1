"""Lower bounds on ε from an attack's scores."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, log_expit

from fedaudit.stats.inputs import scores_and_members
from fedaudit.stats.intervals import rate_upper_bounds
from fedaudit.stats.roc import Roc
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import stream

_SIGNIFICANCE = 0.05
_GUESS_COUNTS = 24
_SHORTLIST = 8
# The best of many tests on one sample is partly luck, so the choice is made at a stricter level.
_CAUTION = 0.01
_BISECTIONS = 24


@dataclass(frozen=True)
class EpsilonBound:
    """A lower bound on ε, and the largest that a sample of this size could have given.

    Both are finite and at least 0. A claimed ε above the ceiling was not put to the test.
    """

    value: float
    ceiling: float


def epsilon_from_trials(
    calibration_scores: Floats,
    calibration_truth: Bools,
    scores: Floats,
    truth: Bools,
    delta: float,
    comparisons: int = 1,
) -> EpsilonBound:
    """Bound ε from independent runs of the mechanism, each with the target or without it.

    If the mechanism is (ε, δ)-private, the bound exceeds ε with a chance of at most
    0.05 / comparisons. The threshold and the direction are those with the best bound on the
    calibration trials, which must be other trials than those judged.
    """
    tail = _significance(delta, comparisons) / 2
    calibration_scores, calibration_truth = scores_and_members(
        calibration_scores, calibration_truth
    )
    scores, truth = scores_and_members(scores, truth)
    sign, threshold = _choose_test(calibration_scores, calibration_truth, delta, tail * _CAUTION)
    guesses = sign * scores >= threshold
    # The errors that were made, and beside them none at all.
    misses = np.array([np.sum(truth & ~guesses), 0])
    false_alarms = np.array([np.sum(~truth & guesses), 0])
    ratios = _ratio_bounds(misses, int(truth.sum()), false_alarms, int((~truth).sum()), delta, tail)
    value, ceiling = np.log(np.maximum(ratios, 1)).tolist()
    return EpsilonBound(value, ceiling)


def epsilon_from_one_run(
    calibration_scores: Floats,
    calibration_truth: Bools,
    scores: Floats,
    truth: Bools,
    delta: float,
    comparisons: int = 1,
) -> EpsilonBound:
    """Bound ε from many records in one run (Steinke, Nasr and Jagielski 2023).

    Each judged record must have been trained on by a fair coin of its own; pass one score for each
    coin. If the mechanism is (ε, δ)-private, the bound then exceeds ε with a chance of at most
    0.05 / comparisons. The attack guesses "in" for the highest scores and "out" for the lowest,
    and abstains between. The direction and the two shares come from calibration, which must not
    depend on the judged coins.
    """
    significance = _significance(delta, comparisons)
    calibration_scores, calibration_truth = scores_and_members(
        calibration_scores, calibration_truth
    )
    scores, truth = scores_and_members(scores, truth)
    records = len(scores)
    most = 2 * _guess_count(0.5, records)
    ceiling = epsilon_from_guesses(records, most, most, delta, significance)
    if scores.min() == scores.max():
        return EpsilonBound(0.0, ceiling)

    calibration = _ranked_truth(calibration_scores, calibration_truth, "calibration")
    sign, *shares = _choose_guesses(calibration, delta, significance)
    top, bottom = (_guess_count(share, records) for share in shares)
    ranked = _ranked_truth(scores, truth, "judged")[::sign]
    right = int(_right_guesses(ranked, np.array(top), np.array(bottom)))
    value = epsilon_from_guesses(records, top + bottom, right, delta, significance)
    return EpsilonBound(value, max(value, ceiling))


def epsilon_from_guesses(
    records: int, guesses: int, right: int, delta: float, significance: float
) -> float:
    """Return the largest ε that so many right guesses about the records' coins refute.

    The number of guesses must be fixed beforehand. Under ε, the right guesses are at most those
    of randomised response, a binomial count, but for a term of 2 · records · δ times the largest
    mean probability of the counts just below the one seen.
    """
    if 2 * right <= guesses:
        return 0.0
    counts = np.arange(guesses + 1)
    log_ways = gammaln(guesses + 1) - gammaln(counts + 1) - gammaln(guesses - counts + 1)

    def p_value(epsilon: float) -> float:
        chances = np.exp(log_ways + guesses * log_expit(-epsilon) + counts * epsilon)
        just_below = np.cumsum(chances[:right][::-1]) / counts[1 : right + 1]
        return float(chances[right:].sum() + 2 * records * delta * just_below.max())

    refuted, possible = 0.0, math.log(guesses) + 1
    for _ in range(_BISECTIONS):
        middle = (refuted + possible) / 2
        if p_value(middle) < significance:
            refuted = middle
        else:
            possible = middle
    return refuted


def _significance(delta: float, comparisons: int) -> float:
    if not 0 <= delta < 1:
        raise InputError.at("delta", f"it is {delta}", "Give a number from 0 up to, but under, 1")
    return _SIGNIFICANCE / max(comparisons, 1)


def _ratio_bounds(
    misses: Ints, members: int, false_alarms: Ints, non_members: int, delta: float, tail: float
) -> Floats:
    """Return a lower bound on exp(ε) for each pair of error counts."""
    fnr = rate_upper_bounds(misses, members, tail)
    fpr = rate_upper_bounds(false_alarms, non_members, tail)
    return np.maximum((1 - delta - fnr) / fpr, (1 - delta - fpr) / fnr)


def _choose_test(scores: Floats, truth: Bools, delta: float, tail: float) -> tuple[int, float]:
    """Return the sign and threshold with the best bound, or else with the fewest errors."""
    tests = []
    for sign in (1, -1):
        roc = Roc.of(sign * scores, truth)
        misses = roc.members - roc.true_positives
        ratios = _ratio_bounds(
            misses, roc.members, roc.false_positives, roc.non_members, delta, tail
        )
        ratios = np.maximum(ratios, 1)
        advantage = roc.true_positives / roc.members - roc.false_positives / roc.non_members
        best = int(np.lexsort((advantage, ratios))[-1])
        tests.append((ratios[best], advantage[best], sign, roc.threshold(best)))
    return max(tests)[2:]


def _ranked_truth(scores: Floats, truth: Bools, sample: str) -> Bools:
    """Sort the truth by falling score. Lots break ties, since the rows' order may give it away."""
    lots = stream(0, "one-run ties", sample).random(len(scores))
    return truth[np.lexsort((lots, -scores))]


def _right_guesses(ranked: Bools, top: Ints, bottom: Ints) -> Ints:
    """Count the right guesses, with "in" for the first `top` and "out" for the last `bottom`."""
    inside = np.concatenate(([0], np.cumsum(ranked)))
    right: Ints = inside[top] + bottom - (inside[-1] - inside[len(ranked) - bottom])
    return right


def _guess_count(share: float, records: int) -> int:
    """Return a count that is a little under this share of the records.

    Other coins make another number of records stand out, and guesses past the last of them cost
    far more than a few left out. So stop two standard deviations of the difference short.
    """
    count = share * records
    return math.ceil(count - min(2 * math.sqrt(2 * count * (1 - share)), count / 4))


def _choose_guesses(ranked: Bools, delta: float, significance: float) -> tuple[int, float, float]:
    """Return the sign, and the shares to guess at the top and the bottom, with the best bound."""
    records = len(ranked)
    sizes = np.geomspace(1, records // 2, _GUESS_COUNTS).round().astype(np.intp)
    sizes = np.union1d(sizes, [0])
    top, bottom = (grid.ravel()[1:] for grid in np.meshgrid(sizes, sizes))
    guesses = top + bottom
    plans = []
    for sign in (1, -1):
        right = _right_guesses(ranked[::sign], top, bottom)
        # The bound without δ has a closed form, so it makes the shortlist.
        error_rates = rate_upper_bounds(guesses - right, guesses, significance * _CAUTION)
        for i in np.argsort(error_rates)[:_SHORTLIST]:
            bound = epsilon_from_guesses(
                records, int(guesses[i]), int(right[i]), delta, significance
            )
            plans.append((bound, -error_rates[i], sign, top[i] / records, bottom[i] / records))
    return max(plans)[2:]
