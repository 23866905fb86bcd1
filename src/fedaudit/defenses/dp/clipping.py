"""Clipping the clients' updates, and adding noise to what is made of them.

Both cover the whole model, running statistics included. Whole-number buffers, such as
BatchNorm's count of batches, cannot carry noise, so they keep the value that they started with.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.aggregation import Updates
from fedaudit.federation.defense import Setup
from fedaudit.federation.layout import Layout
from fedaudit.support.errors import Fault

_BLOCK_VALUES = 2**18


def clipped(updates: Updates, clip_norm: float) -> tuple[Updates, Tensor]:
    """Return the updates cut to this L2 norm, and their norms before. A NaN makes one 0."""
    deltas, updates.notes["clip_norm"] = updates.deltas, clip_norm
    for span in _whole_number_spans(updates.layout):
        deltas[:, span] = 0
    # In float64, where no square overflows, and in blocks, to keep that copy small.
    blocks = torch.split(deltas, max(1, _BLOCK_VALUES // updates.layout.size))
    norms = torch.cat([block.double().norm(dim=1) for block in blocks])
    broken = ~norms.isfinite()
    if broken.any():
        deltas[broken], norms[broken] = 0, torch.inf
    deltas *= (clip_norm / norms).clamp(max=1).to(deltas)[:, None]
    return replace(updates, models=deltas.add_(updates.start)), norms


def exact_sum(updates: Updates, clip_norm: float) -> Tensor:
    """Return the weighted sum of the updates' differences in float64, each within this L2 norm.

    Rounding a clipped model to float32 can lengthen its difference, and a sum of whole models can
    round away far more than one client's share. Either would break the bound that noise is set for.
    """
    start, rows = updates.start.double(), max(1, _BLOCK_VALUES // updates.layout.size)
    total = torch.zeros_like(start)
    for models, weights in zip(
        updates.models.split(rows), updates.weights.split(rows), strict=True
    ):
        deltas = (models.double() - start).nan_to_num(0, 0, 0)
        total += (weights.double() * (clip_norm / deltas.norm(dim=1)).clamp(max=1)) @ deltas
    return total


def clip_as_flower(deltas: Tensor, layout: Layout, clip_norm: float) -> None:
    """Clip each row in place as Flower does: single numbers count in the norm, and stay."""
    scalars = [layout.by_name[name].span.start for name in single_numbers(layout)]
    for delta in deltas:
        norm, unscaled = float(delta.double().norm()), delta[scalars]
        if not math.isfinite(norm):
            delta.zero_()
        elif norm > clip_norm:
            delta *= clip_norm / norm
            delta[scalars] = unscaled


def single_numbers(layout: Layout) -> list[str]:
    """Return the names of the arrays with no dimensions, such as a learnt temperature."""
    return [slot.name for slot in layout.slots if not slot.shape]


def noised(model: Tensor, updates: Updates, sigma: float, rng: np.random.Generator) -> Tensor:
    """Return the model with Gaussian noise on every coordinate, and note σ for the report."""
    updates.notes["sigma"] = sigma
    model = model + torch.from_numpy(rng.normal(0, sigma, len(model))).to(model)
    for span in _whole_number_spans(updates.layout):
        model[span] = updates.start[span]
    return model


def server_faults(name: str, setup: Setup) -> list[Fault]:
    if setup.federation.has_server:
        return []
    return [
        Fault(
            "",
            f"{name} adds its noise at the server, and a '{setup.federation.topology}' "
            "federation has none",
            'Use dp-sgd, which needs no server, or set federation.topology = "server"',
        )
    ]


def _whole_number_spans(layout: Layout) -> Iterator[slice]:
    return (slot.span for slot in layout.slots if not slot.dtype.is_floating_point)
