"""Deciding whether clients can be stacked, and how many at a time."""

import math
from collections.abc import Sequence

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
    rows = sorted(range(len(tasks)), key=lambda row: -len(tasks[row].records))
    while rows and not len(tasks[rows[-1]].records):
        idle = rows.pop()
        models[idle] = tasks[idle].start
    with torch.inference_mode():
        while rows:
            batch_size = min(training.batch_size, len(tasks[rows[0]].records))
            stacks = math.ceil(len(rows) / _most_clients(network, training, batch_size))
            size = math.ceil(len(rows) / stacks)
            members, rows = rows[:size], rows[size:]
            stacked = [tasks[row] for row in members]
            stack = Stack(network, training, stacked)
            for step in Schedule(network, training, stacked):
                stack.learn(step)
            stack.write(models, members)
    return models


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
