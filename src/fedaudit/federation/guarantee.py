"""A formal guarantee as plain data, with the bounds that it puts on every attack."""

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
"""The observers who follow the protocol."""
OBSERVERS: tuple[Observer, ...] = (*HONEST, "malicious-server")
"""Every observer, the weakest first. Each can also run the attacks of those before it."""
BEYOND_SERVER: tuple[Observer, ...] = ("outsider", "participant")

Profile = tuple[tuple[float, float], ...]
"""Pairs of ε and δ that all hold."""
Unit = Literal["record", "group", "client"]
Relation = Literal["replace", "zero-out", "add-or-remove"]

WEAK_EPSILON = 10
MEANINGLESS_EPSILON = 100
_LARGEST_EXPONENT = 700
_ONE_IN = 100_000
_AREA_EDGES = np.linspace(0, 1, 401) ** 2
_CURVE_RATES = np.array([0, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.03])
_CURVE_RATES = np.append(_CURVE_RATES, np.arange(1, 21) / 20)

_CHANGES: dict[Relation, str] = {
    "replace": "replacing",
    "zero-out": "zeroing",
    "add-or-remove": "adding or removing",
}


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


Mechanism = tuple[Releases, float]
"""Releases with their noise multiplier."""


@dataclass(frozen=True)
class Guarantee:
    """(ε, δ)-differential privacy for the whole training run.

    The bounds are worked out from the profile, or else from ε and δ, unless they are given.
    """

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
    sites: int = 1
    """It holds for a unit that is at this many sites at once."""
    auc_at_most: float = field(default=1.0, compare=False)
    """No membership attack on the unit has a higher AUC."""
    tpr_at_1pct_fpr_at_most: float = field(default=1.0, compare=False)
    """No such attack finds more members while it accuses 1% of the non-members."""
    advantage_at_most: float = field(default=1.0, compare=False, repr=False)
    """No event is likelier by more than this with the unit than without it."""
    roc_at_most: tuple[tuple[float, float], ...] = field(default=(), compare=False, repr=False)
    """False positive rates, each with the highest true positive rate that any attack reaches."""
    mechanisms: Annotated[SkipJsonSchema[tuple[Mechanism, ...]], Field(exclude=True)] = field(
        default=(), compare=False, repr=False
    )
    """What the accountant was asked about. Files do not keep it."""

    def __post_init__(self) -> None:
        stated = ((self.epsilon, self.delta),)
        # `dataclasses.replace` would carry the old bounds over to a copy with another ε.
        is_outdated = self.profile[:1] not in ((), stated)
        if is_outdated or not self.profile:
            vars(self).update(profile=stated, mechanisms=())
        if is_outdated or not self.roc_at_most:
            vars(self).update(self._bounds())

    @property
    def chances_at_most(self) -> tuple[float, float]:
        """The bounds on picking the member of two, and on finding one at 1% false alarms."""
        return self.auc_at_most, self.tpr_at_1pct_fpr_at_most

    @property
    def has_curve(self) -> bool:
        """Whether more than one pair is known. A copy with another ε has lost its profile."""
        return len(self.profile) > 1

    def highest_tpr(self, fpr: Floats) -> Floats:
        """Return the most that any attack can reach at these false positive rates.

        It is the least of the bounds that each (ε, δ) puts on a test, in both directions (Kairouz,
        Oh and Viswanath 2015).
        """
        epsilons, deltas = np.array(self.profile).T
        ratios, rates = np.exp(np.minimum(epsilons, _LARGEST_EXPONENT)), fpr[..., None]
        bounds = np.minimum(ratios * rates + deltas, 1 - (1 - deltas - rates) / ratios)
        highest: Floats = np.minimum(bounds.min(axis=-1), 1)
        return highest

    def reconstruction_bound(self, prior: float) -> float:
        """Return the highest chance of rebuilding a record, if it is `prior` without the model.

        Whether a guess is near the record is a test with that false positive rate, so the
        trade-off curve bounds it (Hayes et al. 2023; Kaissis et al. 2023).
        """
        return float(self.highest_tpr(np.array([prior]))[0])

    def from_epsilon_alone(self) -> "Guarantee":
        """Return a copy whose bounds rest on nothing but the stated ε and δ."""
        return replace(self, profile=(), roc_at_most=())

    @property
    def in_plain_words(self) -> str:
        """A sentence on rebuilding a record, which reads the same from a stored report."""
        bound = self.from_epsilon_alone().reconstruction_bound(1 / _ONE_IN)
        return (
            f"An attacker who could otherwise rebuild a record once in {_ONE_IN:,} tries succeeds "
            f"at most {math.ceil(bound * _ONE_IN):,} times."
        )

    def __str__(self) -> str:
        """Show the ε with its δ, its unit and whom it holds against."""
        *others, last = (f"the {observer}" for observer in self.observers)
        against = f"{', '.join(others)} and {last}" if others else last
        where = f" at {self.sites} sites" if self.sites > 1 else ""
        return (
            f"ε = {rounded_up(self.epsilon)} at δ = {self.delta:g} for "
            f"{_CHANGES[self.relation]} one {self.unit}{where}, against {against}"
        )

    @property
    def caveat(self) -> str | None:
        """What to say of an ε that is too large to rely on."""
        if self.epsilon >= MEANINGLESS_EPSILON:
            return f"{self}, means nothing: an ε of {MEANINGLESS_EPSILON} or more stops no attack."
        if self.epsilon > WEAK_EPSILON:
            return f"{self}, promises little: above {WEAK_EPSILON}, an attack can be near certain."
        return None

    def _bounds(self) -> dict[str, object]:
        # The curve is concave, so the midpoint rule never gives too small an area.
        middles = (_AREA_EDGES[1:] + _AREA_EDGES[:-1]) / 2
        area = float(self.highest_tpr(middles) @ np.diff(_AREA_EDGES))
        epsilons, deltas = np.array(self.profile).T
        advantage = float((deltas + (1 - deltas) * np.tanh(epsilons / 2)).min())
        highest = np.ceil(self.highest_tpr(_CURVE_RATES) * 1e6) / 1e6
        return {
            "auc_at_most": min(area, 1.0),
            "tpr_at_1pct_fpr_at_most": self.reconstruction_bound(0.01),
            "advantage_at_most": advantage,
            "roc_at_most": tuple(zip(_CURVE_RATES.tolist(), highest.tolist(), strict=True)),
        }


@dataclass(frozen=True)
class NoGuarantee:
    """The reason why a defence has no formal guarantee, as a report shows it."""

    reason: str


def rounded_up(epsilon: float) -> str:
    """Format an ε to three digits, and never as less than it is."""
    digits = Context(prec=3, rounding=ROUND_CEILING).plus(Decimal(f"{epsilon:.9g}"))
    return f"{digits.normalize():,f}"
