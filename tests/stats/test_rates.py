import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr, ndtri
from sklearn.metrics import f1_score

from fedaudit.stats.rates import bounded_mean, f1, mean, proportion
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate, corrected
from fedaudit.support.seeding import stream
from tests.stats.simulation import correlated_noise, coverage


@pytest.mark.parametrize("confidence", [0.95, 1 - 1e-7])
@pytest.mark.parametrize(("hits", "trials"), [(0, 1), (0, 20), (1, 20), (20, 20), (4100, 5000)])
def test_proportion_is_clopper_pearsons(hits, trials, confidence):
    exact = stats.binomtest(hits, trials).proportion_ci(confidence)
    found = proportion(np.arange(trials) < hits, confidence=confidence)
    assert (found.value, found.low, found.high) == pytest.approx((hits / trials, *exact), abs=1e-8)


@pytest.mark.parametrize("hits", [0, 37, 100])
def test_copies_add_nothing_to_a_proportion(hits):
    rows = np.repeat(np.arange(100), 30)
    assert vars(proportion(rows < hits, rows)) == pytest.approx(
        vars(proportion(np.arange(100) < hits))
    )


@pytest.mark.parametrize("sizes", [[10] * 3, [4] * 50, [60] + [3] * 20], ids=len)
def test_proportion_covers_the_truth_with_groups(sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)

    def estimate(rng):
        return proportion(correlated_noise(groups, 0.7, rng) < ndtri(0.8), groups)

    assert coverage(estimate, 0.8, samples=400) >= 0.93


def test_f1_matches_sklearn():
    predicted, members = stream(0, "f1").random((2, 300)) < 0.4
    assert f1(predicted, members).value == pytest.approx(f1_score(members, predicted))


@pytest.mark.parametrize("copies", [1, 5])
def test_f1_covers_the_truth(copies):
    rows = np.repeat(np.arange(100), copies)

    def estimate(rng):
        members = rng.random(100) < 0.5
        predicted = rng.random(100) < np.where(members, 0.8, 0.4)
        return f1(predicted[rows], members[rows], rows)

    assert coverage(estimate, 2 * 0.8 / (1 + 0.8 + 0.4), samples=400) >= 0.93


def test_f1_of_no_guess_is_zero_with_an_open_interval():
    found = f1([0] * 40, [0, 1] * 20)
    assert found.value == found.low == 0
    assert 0 < found.high < 0.3


def test_nothing_to_count_gives_no_estimate():
    for found in proportion([]), f1([0], [0]), bounded_mean([], (0, 1)), mean([]):
        assert found == Estimate(None, None, None, needs=1)


@pytest.mark.parametrize("trials", [20, 200])
@pytest.mark.parametrize(
    ("outcomes", "chances"),
    [([-1, 0, 1], [0.1, 0.8, 0.1]), ([0, 1], [0.9, 0.1]), ([-1, 0.5, 0.6], [0.04, 0.48, 0.48])],
)
def test_bounded_mean_covers_the_truth_when_extremes_are_rare(outcomes, chances, trials):
    def estimate(rng):
        return bounded_mean(rng.choice(outcomes, trials, p=chances), (-1, 1))

    assert coverage(estimate, np.dot(outcomes, chances), samples=400) >= 0.93


@pytest.mark.parametrize("correlation", [0.1, 0.7])
@pytest.mark.parametrize("sizes", [[10] * 3, [10] * 5, [4] * 25, [40, 5, 5, 5]], ids=len)
def test_bounded_mean_covers_the_truth_with_clusters(sizes, correlation):
    clusters = np.repeat(np.arange(len(sizes)), sizes)

    def estimate(rng):
        return bounded_mean(ndtr(correlated_noise(clusters, correlation, rng)), (0, 1), clusters)

    assert coverage(estimate, 0.5, samples=300) >= 0.93


def test_bounded_mean_nears_students_interval():
    values = stream(0, "student").random(200)
    bounded, student = bounded_mean(values, (0, 1)), mean(values)
    assert 1 < (bounded.high - bounded.low) / (student.high - student.low) < 1.1


@pytest.mark.parametrize("clusters", [None, [0] * 50, np.arange(50) % 5])
@pytest.mark.parametrize("value", [-1, 0, 0.1, 1])
def test_equal_values_leave_room_for_an_unseen_trial(value, clusters):
    unseen = 1 - 0.025 ** (1 / 50)
    found = bounded_mean([value] * 50, (-1, 1), clusters)
    assert found.low == pytest.approx(value - unseen * (value + 1))
    assert found.high == pytest.approx(value + unseen * (1 - value))


def test_a_plain_leak_shows_through_few_clusters_and_many_comparisons():
    gains = np.arange(50) >= 5
    assert bounded_mean(gains, (-1, 1), np.arange(50) % 5, corrected(0.95, 20)).low > 0.1


def test_values_outside_the_bounds_are_refused():
    with pytest.raises(InputError, match=r"row 1 .*outside 0 to 1"):
        bounded_mean([0.5, -0.5], (0, 1))
    with pytest.raises(InputError, match=r"row 0 .*infinite"):
        mean([np.inf, 1])


def test_mean_has_students_interval():
    values = [3.0, -1.0, 12.5, 4.0]
    found = mean(values, 0.9)
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.9)
    assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert mean([3.0]) == Estimate(3.0, None, None)
