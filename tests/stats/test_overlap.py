from itertools import permutations

import numpy as np
import pytest

from fedaudit.stats.overlap import overlap, top_overlap


def test_the_overlap_is_intersection_over_union_and_nothing_is_no_success():
    guesses = np.array([[1, 1, 0], [0, 0, 0], [0, 0, 0]], dtype=bool)
    truths = np.array([[0, 1, 1], [0, 1, 0], [0, 0, 0]], dtype=bool)
    assert overlap(guesses, truths).tolist() == [1 / 3, 0, 0]
    assert top_overlap(np.zeros(3), truths[0]) == top_overlap(np.ones(3), truths[2]) == 0


@pytest.mark.parametrize("scores", [[3, 2, 2, 2, 1], [1] * 5, [-1, -2, -2, -3, 4]])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_a_tie_gives_the_mean_over_every_way_to_break_it(scores, count):
    scores, truth = np.array(scores, dtype=float), np.array([0, 1, 1, 0, 1], dtype=bool)
    tops = [np.lexsort((lots, -scores))[:count] for lots in permutations(range(5))]
    expected = np.mean([overlap(np.isin(range(5), top), truth) for top in tops])
    assert top_overlap(scores, truth, count) == pytest.approx(expected)
