"""Client-level differential privacy with no trusted server, as Flower's `LocalDpMod` gives it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor

from fedaudit.defenses.dp.accounted import (
    MOST_MULTIPLIER,
    NO_NOISE,
    AccountedDefense,
    delta_caveats,
)
from fedaudit.defenses.dp.clipping import clip_as_flower, clipped, noised, single_numbers
from fedaudit.federation.aggregation import Updates
from fedaudit.federation.defense import Setup
from fedaudit.federation.guarantee import (
    BEYOND_SERVER,
    HONEST,
    Guarantee,
    NoGuarantee,
    rounded_up,
)
from fedaudit.federation.layout import Layout
from fedaudit.federation.training import LocalTraining
from fedaudit.privacy.accounting import Releases, guarantee_of
from fedaudit.support.errors import Fault
from fedaudit.support.settings import Positive

_ASSUMPTIONS = (
    "Each client keeps its noise secret, and sends nothing else that it computed on its records.",
    "A client's weight comes from its planned size, which is public.",
    "It hides what a client holds, and not that it takes part: one with no records sends nothing.",
)


class LocalDP(AccountedDefense):
    """Each client clips its whole update to C, and adds noise of σ = zC before it sends it.

    A target `epsilon` is for replacing all of a client's records, over the whole run.
    """

    name: ClassVar[str] = "local-dp"

    round_epsilon: Positive | None = None
    """The `epsilon` given to Flower's `LocalDpMod`, instead of `noise_multiplier` or `epsilon`."""
    sensitivity: Positive | None = None
    """Its `sensitivity`, which goes with `round_epsilon`. By default, the clip norm."""

    @model_validator(mode="after")
    def _one_noise_level(self) -> Self:
        if (
            sum(x is not None for x in (self.noise_multiplier, self.epsilon, self.round_epsilon))
            != 1
        ):
            raise ValueError("give exactly one of noise_multiplier, epsilon and round_epsilon")
        if self.sensitivity is not None and self.round_epsilon is None:
            raise ValueError("sensitivity only scales the noise of round_epsilon. Remove it")
        if self.round_epsilon and not self.noise(Releases(1)) <= MOST_MULTIPLIER:
            raise ValueError("the noise would leave nothing of an update. Raise round_epsilon")
        return self

    def noise(self, releases: Releases) -> float:
        if self.round_epsilon is None:
            return super().noise(releases)
        scale = (self.sensitivity or self.clip_norm) / self.clip_norm
        return scale * math.sqrt(2 * math.log(1.25 / self.delta)) / self.round_epsilon

    def faults(self, setup: Setup) -> list[Fault]:
        return self._unreachable([_releases(setup)])

    def over_runs(self, setup: Setup, runs: int) -> Sequence[Guarantee] | NoGuarantee:
        if self.round_epsilon and (bare := single_numbers(Layout.of_module(setup.model.build(0)))):
            return NoGuarantee(
                "Flower's LocalDpMod sends single numbers with no clipping or noise, and the model "
                f"has {bare[0]}. Give such a number one dimension, and use GroupNorm for BatchNorm."
            )
        observers = HONEST if setup.federation.has_server else BEYOND_SERVER
        mechanism = _releases(setup, runs), self.noise(_releases(setup))
        claim = guarantee_of([mechanism], self.delta, "client", "replace", observers, _ASSUMPTIONS)
        return [claim] if math.isfinite(claim.epsilon) else NO_NOISE

    def caveats(self, setup: Setup) -> Sequence[str]:
        caveats = list(delta_caveats(self.delta, len(setup.client_sizes), "client"))
        claims = self.guarantees(setup)
        if self.round_epsilon and not isinstance(claims, NoGuarantee):
            caveats.append(
                f"round_epsilon = {self.round_epsilon:g} only sets the noise, by Flower's formula "
                f"for one round. The ε of the whole run is {rounded_up(claims[0].epsilon)}."
            )
        return caveats

    def in_training(self, training: LocalTraining, setup: Setup) -> LocalTraining:
        kind = AsLocalDpMod if self.round_epsilon else ClipAndNoise
        step = kind(self.clip_norm, self.noise(_releases(setup)) * self.clip_norm)
        counts = training.planned_counts or setup.client_sizes
        return replace(
            training, before_sending=(*training.before_sending, step), planned_counts=counts
        )


@dataclass(frozen=True)
class ClipAndNoise:
    clip_norm: float
    sigma: float

    def __call__(
        self, layout: Layout, start: Tensor, trained: Tensor, rng: np.random.Generator
    ) -> Tensor:
        # In float64, since rounding a clipped model to float32 can lengthen its update.
        wide = start.double()
        update = Updates(0, layout, wide, (0,), trained[None].double(), wide.new_ones(1))
        cut, _ = clipped(update, self.clip_norm)
        return layout.made_valid(noised(cut.models[0], update, self.sigma, rng)).to(trained)


@dataclass(frozen=True)
class AsLocalDpMod(ClipAndNoise):
    """Local DP as Flower does it: single numbers count in the norm and are sent as they are."""

    def __call__(
        self, layout: Layout, start: Tensor, trained: Tensor, rng: np.random.Generator
    ) -> Tensor:
        deltas = (trained.double() - start)[None]
        clip_as_flower(deltas, layout, self.clip_norm)
        noise = torch.from_numpy(rng.normal(0, self.sigma, len(start))).to(deltas)
        for name in single_numbers(layout):
            noise[layout.by_name[name].span] = 0
        return layout.made_valid(start + deltas[0] + noise).to(trained)


def _releases(setup: Setup, runs: int = 1) -> Releases:
    """Count every round, since a server knows which clients it sampled."""
    return Releases(runs * setup.federation.rounds, replaced=True)
