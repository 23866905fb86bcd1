"""Converting between noise and ε, by dp-accounting. Every ε of the product comes from here."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtr

from fedaudit.federation.guarantee import Guarantee, Mechanism, Observer, Profile, Relation, Unit
from fedaudit.federation.guarantee import Releases as Releases
from fedaudit.support.arrays import Floats, Ints

MOST_NOISE = 1000.0
"""A target that needs a larger noise multiplier counts as out of reach."""
PROFILE_EPSILONS = np.append(0, np.geomspace(0.005, 100, 240))

_LEAST_NOISE = 1e-9
# Beyond these the numerical accountant overflows or crawls, and sampling goes without credit.
_LARGEST_SAMPLED_EPSILON = 500
_LARGEST_SAMPLED_SHIFT = 100
_GRID_POINTS = 10_000
_MOST_COUNTS = 128
_NEGLECTED_CHANCE = 1e-25
"""Counts of a group's records in a batch that are together this unlikely go into δ."""


@lru_cache(maxsize=4096)
def epsilon_of(releases: Releases, noise_multiplier: float, delta: float) -> float:
    """Return an upper bound on ε for noise of this many clip norms, or infinity without noise.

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
    left = max(delta - releases.steps * _NEGLECTED_CHANCE, 0)
    sampled = float(_sampled(releases, noise_multiplier).get_epsilon(left))
    return min(sampled, unsampled) if sampled < _LARGEST_SAMPLED_EPSILON else unsampled


def deltas_of(releases: Releases, noise_multiplier: float, epsilons: Floats) -> Floats:
    """Return an upper bound on δ at each of these ε, which are in rising order."""
    if not releases.steps or noise_multiplier < _LEAST_NOISE:
        return np.full(len(epsilons), 1.0 if releases.steps else 0.0)
    # The Gaussian mechanism's exact δ (Balle and Wang 2018).
    mu = releases.sensitivity * math.sqrt(releases.steps) / noise_multiplier
    deltas = ndtr(mu / 2 - epsilons / mu) - np.exp(epsilons + log_ndtr(-mu / 2 - epsilons / mu))
    if _sampling_counts(releases, noise_multiplier):
        sampled = _sampled(releases, noise_multiplier).get_delta(epsilons)
        deltas = np.fmin(deltas, np.add(sampled, releases.steps * _NEGLECTED_CHANCE))
    return np.asarray(np.clip(deltas, 0, 1))


@lru_cache(maxsize=1024)
def noise_for(releases: Releases, epsilon: float, delta: float) -> float | None:
    """Return the least noise multiplier, to 0.1%, that keeps within ε, or None if out of reach."""

    def is_enough(noise: float) -> bool:
        return epsilon_of(releases, noise, delta) <= epsilon

    too_little, enough = _LEAST_NOISE, MOST_NOISE
    if not is_enough(enough):
        return None
    while enough > 1.001 * too_little:
        # From above, since the accountant is slowest where there is least noise.
        middle = max(enough / 8, math.sqrt(too_little * enough))
        if is_enough(middle):
            enough = middle
        else:
            too_little = middle
    return enough


def guarantee_of(
    mechanisms: Collection[Mechanism],
    delta: float,
    unit: Unit,
    relation: Relation,
    observers: tuple[Observer, ...],
    assumptions: tuple[str, ...] = (),
) -> Guarantee:
    """Return the guarantee that holds for every one of several mechanisms.

    Args:
        mechanisms: Releases with their noise multiplier, such as one pair for each client.
        delta: The δ at which ε is stated.
        unit, relation, observers, assumptions: As in `Guarantee`.
    """
    profile = profile_of(mechanisms, delta)
    stated = profile[0][0], delta, unit, relation, observers, assumptions
    return Guarantee(*stated, profile, mechanisms=tuple(mechanisms))


def profile_of(mechanisms: Collection[Mechanism], delta: float) -> Profile:
    """Return the (ε, δ) pairs that hold for each of the mechanisms, that of `delta` first."""
    each = [(epsilon_of(*mechanism, delta), _deltas(*mechanism)) for mechanism in mechanisms]
    deltas = np.max([deltas for _, deltas in each], axis=0)
    return as_profile(max(epsilon for epsilon, _ in each), delta, deltas)


def as_profile(epsilon: float, delta: float, deltas: Floats) -> Profile:
    """Join a stated pair with a δ for each of `PROFILE_EPSILONS`."""
    return ((epsilon, delta), *zip(PROFILE_EPSILONS.tolist(), deltas.tolist(), strict=True))


def weakest(claims: Sequence[Guarantee]) -> Guarantee:
    """Return what holds of each of several accounted guarantees that differ only in their noise."""
    first, epsilon = claims[0], max(claim.epsilon for claim in claims)
    deltas = np.max([np.array(claim.profile)[1:, 1] for claim in claims], axis=0)
    stated = epsilon, first.delta, first.unit, first.relation, first.observers, first.assumptions
    mechanisms = tuple(mechanism for claim in claims for mechanism in claim.mechanisms)
    return Guarantee(*stated, as_profile(epsilon, first.delta, deltas), mechanisms=mechanisms)


def at_sites(claim: Guarantee, sites: int, *, own_noise: bool) -> Guarantee:
    """Return what a guarantee for one site comes to for a unit that is at several.

    Args:
        claim: The guarantee for a unit at any one site.
        sites: How many sites hold the unit.
        own_noise: Whether each site adds all of its noise itself, so that the sites compose. If
            not, the unit's contributions meet in one sum under one noise, which costs more.
    """
    joint: list[Mechanism] = []
    if own_noise and math.isfinite(claim.epsilon):
        profile = _composed(claim.profile, sites)
    elif claim.mechanisms:
        joint = [(replace(r, together=r.together * sites), noise) for r, noise in claim.mechanisms]
        profile = profile_of(joint, claim.delta)
    else:  # Group privacy, which needs no more than the stated pair.
        growth = np.exp(np.minimum(claim.epsilon * np.arange(sites), 100)).sum()
        profile = ((sites * claim.epsilon, min(claim.delta * float(growth), 1.0)),)
    stated = *profile[0], claim.unit, claim.relation, claim.observers, claim.assumptions
    return Guarantee(*stated, profile, sites, mechanisms=tuple(joint))


def for_group(claim: Guarantee, records: int) -> Guarantee:
    """Return what a guarantee for one record comes to for a group of so many."""
    return replace(at_sites(claim, records, own_noise=False), unit="group", sites=claim.sites)


@lru_cache(maxsize=256)
def _composed(profile: Profile, times: int) -> Profile:
    """Compose the worst pair of distributions that a profile allows with itself.

    A δ is convex in exp(ε), so the chords between the known pairs bound it, and those chords are a
    distribution of losses (Doroshenko et al. 2022). The sites need not run the same mechanism.
    """
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

    epsilon, delta = profile[0]
    step = max(epsilon, 1e-3) / 500
    # Past 1e-12 the accountant's own rounding shows. What is left there becomes an infinite loss.
    ends = [known for known, chance in sorted(profile) if chance < 1e-12]
    end = min(ends[0] if ends else max(profile)[0], 8 * max(epsilon, 1e-3))
    if len(profile) == 1 or max(end, times * epsilon) > PROFILE_EPSILONS[-1]:
        return ((times * epsilon, min(times * delta, 1.0)),)
    losses = np.arange(math.ceil(end / step) + 1) * step
    known, chances = np.array(sorted(profile)).T
    hull = _lower_hull(np.exp(known), np.minimum.accumulate(chances))
    deltas = np.interp(np.exp(losses), *hull)
    slopes = np.append(np.diff(deltas) / np.diff(np.exp(losses)), 0)
    above = np.maximum(np.diff(slopes), 0) * np.exp(losses[1:])
    below = above * np.exp(-losses[1:])
    masses = np.concatenate([below[::-1], [max(1 - deltas[-1] - (above + below).sum(), 0)], above])
    pmf = dict(enumerate(masses.tolist(), start=-len(above)))
    one = PrivacyLossDistribution.create_from_rounded_probability(pmf, deltas[-1], step)
    whole = one.self_compose(times)
    deltas = np.clip(whole.get_delta_for_epsilon(PROFILE_EPSILONS), 0, 1)
    return as_profile(float(whole.get_epsilon_for_delta(delta)), delta, deltas)


def _lower_hull(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return the corners of the largest convex function under points that are sorted by x."""
    kept: list[int] = []
    for c in range(len(x)):
        while len(kept) > 1:
            a, b = kept[-2:]
            if (y[b] - y[a]) * (x[c] - x[a]) < (y[c] - y[a]) * (x[b] - x[a]):
                break
            kept.pop()
        kept.append(c)
    return x[kept], y[kept]


@lru_cache(maxsize=4096)
def _deltas(releases: Releases, noise_multiplier: float) -> Floats:
    return deltas_of(releases, noise_multiplier, PROFILE_EPSILONS)


def _sampling_counts(releases: Releases, noise_multiplier: float) -> bool:
    if releases.rate >= 1 or (releases.replaced and releases.together > 1):
        return False
    return _largest_shift(releases) / noise_multiplier < _LARGEST_SAMPLED_SHIFT


def _largest_shift(releases: Releases) -> int:
    return releases.sensitivity if releases.together == 1 else int(_drawn(releases)[0][-1])


@lru_cache(maxsize=64)
def _drawn(releases: Releases) -> tuple[Ints, Floats]:
    """Return how many of a group's records a batch can hold, and the chance of each count.

    Where there are many counts, each is rounded up to one of a few, which only adds to ε.
    """
    from scipy.stats import binom

    law = binom(releases.together, releases.rate)
    every = np.arange(releases.together + 1)
    most = max(int(np.argmax(law.sf(every) < _NEGLECTED_CHANCE)), 1)
    least = min(int(np.argmax(law.cdf(every) > _NEGLECTED_CHANCE)), most - 1)
    counts = np.unique(np.linspace(least, most, _MOST_COUNTS).round().astype(np.int64))
    chances = np.bincount(np.searchsorted(counts, every[: most + 1]), law.pmf(every[: most + 1]))
    return counts, chances / chances.sum()


@lru_cache(maxsize=8)
def _sampled(releases: Releases, noise_multiplier: float) -> Any:
    """Return the accountant, with all the steps composed."""
    import dp_accounting
    from dp_accounting import dp_event

    if releases.together == 1:
        gaussian = dp_event.GaussianDpEvent(noise_multiplier)
        step = dp_event.PoissonSampledDpEvent(releases.rate, gaussian)
    else:
        # A binomial number of the group's records is in each batch, at worst all pulling one way.
        counts, chances = _drawn(releases)
        step = dp_event.MixtureOfGaussiansDpEvent(
            noise_multiplier, counts.tolist(), chances.tolist()
        )
    relations = dp_accounting.NeighboringRelation
    accountant = dp_accounting.pld.PLDAccountant(
        relations.REPLACE_ONE if releases.replaced else relations.ADD_OR_REMOVE_ONE,
        _grid_step(releases, noise_multiplier),
    )
    return accountant.compose(step, releases.steps)


def _grid_step(releases: Releases, noise_multiplier: float) -> float:
    """Return a step that is fine beside a typical privacy loss. Any is sound, as it rounds up."""
    shift = _largest_shift(releases) / noise_multiplier
    typical_loss = releases.rate * releases.sensitivity / noise_multiplier
    widest_loss = shift**2 / 2 + 10 * shift
    points = _GRID_POINTS if releases.together == 1 else _GRID_POINTS / 5
    return max(min(typical_loss / 10, 0.02), widest_loss / points)
