"""Deciding whether clients can be stacked, and how many at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.stacked.memory import empty_models, keep_freed_memory
from fedaudit.federation.stacked.schedule import Schedule
from fedaudit.federation.stacked.stack import Stack, layer_names
from fedaudit.federation.training import ClientTask, LocalTraining

CPU_STACK_BYTES = 12 * 2**20
"""What a step touches has to stay in the processor's last cache."""
ACCELERATOR_STACK_BYTES = 512 * 2**20


def can_stack(network: Network, training: LocalTraining) -> bool:
    """Whether `train_stacked` would take exactly the steps of the plain path."""
    settings = network.factory.settings
    return (
        training.procedure is None
        and settings.kind in ("mlp", "cnn")
        and settings.norm in (None, "none")
        and not network.factory.frozen
        # Other devices draw their dropout masks inside a kernel that takes no generator.
        and (not settings.dropout or network.device.type == "cpu")
    )


def train_stacked(network: Network, training: LocalTraining, tasks: Sequence[ClientTask]) -> Tensor:
    """The clients' models after training, a row for each task."""
    keep_freed_memory()
    models = empty_models(network, len(tasks))
    for row, task in enumerate(tasks):
        if not len(task.records):
            models[row] = task.start
    with torch.inference_mode():
        for rows in _stacks(network, training, tasks):
            members = [tasks[row] for row in rows]
            stack = Stack(network, training, members)
            for step in Schedule(network, training, members):
                stack.learn(step)
            stack.write(models, rows)
    return models


def _stacks(
    network: Network, training: LocalTraining, tasks: Sequence[ClientTask]
) -> Iterator[list[int]]:
    """The tasks of each stack, largest first: alike in size and in the type of their records."""
    sizes = [len(task.records) for task in tasks]
    by_type = defaultdict(list)
    for row in sorted(range(len(tasks)), key=sizes.__getitem__, reverse=True):
        if sizes[row]:
            by_type[tasks[row].records.source.dtype].append(row)
    for rows in by_type.values():
        while rows:
            most = _most_clients(network, training, min(training.batch_size, sizes[rows[0]]))
            count = math.ceil(len(rows) / math.ceil(len(rows) / most))
            yield rows[:count]
            del rows[:count]


def _most_clients(network: Network, training: LocalTraining, batch_size: int) -> int:
    shape = network.factory.input_shape
    per_record = math.prod(shape)
    for halvings, name in enumerate(layer_names(network, "conv")):
        channels = network.layout.by_name[f"{name}.bias"].shape[0]
        # A layer's maps, and as much again for their pooled values and positions.
        per_record += 2 * channels * (shape[1] >> halvings) * (shape[2] >> halvings)
    copies = 4 if training.optimizer == "adam" else 2 if training.momentum else 1
    needed = 4 * (copies * network.layout.size + batch_size * per_record)
    room = CPU_STACK_BYTES if network.device.type == "cpu" else ACCELERATOR_STACK_BYTES
    return max(1, room // needed)
