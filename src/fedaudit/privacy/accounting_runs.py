"""Adding up rounds whose number and settings may depend on what earlier rounds gave.

Two rules share δ. Steps like the first, up to the number that the first run planned, were fixed
before any result, so the exact accountant applies. Anything else goes through a Rényi filter
(Feldman and Zrnic 2021), whose orders and their shares of δ depend only on the budget and the first
step. Every history ends under just one of the rules, so their two δ add up.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from fedaudit.federation.guarantee import Guarantee, Observer, Releases, Unit
from fedaudit.privacy.accounting import (
    PROFILE_EPSILONS,
    as_profile,
    deltas_of,
    epsilon_of,
    guarantee_of,
)
from fedaudit.support.arrays import Bools, Floats

_ORDERS = np.unique(np.geomspace(2, 512, 48).round())
_MAIN_SHARE = 0.9
"""The share of δ for the order that suits the first step. The other orders divide the rest."""
_BUDGETS = np.geomspace(1e-3, 1e5, 12_000)


@dataclass(frozen=True)
class Charge:
    """Steps of the Poisson-sampled Gaussian mechanism, paid for at once."""

    steps: int
    rate: float
    noise_multiplier: float
    planned_steps: int | None = None
    """How many steps its whole run was to have, if that was said."""


def is_within(charges: Sequence[Charge], budget: float, delta: float) -> bool:
    """Return whether a site that is held to (budget, δ) may make all of these releases."""
    first = charges[0]

    def fits(steps: int) -> bool:
        spent = epsilon_of(Releases(steps, first.rate), first.noise_multiplier, delta)
        return spent <= budget * (1 + 1e-9)

    plan_fits = first.planned_steps is not None and fits(first.planned_steps)
    if _keeps_to_first_plan(charges):
        return plan_fits or fits(sum(charge.steps for charge in charges))
    # The exact rule keeps the δ of the most steps that it could have admitted.
    most = first.planned_steps if first.planned_steps and plan_fits else _most_that(fits)
    budgets = np.array([budget])
    reserved = deltas_of(Releases(most, first.rate), first.noise_multiplier, budgets)[0]
    return reserved < delta and bool(_filter_admits(charges, budgets, delta - reserved, delta)[0])


def guarantee_for(
    charges: Sequence[Charge],
    delta: float,
    unit: Unit,
    observers: tuple[Observer, ...],
    assumptions: tuple[str, ...],
) -> Guarantee:
    """Return the guarantee of all these releases together, for adding or removing one unit."""
    if _keeps_to_first_plan(charges):
        first = charges[0] if charges else Charge(0, 1.0, 1.0)
        releases = Releases(sum(charge.steps for charge in charges), first.rate)
        mechanisms = [(releases, first.noise_multiplier)]
        return guarantee_of(mechanisms, delta, unit, "add-or-remove", observers, assumptions)
    admitted = _BUDGETS[_filter_admits(charges, _BUDGETS, delta, delta)]
    epsilon = float(admitted[0]) if len(admitted) else math.inf
    logs = _log_deltas(_divergences(charges), PROFILE_EPSILONS).min(axis=1)
    profile = as_profile(epsilon, delta, np.exp(np.minimum(logs, 0)))
    claim = Guarantee(epsilon, delta, unit, "add-or-remove", observers, assumptions, profile)
    # One mechanism that is no better than any of the steps, for a unit that meets itself in a sum.
    worst = Releases(sum(c.steps for c in charges), max(c.rate for c in charges))
    return replace(claim, mechanisms=((worst, min(c.noise_multiplier for c in charges)),))


def _most_that(fits: Callable[[int], bool]) -> int:
    beyond = 1
    while fits(beyond):
        beyond *= 2
    return bisect_right(range(1, beyond), False, key=lambda steps: not fits(steps))


def _keeps_to_first_plan(charges: Sequence[Charge]) -> bool:
    kinds = {(charge.rate, charge.noise_multiplier) for charge in charges}
    planned = charges[0].planned_steps if charges else None
    return len(kinds) <= 1 and sum(charge.steps for charge in charges) <= (planned or math.inf)


def _filter_admits(charges: Sequence[Charge], budgets: Floats, left: float, delta: float) -> Bools:
    """Return for each budget whether some order keeps within its share of the δ that is left."""
    first = _step_divergences(charges[0].rate, charges[0].noise_multiplier)
    # The main order is that which would admit the most steps like the first.
    room = (math.log(delta) - _log_deltas(np.zeros(len(_ORDERS)), budgets)) / (_ORDERS - 1)
    is_main = np.argmax(room / first, axis=1)[:, None] == np.arange(len(_ORDERS))
    shares = np.where(is_main, _MAIN_SHARE, (1 - _MAIN_SHARE) / len(_ORDERS))
    return np.asarray((_log_deltas(_divergences(charges), budgets) <= np.log(shares * left)).any(1))


def _log_deltas(divergences: Floats, epsilons: Floats) -> Floats:
    """Return log δ for each ε and order (Canonne, Kamath and Steinke 2020)."""
    excess = divergences - epsilons[:, None] + np.log1p(-1 / _ORDERS)
    return np.asarray((_ORDERS - 1) * excess - np.log(_ORDERS))


def _divergences(charges: Sequence[Charge]) -> Floats:
    steps: Counter[tuple[float, float]] = Counter()
    for charge in charges:
        steps[charge.rate, charge.noise_multiplier] += charge.steps
    return np.asarray(sum(count * _step_divergences(*kind) for kind, count in steps.items()))


@lru_cache(maxsize=256)
def _step_divergences(rate: float, noise_multiplier: float) -> Floats:
    import dp_accounting

    step = dp_accounting.PoissonSampledDpEvent(
        rate, dp_accounting.GaussianDpEvent(noise_multiplier)
    )
    divergences = dp_accounting.rdp.RdpAccountant(_ORDERS).compose(step).rdp
    return np.asarray(np.maximum(divergences, 1e-300))
