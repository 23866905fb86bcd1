"""Clipping the clients' updates, and adding noise to what is made of them.

Both cover the whole model, running statistics included. Whole-number buffers, such as
BatchNorm's count of batches, cannot carry noise, so they keep the value that they started with.
"""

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
    """The updates cut to this L2 norm, and their norms before. One that is not finite becomes 0."""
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


def noised(model: Tensor, updates: Updates, sigma: float, rng: np.random.Generator) -> Tensor:
    """The model with Gaussian noise on every coordinate. It notes σ for the report."""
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
