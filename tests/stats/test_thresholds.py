import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedaudit.stats.thresholds import best_threshold, class_thresholds

LEVELS = [-np.inf, -1e308, 0.0, 1.0, float(np.nextafter(1, 2)), 1e308, 1.7e308, np.inf]


@given(st.lists(st.tuples(st.sampled_from(LEVELS), st.booleans()), min_size=2, max_size=20))
def test_no_threshold_is_right_more_often(rows):
    scores, members = map(np.array, zip(*rows, strict=True))
    members[:2] = True, False

    def right(threshold):
        return np.sum((scores >= threshold) == members)

    assert right(best_threshold(scores, members)) == max(map(right, LEVELS))


def test_threshold_lies_midway_across_the_gap():
    assert best_threshold(np.array([0, 2, 6, 7]), np.array([0, 0, 1, 1])) == 4


def test_a_class_that_lacks_a_side_takes_the_overall_threshold():
    scores = np.array([0, 2, 10, 14, 3, 4])
    members = np.array([0, 1, 0, 1, 1, 1])
    classes = np.array([0, 0, 1, 1, 2, 2])
    assert class_thresholds(scores, members, classes, 4).tolist() == [1, 12, 1, 1]
    assert class_thresholds(scores[2:], members[2:], classes[2:], 2).tolist() == [-np.inf, 12]
