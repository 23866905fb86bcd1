"""The accountant against closed forms, published figures and Opacus's own."""

import math

import dp_accounting
import numpy as np
import pytest
from opacus.accountants import PRVAccountant
from scipy.stats import binom, norm

from fedaudit.federation.guarantee import HONEST, Guarantee, rounded_up
from fedaudit.privacy.accounting import Releases, at_sites, epsilon_of, guarantee_of, noise_for

DELTA = 1e-5


def gaussian_delta(epsilon, shift):
    """Balle and Wang 2018, for two unit Gaussians this far apart."""
    tails = norm.logcdf([shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift])
    return math.exp(tails[0]) - math.exp(epsilon + tails[1])


@pytest.mark.parametrize(
    ("releases", "noise", "shift"),
    [
        (Releases(1), 1.0, 1),
        (Releases(25), 2.0, 2.5),
        (Releases(25, replaced=True), 2.0, 5),
        (Releases(4, together=3), 12.0, 0.5),
    ],
)
def test_without_sampling_it_is_the_closed_form(releases, noise, shift):
    assert gaussian_delta(epsilon_of(releases, noise, DELTA), shift) == pytest.approx(DELTA)


@pytest.mark.parametrize(("rounds", "by_rdp"), [(1, 4.73), (20, 30.13)])
def test_it_is_a_little_tighter_than_renyi_accounting(rounds, by_rdp):
    renyi = dp_accounting.rdp.RdpAccountant().compose(dp_accounting.GaussianDpEvent(1), rounds)
    assert renyi.get_epsilon(DELTA) == pytest.approx(by_rdp, abs=0.01)
    assert 0.9 * by_rdp < epsilon_of(Releases(rounds), 1.0, DELTA) < by_rdp


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("noise", "rate", "steps"), [(1.0, 0.08, 130), (4.0, 0.01, 2000)])
def test_with_sampling_it_agrees_with_opacus(noise, rate, steps):
    opacus = PRVAccountant()
    opacus.history = [(noise, rate, steps)]
    upper = opacus.get_epsilon(DELTA, eps_error=0.02)
    assert upper - 0.041 <= epsilon_of(Releases(steps, rate), noise, DELTA) <= 1.01 * upper


@pytest.mark.parametrize(("replaced", "together"), [(False, 1), (True, 1), (False, 5)])
def test_one_sampled_step_matches_the_integral_of_its_worst_pair(replaced, together):
    noise, rate = 1.5, 0.2
    x, width = np.linspace(-30, 30, 60_001, retstep=True)
    drawn = np.arange(together + 1)
    one = norm.pdf(x[:, None], drawn, noise) @ binom.pmf(drawn, together, rate)
    other = one[::-1] if replaced else norm.pdf(x, 0, noise)
    epsilon = epsilon_of(Releases(1, rate, replaced, together), noise, DELTA)
    assert (
        0.9 * DELTA < np.maximum(one - math.exp(epsilon) * other, 0).sum() * width <= 1.001 * DELTA
    )


@pytest.mark.parametrize("releases", [Releases(20, replaced=True), Releases(300, 0.05)])
def test_a_target_is_met_and_not_by_much(releases):
    assert 2.98 < epsilon_of(releases, noise_for(releases, 3.0, DELTA), DELTA) <= 3


def test_extremes_give_a_sound_answer():
    assert epsilon_of(Releases(5, 0.5), 0.0, DELTA) == math.inf
    assert noise_for(Releases(5), 1e-6, DELTA) is None
    assert noise_for(Releases(5), 1e300, DELTA) > 0
    falling = [epsilon_of(Releases(50, 0.1), z, DELTA) for z in (1e-8, 0.011, 0.1, 0.3, 1, 1e3)]
    assert falling == sorted(falling, reverse=True)
    assert math.isfinite(falling[0])
    assert epsilon_of(Releases(50, 0.1), 1.0, 1e-30) > falling[4]


def test_an_epsilon_is_never_shown_smaller_than_it_is():
    shown = [rounded_up(epsilon) for epsilon in (4.3701, 3.0, 0.010001, 100_001.0)]
    assert shown == ["4.38", "3", "0.0101", "101,000"]


def test_a_large_group_keeps_its_credit_for_sampling():
    drawn = list(range(40))
    event = dp_accounting.dp_event.MixtureOfGaussiansDpEvent(
        14.0, drawn, binom.pmf(drawn, 100, 0.02).tolist()
    )
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=0.01)
    reference = accountant.compose(event, 100).get_epsilon(DELTA)
    found = epsilon_of(Releases(100, 0.02, together=100), 14.0, DELTA)
    assert found == pytest.approx(reference, rel=0.005)


@pytest.mark.parametrize(("own_noise", "shift"), [(True, math.sqrt(3)), (False, 3)])
def test_a_patient_at_three_sites_costs_more_under_one_shared_noise(own_noise, shift):
    one = guarantee_of([(Releases(4), 2.0)], DELTA, "group", "add-or-remove", HONEST)
    three = at_sites(one, 3, own_noise=own_noise)
    assert 0.9 * DELTA < gaussian_delta(three.epsilon, shift) <= 1.001 * DELTA
    assert "one group at 3 sites" in str(three)


def test_sites_with_unlike_noise_compose_to_no_less_than_any_two_of_them():
    unlike = [(Releases(12, 0.5), 3.0), (Releases(400, 0.01), 0.8)]
    both = at_sites(
        guarantee_of(unlike, DELTA, "group", "add-or-remove", HONEST), 2, own_noise=True
    )
    opacus = PRVAccountant()
    opacus.history = [(noise, releases.rate, releases.steps) for releases, noise in unlike]
    mixed = opacus.get_epsilon(DELTA, eps_error=0.05)
    assert mixed - 0.1 <= both.epsilon <= 1.2 * mixed


@pytest.mark.parametrize("own_noise", [True, False])
def test_a_bare_pair_grows_by_the_basic_rules(own_noise):
    two = at_sites(Guarantee(1.0, DELTA, "client", "replace", HONEST), 2, own_noise=own_noise)
    assert (two.epsilon, two.delta) == (2, pytest.approx(DELTA * (2 if own_noise else 1 + math.e)))
