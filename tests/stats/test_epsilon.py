import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import expit, ndtr

from fedaudit.stats.epsilon import epsilon_from_guesses, epsilon_from_one_run, epsilon_from_trials
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import stream

DELTA = 1e-5
both_bounds = pytest.mark.parametrize("bound", [epsilon_from_trials, epsilon_from_one_run])


def randomised_response(epsilon, size, rng):
    # Members come first, so that a bound which broke ties by row would read the truth.
    truth = np.sort(rng.random(size) < 0.5)[::-1]
    return (truth == (rng.random(size) < expit(epsilon))).astype(float), truth


def gaussian(shift, size, rng):
    truth = rng.random(size) < 0.5
    return rng.normal(size=size) + shift * truth, truth


def gaussian_epsilon(shift, delta):
    """The exact ε of the Gaussian mechanism (Balle and Wang 2018)."""

    def excess(epsilon):
        centre = epsilon / shift
        return ndtr(shift / 2 - centre) - np.exp(epsilon) * ndtr(-shift / 2 - centre) - delta

    return optimize.brentq(excess, 0, 100)


def audits(bound, mechanism, strength, size, delta, count):
    rng = stream(0, "audits")
    return np.array(
        [
            bound(*mechanism(strength, size, rng), *mechanism(strength, size, rng), delta).value
            for _ in range(count)
        ]
    )


@both_bounds
@pytest.mark.parametrize(
    ("mechanism", "strength", "delta", "epsilon"),
    [
        (randomised_response, 0, 0, 0),
        (randomised_response, 1, 0, 1),
        (gaussian, 1, 0.01, gaussian_epsilon(1, 0.01)),
    ],
)
def test_bound_seldom_exceeds_the_true_epsilon(bound, mechanism, strength, delta, epsilon):
    exceeded = np.sum(audits(bound, mechanism, strength, 200, delta, count=100) > epsilon)
    assert exceeded <= stats.binom.ppf(0.99, 100, 0.05)


@both_bounds
def test_bound_is_close_for_randomised_response(bound):
    assert 1.7 < np.median(audits(bound, randomised_response, 2, 2000, DELTA, count=9)) < 2


@both_bounds
def test_a_tenth_of_the_claimed_noise_is_exposed(bound):
    claimed = gaussian_epsilon(1, DELTA)
    intact = audits(bound, gaussian, 1, 2000, DELTA, count=9)
    assert np.median(intact) > 1
    assert intact.max() < claimed < audits(bound, gaussian, 10, 2000, DELTA, count=3).min()


@both_bounds
def test_direction_comes_from_calibration(bound):
    rng = stream(0, "direction")
    (first, first_truth), (second, truth) = gaussian(2, 1000, rng), gaussian(2, 600, rng)
    upright = bound(first, first_truth, second, truth, DELTA).value
    assert upright > 1
    assert bound(-first, first_truth, -second, truth, DELTA).value == pytest.approx(upright)
    assert bound(-first, first_truth, second, truth, DELTA).value == 0


@both_bounds
def test_a_perfect_attack_reaches_a_finite_ceiling_that_comparisons_lower(bound):
    truth = np.arange(400) < 200
    scores = np.where(truth, np.inf, -np.inf)
    one, many = (bound(scores, truth, scores, truth, DELTA, count) for count in (1, 20))
    assert 0 < many.value == many.ceiling < one.value == one.ceiling < np.log(400)


@both_bounds
@pytest.mark.parametrize("size", [2, 400])
def test_equal_scores_show_nothing(bound, size):
    truth = np.arange(size) < size // 2
    assert bound(np.zeros(size), truth, np.zeros(size), truth, DELTA).value == 0


@both_bounds
@pytest.mark.parametrize("delta", [-0.1, 1, np.nan])
def test_impossible_delta_is_refused(bound, delta):
    with pytest.raises(InputError, match="delta"):
        bound([0, 1], [0, 1], [0, 1], [0, 1], delta)


def test_trials_give_the_clopper_pearson_formula():
    truth = np.arange(1000) < 400
    scores = np.concatenate([np.arange(400) >= 7, np.arange(600) < 90]).astype(float)
    fnr, fpr = (stats.binomtest(*errors).proportion_ci().high for errors in [(7, 400), (90, 600)])
    found = epsilon_from_trials(scores, truth, scores, truth, delta=0.01)
    assert found.value == pytest.approx(np.log((1 - 0.01 - fpr) / fnr))


@pytest.mark.parametrize(("records", "delta"), [(100, 0), (100, 1e-4), (1000, 1e-4), (5000, 1e-4)])
def test_one_run_bound_is_where_the_p_value_meets_the_significance(records, delta):
    epsilon = epsilon_from_guesses(records, 100, 75, delta, significance=0.05)
    right = stats.binom(100, expit(epsilon))
    steps = np.arange(1, 76)
    slope = np.max((right.cdf(74) - right.cdf(74 - steps)) / steps)
    assert right.sf(74) + 2 * records * delta * slope == pytest.approx(0.05, rel=1e-4)


def test_one_run_abstains_on_records_that_give_nothing_away():
    def few_exposed(share, size, rng):
        scores, truth = gaussian(0, size, rng)
        return scores + 100 * (truth & (rng.random(size) < share)), truth

    # Guessing on all of them would be right 55% of the time, which shows an ε of 0.2 at most.
    assert np.median(audits(epsilon_from_one_run, few_exposed, 0.1, 2000, DELTA, count=5)) > 2
