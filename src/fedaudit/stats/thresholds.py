"""Thresholds that turn scores into guesses. Fit them on other records than those judged."""

import numpy as np

from fedaudit.stats.inputs import require_rows, scores_and_members
from fedaudit.stats.roc import Roc
from fedaudit.support.arrays import Bools, Floats, Ints


def best_threshold(scores: Floats, members: Bools) -> float:
    """Return the t for which guessing "member" at `score >= t` is right most often.

    It lies midway between two scores, so it splits no tie. It is -inf if it is best to accept
    everybody, and inf if nobody. Of equally good thresholds it is the lowest.
    """
    roc = Roc.of(*scores_and_members(scores, members))
    gain = roc.true_positives - roc.false_positives
    # No threshold refuses a score of inf.
    first = int(np.isposinf(roc.levels[0]))
    return roc.threshold(len(gain) - 1 - int(np.argmax(gain[first:][::-1])))


def class_thresholds(scores: Floats, members: Bools, classes: Ints, num_classes: int) -> Floats:
    """Return each class's best threshold, or the overall one if the class lacks either side."""
    scores, members = scores_and_members(scores, members)
    classes = np.asarray(classes)
    require_rows(classes, len(scores), "classes")
    thresholds = np.full(num_classes, best_threshold(scores, members))
    for label in np.intersect1d(classes[members], classes[~members]):
        chosen = classes == label
        thresholds[label] = best_threshold(scores[chosen], members[chosen])
    return thresholds
