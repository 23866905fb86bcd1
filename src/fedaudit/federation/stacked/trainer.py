"""The stacked trainer: whether clients can be stacked, how many at a time, and in what memory."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.stacked.chain import chain_of
from fedaudit.federation.stacked.schedule import Schedule
from fedaudit.federation.stacked.stack import Stack, stacked_chain
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.support.arrays import Array
from fedaudit.tasks.classification import Classification

CPU_STACK_BYTES = 12 * 2**20
"""What a step touches has to stay in the processor's last cache."""
ACCELERATOR_STACK_BYTES = 512 * 2**20
LARGEST_HEAP_BLOCK = 2**25 - 2**16

_unused: weakref.WeakKeyDictionary[Network, list[Array]] = weakref.WeakKeyDictionary()


class StackedTrainer(Trainer):
    @staticmethod
    def accepts(network: Network, training: LocalTraining) -> bool:
        """Tell whether a stack would take exactly the steps of the plain trainer."""
        # The stack writes out the gradient of this loss, which a subclass may change.
        if type(network.task) is not Classification or (chain := chain_of(network.factory)) is None:
            return False
        # Other devices draw their dropout masks inside a kernel that takes no generator.
        has_same_masks = not chain.dropout or network.device.type == "cpu"
        return has_same_masks and not (training.label_smoothing or training.max_grad_norm)

    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        return self.train(network, training, [fit])[0]

    def train(self, network: Network, training: LocalTraining, fits: Sequence[ClientFit]) -> Tensor:
        # The first write to a fresh page can cost more than the sums on it. Once glibc has seen a
        # block of this size freed, it stops handing a step's activations back to the system.
        np.empty(LARGEST_HEAP_BLOCK, np.uint8)
        models = empty_models(network, len(fits))
        for row, fit in enumerate(fits):
            if not len(fit.records):
                models[row] = fit.start
        with torch.inference_mode():
            for rows in _stacks(network, training, fits):
                members = [fits[row] for row in rows]
                stack = Stack(network, training, members)
                for step in Schedule(network, training, members):
                    stack.learn(step)
                stack.write(models, rows)
        return models


def empty_models(network: Network, count: int) -> Tensor:
    """Return a row for each model, in an earlier round's memory if nothing refers to that."""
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


def _stacks(
    network: Network, training: LocalTraining, fits: Sequence[ClientFit]
) -> Iterator[list[int]]:
    """Yield each stack's clients, largest first, alike in size and in their records' type."""
    sizes = [len(fit.records) for fit in fits]
    by_type = defaultdict(list)
    for row in sorted(range(len(fits)), key=sizes.__getitem__, reverse=True):
        if sizes[row]:
            by_type[fits[row].records.source.dtype].append(row)
    for rows in by_type.values():
        while rows:
            most = most_clients(network, training, min(training.batch_size, sizes[rows[0]]))
            count = math.ceil(len(rows) / math.ceil(len(rows) / most))
            yield rows[:count]
            del rows[:count]


def most_clients(network: Network, training: LocalTraining, batch_size: int) -> int:
    """Return how many clients fit into one stack, with batches of this size."""
    shape = network.factory.input_shape
    per_record = math.prod(shape)
    for halvings, name in enumerate(stacked_chain(network).convolutions):
        channels = network.layout.by_name[f"{name}.bias"].shape[0]
        # A layer's maps, and as much again for their pooled values and positions.
        per_record += 2 * channels * (shape[1] >> halvings) * (shape[2] >> halvings)
    copies = 4 if training.optimizer != "sgd" else 2 if training.momentum else 1
    needed = 4 * (copies * network.layout.size + batch_size * per_record)
    room = CPU_STACK_BYTES if network.device.type == "cpu" else ACCELERATOR_STACK_BYTES
    return max(1, room // needed)
