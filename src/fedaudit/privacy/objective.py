"""A model joined with its loss, and the audit's records in the form that it takes."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.data.copies import record_digests
from fedaudit.federation.plain import augmented_batch
from fedaudit.federation.records import Records
from fedaudit.federation.settings import Augmentation
from fedaudit.models.factory import ModelFactory
from fedaudit.privacy.gradients.clipper import Loader
from fedaudit.privacy.gradients.passes import Batch
from fedaudit.support.arrays import Ints
from fedaudit.tasks.task import Inputs, Task

Loss = Callable[[Any, Tensor], Tensor]
"""Takes a model's outputs and their targets."""


class Objective(nn.Module):
    """Gives each record's loss for a batch whose last tensor holds the targets.

    The loss is an attribute beside the model, so that passes cannot leave anything in it either.
    """

    def __init__(self, model: nn.Module, run: Callable[[nn.Module, Batch], Any], loss: Loss):
        super().__init__()
        self.model, self.run, self.loss = model, run, loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(self.run(self.model, batch), batch[-1])


class TaskLoss:
    """Each record's loss under a task, with its class weight."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.task.record_losses(outputs, targets) * self.task.record_weights(targets)


def objective_of(factory: ModelFactory, model: nn.Module, loss: Loss) -> Objective:
    """Return the objective of a model that is run as the audit runs it."""

    def run(model: nn.Module, batch: Batch) -> Tensor:
        return factory.forward(model, batch[0] if len(batch) == 2 else batch[:-1])

    return Objective(model, run, loss)


def as_batch(inputs: Inputs, targets: Tensor) -> Batch:
    return (*inputs, targets) if isinstance(inputs, tuple) else (inputs, targets)


def is_built_in(task: Task) -> bool:
    return type(task).__module__.startswith("fedaudit.")


def records_loader(
    factory: ModelFactory,
    records: Records,
    device: torch.device,
    augment: Collection[Augmentation],
    rng: np.random.Generator,
) -> Loader:
    """Return the loader of records that the audit has read."""
    task = factory.task

    def read(positions: Ints) -> Batch:
        inputs = factory.taken(task.inputs(records.features(positions), device))
        targets = task.targets(records.targets(positions), device)
        return as_batch(*augmented_batch(inputs, targets, augment, task.reads == "mask", rng))

    def load(positions: Ints) -> list[Batch]:
        # A user's task could encode one record by the others, so it gets them one at a time.
        return [read(positions)] if is_built_in(task) else list(map(read, positions[:, None]))

    return load


def content_keys(records: Records) -> Sequence[Hashable]:
    """Return a key for each record that only its exact copies share."""
    sources = records.source, *records.extra_sources
    return [
        digest
        for block in records.blocks()
        for digest in record_digests(
            [*(source[records.rows[block]] for source in sources), records.targets(block)]
        )
    ]
