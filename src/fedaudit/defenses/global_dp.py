"""Flower's server-side fixed clipping, which the metric privacy paper calls global DP."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedaudit.defenses.dp.accounted import DEFAULT_DELTA, NO_NOISE, ClipNorm, Delta, NoiseMultiplier
from fedaudit.defenses.dp.clipping import clip_as_flower, server_faults, single_numbers
from fedaudit.federation.aggregation import AggregationHook, Updates
from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.guarantee import BEYOND_SERVER, Guarantee, NoGuarantee, Relation
from fedaudit.federation.layout import Layout
from fedaudit.privacy.accounting import Releases, epsilon_of
from fedaudit.support.errors import Fault

_ASSUMPTIONS = (
    "The server is trusted, and its noise stays secret.",
    "Every client reports the number of records that the spec gives it, whatever it holds.",
    "Every sampled client answers with a finite model. A client's absence is not covered.",
)
_FLOAT32_ROUNDING = 2**-24
_MOST_ROUNDING = 0.1
"""As a share of the most that one client may move the mean."""


class GlobalDP(Defense):
    """Clip each update to C, aggregate, and add noise of σ = zC / n to the aggregator's output.

    It does what Flower's `DifferentialPrivacyServerSideFixedClipping` does, flaws included. n is
    the planned number of clients, whoever answers. An array of no dimensions, such as BatchNorm's
    count of batches, counts towards an update's norm and is not itself scaled.
    """

    name: ClassVar[str] = "global-dp"
    works_on_sums: ClassVar[bool] = True  # The clients can clip.

    clip_norm: ClipNorm = 1.0
    """C: the L2 norm to which each update is cut."""
    noise_multiplier: NoiseMultiplier
    """z."""
    delta: Delta = DEFAULT_DELTA
    """The δ at which ε is stated, where there is one."""

    def faults(self, setup: Setup) -> list[Fault]:
        return server_faults(self.name, setup)

    def guarantees(self, setup: Setup) -> Sequence[Guarantee] | NoGuarantee:
        if reason := _why_sensitivity_fails(setup, self.clip_norm):
            return NoGuarantee(f"{reason}.")
        # An even share-out leaves some clients a record short, which the others' weight pays for.
        noise = self.noise_multiplier * min(setup.client_sizes) / max(setup.client_sizes)

        def claim(relation: Relation) -> Guarantee:
            releases = Releases(setup.federation.rounds, replaced=relation == "replace")
            epsilon = epsilon_of(releases, noise, self.delta)
            return Guarantee(epsilon, self.delta, "client", relation, BEYOND_SERVER, _ASSUMPTIONS)

        claims = [claim("replace"), claim("zero-out")]
        return claims if math.isfinite(claims[0].epsilon) else NO_NOISE

    def caveats(self, setup: Setup) -> Sequence[str]:
        if isinstance(self.guarantees(setup), NoGuarantee):
            return ()
        return (
            "The ε of global-dp holds only while all clients report equal numbers of records, "
            "since Flower weighs them by what they report. central-dp needs no such promise.",
        )

    def in_aggregation(self, setup: Setup, rng: np.random.Generator) -> AggregationHook:
        planned = setup.federation.clients_per_round(len(setup.client_sizes))
        return _Hook(self.clip_norm, self.noise_multiplier * self.clip_norm / planned, rng)


class _Hook(AggregationHook):
    def __init__(self, clip_norm: float, sigma: float, rng: np.random.Generator) -> None:
        self._clip_norm, self._sigma, self._rng = clip_norm, sigma, rng

    def before(self, updates: Updates) -> Updates:
        updates.notes["clip_norm"] = self._clip_norm
        deltas = updates.deltas
        clip_as_flower(deltas, updates.layout, self._clip_norm)
        return replace(updates, models=deltas.add_(updates.start))

    def after(self, model: Tensor, updates: Updates) -> Tensor:
        if not updates.clients:
            return updates.start
        updates.notes["sigma"] = self._sigma
        return model + torch.from_numpy(self._rng.normal(0, self._sigma, len(model))).to(model)


def _why_sensitivity_fails(setup: Setup, clip_norm: float) -> str | None:
    """Return why one client can move the output by more than the C / n that the noise covers."""
    federation, sizes = setup.federation, sorted(setup.client_sizes)
    aggregator = federation.aggregator
    if aggregator == "fedmedian":
        return "One client can move a median by far more than the C / n that the noise covers"
    if aggregator == "fedavgm":
        return "The noise comes after fedavgm's step, whose momentum keeps updates without noise"
    if aggregator in ("fedadam", "fedyogi"):
        return f"The noise comes after {aggregator}'s step, which rescales updates beyond C / n"
    if aggregator == "fedopt" and (federation.server_learning_rate or 1) > 1:
        return "A server learning rate above 1 moves the model by more than C / n for one client"
    if federation.client_sampling == "poisson" and federation.client_fraction < 1:
        return "Flower sets this noise for a fixed number of clients, which Poisson sampling varies"
    sampled = int(federation.clients_per_round(len(sizes)))
    if sampled > 1 and sizes[-1] - sizes[0] > 1:
        weight = sizes[-1] / (sizes[-1] + sum(sizes[: sampled - 1]))
        return (
            "Clients are weighted by their unequal sizes, so the largest moves the mean by up to "
            f"{weight:.3g} C, where the noise is made for {1 / sampled:.3g} C"
        )
    module = setup.model.build(0)
    layout = Layout.of_module(module)
    if scalars := single_numbers(layout):
        return (
            f"Flower's clipping leaves single numbers as they are, and the model has {scalars[0]}"
        )
    rounding = float(layout.pack(module.state_dict()).double().norm()) * _FLOAT32_ROUNDING
    if rounding > _MOST_ROUNDING * clip_norm / sampled:
        return "Flower sums whole models in float32, which rounds these weights by too much"
    return None
