"""A formal guarantee as plain data."""

import math
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context, Decimal
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from fedaudit.support.arrays import Floats

Observer = Literal["outsider", "participant", "server", "malicious-server"]
HONEST: tuple[Observer, ...] = ("outsider", "participant", "server")
"""Those who follow the protocol."""
OBSERVERS: tuple[Observer, ...] = (*HONEST, "malicious-server")
"""From the weakest to the strongest. Each can also run the attacks of those before it."""
BEYOND_SERVER: tuple[Observer, ...] = ("outsider", "participant")

Profile = tuple[tuple[float, float], ...]
"""Pairs of ε and δ that all hold."""
Unit = Literal["record", "group", "client"]
Relation = Literal["replace", "zero-out", "add-or-remove"]

WEAK_EPSILON = 10
MEANINGLESS_EPSILON = 100
_LARGEST_EXPONENT = 700
_ONE_IN = 100_000

_CHANGES: dict[Relation, str] = {
    "replace": "replacing",
    "zero-out": "zeroing",
    "add-or-remove": "adding or removing",
}


@dataclass(frozen=True)
class Guarantee:
    """(ε, δ)-differential privacy for the whole training run."""

    epsilon: float
    delta: float
    unit: Unit
    relation: Relation
    observers: tuple[Observer, ...]
    assumptions: tuple[str, ...] = ()
    profile: Annotated[SkipJsonSchema[Profile], Field(exclude=True)] = field(
        default=(), compare=False, repr=False
    )
    """Every (ε, δ) that the same mechanism has, the stated pair first. Files do not keep it."""

    @property
    def has_curve(self) -> bool:
        """Whether more than one pair is known. A copy with another ε has lost its profile."""
        return self.profile[:1] == ((self.epsilon, self.delta),)

    def highest_tpr(self, fpr: Floats) -> Floats:
        """The most that any attack can reach at these false positive rates.

        It is the least of the bounds that each (ε, δ) puts on a test, in both directions (Kairouz,
        Oh and Viswanath 2015).
        """
        pairs = self.profile if self.has_curve else ((self.epsilon, self.delta),)
        epsilons, deltas = np.array(pairs).T
        ratios, rates = np.exp(np.minimum(epsilons, _LARGEST_EXPONENT)), fpr[..., None]
        bounds = np.minimum(ratios * rates + deltas, 1 - (1 - deltas - rates) / ratios)
        highest: Floats = np.minimum(bounds.min(axis=-1), 1)
        return highest

    def reconstruction_bound(self, prior: float) -> float:
        """The highest chance of rebuilding a record, if it is `prior` without the model.

        Whether a guess is near the record is a test with that false positive rate, so the
        trade-off curve bounds it (Hayes et al. 2023; Kaissis et al. 2023).
        """
        return float(self.highest_tpr(np.array([prior]))[0])

    @property
    def in_plain_words(self) -> str:
        """From the stated pair alone, which is all that a stored report keeps."""
        bound = replace(self, profile=()).reconstruction_bound(1 / _ONE_IN)
        return (
            f"An attacker who could otherwise rebuild a record once in {_ONE_IN:,} tries succeeds "
            f"at most {math.ceil(bound * _ONE_IN):,} times."
        )

    def __str__(self) -> str:
        """An ε is never shown without its δ, its unit and whom it holds against."""
        *others, last = (f"the {observer}" for observer in self.observers)
        against = f"{', '.join(others)} and {last}" if others else last
        return (
            f"ε = {rounded_up(self.epsilon)} at δ = {self.delta:g} for "
            f"{_CHANGES[self.relation]} one {self.unit}, against {against}"
        )

    @property
    def caveat(self) -> str | None:
        """What to say of an ε that is too large to rely on."""
        if self.epsilon >= MEANINGLESS_EPSILON:
            return f"{self}, means nothing: an ε of {MEANINGLESS_EPSILON} or more stops no attack."
        if self.epsilon > WEAK_EPSILON:
            return f"{self}, promises little: above {WEAK_EPSILON}, an attack can be near certain."
        return None


@dataclass(frozen=True)
class NoGuarantee:
    reason: str


def rounded_up(epsilon: float) -> str:
    """Three digits, and never less than the ε itself."""
    digits = Context(prec=3, rounding=ROUND_CEILING).plus(Decimal(f"{epsilon:.9g}"))
    return f"{digits.normalize():,f}"
