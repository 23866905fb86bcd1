"""How well a guessed set of labels matches the true one: the attack success rate of one trial."""

import math

import numpy as np

from fedaudit.support.arrays import Bools, Floats


def overlap(guess: Bools, truth: Bools) -> Floats:
    """Return the intersection over union along the last axis, which is 0 for an empty truth."""
    shares: Floats = (guess & truth).sum(-1) / np.maximum((guess | truth).sum(-1), 1)
    return shares


def top_overlap(scores: Floats, truth: Bools, count: int | None = None) -> float:
    """Return the overlap of the `count` top-scoring labels, by default as many as are true.

    A tie is settled by lot and the mean over all lots is returned, so the labels' order never
    counts. Scores that are all zero are no guess, with an overlap of 0.
    """
    wanted = int(truth.sum())
    count = wanted if count is None else count
    if not (wanted and count and scores.any()):
        return 0.0
    last = np.sort(scores)[-count]
    tied = np.isclose(scores, last, rtol=1e-9, atol=0)
    above = (scores > last) & ~tied
    lots, sure = count - int(above.sum()), int((above & truth).sum())
    right, wrong = int((tied & truth).sum()), int((tied & ~truth).sum())
    ways = math.comb(right + wrong, lots)
    return sum(
        math.comb(right, hits)
        * math.comb(wrong, lots - hits)
        / ways
        * (sure + hits)
        / (count + wanted - sure - hits)
        for hits in range(min(lots, right) + 1)
    )
