"""Server-side noise that shrinks as the clients' models move apart (arXiv 2502.01352)."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedaudit.defenses.dp.accounted import ClipNorm, NoiseMultiplier
from fedaudit.defenses.dp.clipping import clipped, noised, server_faults
from fedaudit.federation.aggregation import AggregationHook, Updates
from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.support.errors import Fault


class MetricPrivacy(Defense):
    """`global-dp` with σ = zC / (n·d), where d is the largest distance between two clients."""

    name: ClassVar[str] = "metric-privacy"

    clip_norm: ClipNorm = 1.0
    """C: the L2 norm to which each update is cut."""
    noise_multiplier: NoiseMultiplier
    """z."""
    distance: Literal["after-clipping", "before-clipping"] = "after-clipping"
    """When d is taken: as the paper says, or as its authors' code does."""
    min_distance: Annotated[float, Field(ge=1e-12)] = 1e-3
    """A floor for d, which is 0 when the clients agree or only one answers."""

    def faults(self, setup: Setup) -> list[Fault]:
        return server_faults(self.name, setup)

    def guarantees(self, setup: Setup) -> Sequence[Guarantee] | NoGuarantee:
        return NoGuarantee(
            "The size of its noise depends on the private updates, and anyone who receives the "
            "model can measure that size."
        )

    def in_aggregation(self, setup: Setup, rng: np.random.Generator) -> AggregationHook:
        return self.hook(rng)

    def hook(self, rng: np.random.Generator) -> AggregationHook:
        """Return a hook for one federation, simulated or real."""
        return _Hook(self, rng)


class _Hook(AggregationHook):
    def __init__(self, settings: MetricPrivacy, rng: np.random.Generator) -> None:
        self._settings = settings
        self._rng = rng
        self._distance = 0.0

    def before(self, updates: Updates) -> Updates:
        cut, _ = clipped(updates, self._settings.clip_norm)
        measured = cut if self._settings.distance == "after-clipping" else updates
        self._distance = updates.notes["distance"] = largest_distance(measured)
        return cut

    def after(self, model: Tensor, updates: Updates) -> Tensor:
        if not updates.clients:
            return updates.start
        settings = self._settings
        divisor = len(updates.clients) * max(self._distance, settings.min_distance)
        sigma = settings.noise_multiplier * settings.clip_norm / divisor
        return noised(model, updates, sigma, self._rng)


def largest_distance(updates: Updates) -> float:
    """Return the largest distance of two clients, as a mean of their arrays' Frobenius norms."""
    if len(updates.clients) < 2:
        return 0.0
    spans = [slot.span for slot in updates.layout.slots if slot.dtype.is_floating_point]
    by_array = [torch.pdist(updates.models[:, span].double()) for span in spans]
    return float(torch.stack(by_array).mean(dim=0).max())
