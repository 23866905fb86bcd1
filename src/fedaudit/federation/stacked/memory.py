"""Reusing memory, since the first write to a fresh page can cost more than the sums on it."""

import weakref

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.support.arrays import Array

LARGEST_HEAP_BLOCK = 2**25 - 2**16

_unused: weakref.WeakKeyDictionary[Network, list[Array]] = weakref.WeakKeyDictionary()


def keep_freed_memory() -> None:
    """Stop glibc from handing a step's activations back to the system after every step.

    It keeps blocks as large as the largest that it has seen freed, up to 32 MiB.
    """
    np.empty(LARGEST_HEAP_BLOCK, np.uint8)


def empty_models(network: Network, count: int) -> Tensor:
    """A row for each of `count` models, in an earlier round's memory if nothing refers to that."""
    if network.device.type != "cpu":
        return network.initial.new_empty((count, network.layout.size))
    unused = _unused.setdefault(network, [])
    memory = unused.pop() if unused else None
    # A caller may keep the result for long, so a few rows must not hold on to a large block.
    if memory is None or not count <= len(memory) <= 1.25 * count:
        # NumPy asks for huge pages, which PyTorch does not.
        memory = np.empty((count, network.layout.size), np.float32)
    # The tensor's storage holds this view for as long as any tensor shares that storage.
    lent = memory[:count]
    weakref.finalize(lent, unused.__setitem__, slice(None), [memory])
    return torch.from_numpy(lent)
