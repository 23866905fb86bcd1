"""From noise to ε and back, by dp-accounting. Every ε of the product comes from here."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtr

from fedaudit.federation.guarantee import Profile
from fedaudit.support.arrays import Floats

MOST_NOISE = 1000.0
"""A target ε that needs a larger noise multiplier counts as out of reach."""

_LEAST_NOISE = 1e-9
# Beyond these the numerical accountant overflows or crawls, and sampling goes without credit.
_LARGEST_SAMPLED_EPSILON = 500
_LARGEST_SAMPLED_SHIFT = 100
_LARGEST_SAMPLED_GROUP = 64
_GRID_POINTS = 10_000
_PROFILE_EPSILONS = np.append(0, np.geomspace(0.01, 100, 80))


@dataclass(frozen=True)
class Releases:
    """Noisy sums of clipped contributions, each of which may depend on the sums before it."""

    steps: int
    rate: float = 1.0
    """The chance that a contribution enters a sum, by a coin of its own that the observer
    does not see. It is 1 for any other kind of sampling."""
    replaced: bool = False
    """Whether a contribution is swapped for any other, instead of being left out."""
    together: int = 1
    """How many contributions change at once, as the records of one patient do."""

    @property
    def sensitivity(self) -> int:
        """The most that one sum can move, in clip norms."""
        return self.together * (2 if self.replaced else 1)


@lru_cache(maxsize=4096)
def epsilon_of(releases: Releases, noise_multiplier: float, delta: float) -> float:
    """An upper bound on ε, for noise of this many clip norms. Infinite without noise.

    Without sampling it is exact, since Gaussian mechanisms compose into one.
    """
    import dp_accounting

    if not releases.steps:
        return 0.0
    if noise_multiplier < _LEAST_NOISE:
        return math.inf
    sigma = noise_multiplier / releases.sensitivity / math.sqrt(releases.steps)
    with np.errstate(divide="ignore"):  # It takes the logarithm of a δ of 0 on its way.
        unsampled = float(dp_accounting.get_epsilon_gaussian(sigma, delta))
    if not _sampling_counts(releases, noise_multiplier):
        return unsampled
    sampled = float(_sampled(releases, noise_multiplier).get_epsilon(delta))
    return min(sampled, unsampled) if sampled < _LARGEST_SAMPLED_EPSILON else unsampled


@lru_cache(maxsize=1024)
def noise_for(releases: Releases, epsilon: float, delta: float) -> float | None:
    """The least noise multiplier, to 0.1%, that keeps within ε. None if it is out of reach."""
    too_little, enough = _LEAST_NOISE, MOST_NOISE
    if epsilon_of(releases, enough, delta) > epsilon:
        return None
    while enough > 1.001 * too_little:
        # From above, since the accountant is slowest where there is least noise.
        middle = max(enough / 8, math.sqrt(too_little * enough))
        if epsilon_of(releases, middle, delta) <= epsilon:
            enough = middle
        else:
            too_little = middle
    return enough


def profile_of(mechanisms: Collection[tuple[Releases, float]], delta: float) -> Profile:
    """The (ε, δ) pairs that hold for each of these releases at its noise, that of `delta` first."""
    each = [(epsilon_of(*mechanism, delta), _deltas(*mechanism)) for mechanism in mechanisms]
    deltas = np.max([deltas for _, deltas in each], axis=0)
    stated = max(epsilon for epsilon, _ in each), delta
    return (stated, *zip(_PROFILE_EPSILONS.tolist(), deltas.tolist(), strict=True))


@lru_cache(maxsize=4096)
def _deltas(releases: Releases, noise_multiplier: float) -> Floats:
    epsilons = _PROFILE_EPSILONS
    if not releases.steps or noise_multiplier < _LEAST_NOISE:
        return np.full(len(epsilons), 1.0 if releases.steps else 0.0)
    # The Gaussian mechanism's exact δ (Balle and Wang 2018).
    mu = releases.sensitivity * math.sqrt(releases.steps) / noise_multiplier
    deltas = ndtr(mu / 2 - epsilons / mu) - np.exp(epsilons + log_ndtr(-mu / 2 - epsilons / mu))
    if _sampling_counts(releases, noise_multiplier):
        deltas = np.fmin(deltas, _sampled(releases, noise_multiplier).get_delta(epsilons))
    return np.asarray(np.clip(deltas, 0, 1))


def _sampling_counts(releases: Releases, noise_multiplier: float) -> bool:
    return (
        releases.rate < 1
        and releases.sensitivity / noise_multiplier < _LARGEST_SAMPLED_SHIFT
        and releases.together <= (1 if releases.replaced else _LARGEST_SAMPLED_GROUP)
    )


@lru_cache(maxsize=8)
def _sampled(releases: Releases, noise_multiplier: float) -> Any:
    """The accountant, with all the steps composed."""
    import dp_accounting
    from dp_accounting import dp_event
    from scipy.stats import binom

    if releases.together == 1:
        gaussian = dp_event.GaussianDpEvent(noise_multiplier)
        step = dp_event.PoissonSampledDpEvent(releases.rate, gaussian)
    else:
        # A binomial number of the group's records is in each batch, at worst all pulling one way.
        drawn = list(range(releases.together + 1))
        chances = binom.pmf(drawn, releases.together, releases.rate).tolist()
        step = dp_event.MixtureOfGaussiansDpEvent(noise_multiplier, drawn, chances)
    relations = dp_accounting.NeighboringRelation
    accountant = dp_accounting.pld.PLDAccountant(
        relations.REPLACE_ONE if releases.replaced else relations.ADD_OR_REMOVE_ONE,
        _grid_step(releases, noise_multiplier),
    )
    return accountant.compose(step, releases.steps)


def _grid_step(releases: Releases, noise_multiplier: float) -> float:
    """Fine beside a typical step's privacy loss. The grid rounds up, so any choice is sound."""
    shift = releases.sensitivity / noise_multiplier
    widest_loss = shift**2 / 2 + 10 * shift
    points = _GRID_POINTS if releases.together == 1 else _GRID_POINTS / 5
    return max(min(releases.rate * shift / 10, 0.02), widest_loss / points)
