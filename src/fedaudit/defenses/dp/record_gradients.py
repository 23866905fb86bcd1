"""Each record's gradient in a batch, by ghost clipping or by Opacus, and their clipped sum."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedaudit.defenses.dp.ghost_clipping import (
    MOST_GRADIENT_VALUES,
    Explicit,
    GhostTape,
    Gradients,
    RowMismatchError,
    allows_ghost_clipping,
)
from fedaudit.federation.plain import trainable
from fedaudit.models.factory import ModelFactory
from fedaudit.support.errors import Fault, InputError
from fedaudit.tasks.task import Inputs, Task

Batch = tuple[Inputs, Tensor]
"""Inputs and their targets."""

_MOST_RECORDS = 512
_NO_ROWS = Fault(
    "model.name",
    "a layer's input does not have one row for each record, so dp-sgd would clip wrongly",
    "Keep the records on the first axis throughout, or use local-dp",
)


class OpacusTape:
    """Has Opacus write out every record's gradient, for layers that ghost clipping lacks."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @contextmanager
    def attached(self) -> Iterator[None]:
        from opacus.grad_sample import GradSampleHooks

        for layer in self._module.modules():
            # Working in place breaks Opacus's hooks, and changes no result.
            if getattr(layer, "inplace", None) is True:
                vars(layer)["inplace"] = False
        hooks = GradSampleHooks(self._module, loss_reduction="sum", strict=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                yield
        finally:
            hooks.cleanup()

    def start(self, records: int) -> None:
        for parameter in trainable(self._module):
            vars(parameter)["grad_sample"] = parameter.grad = None

    def gradients(self, losses: Tensor) -> Gradients:
        torch.autograd.backward(losses.sum())
        by_record = {p: vars(p)["grad_sample"] for p in trainable(self._module)}
        found = {p: rows for p, rows in by_record.items() if rows is not None}
        if any(len(rows) != len(losses) for rows in found.values()):
            raise RowMismatchError
        return {parameter: Explicit(parameter.shape, rows) for parameter, rows in found.items()}


@dataclass(frozen=True, eq=False)
class RecordwiseModel:
    """A module with its task, which gives a loss and, while `attached`, a gradient by record."""

    factory: ModelFactory
    module: nn.Module
    task: Task
    tape: GhostTape | OpacusTape

    @classmethod
    def of(cls, factory: ModelFactory, module: nn.Module, task: Task) -> "RecordwiseModel":
        tape = GhostTape(module) if allows_ghost_clipping(module) else OpacusTape(module)
        return cls(factory, module, task, tape)

    @property
    def most_records(self) -> int:
        """The most that one pass may take, for the sake of memory."""
        if isinstance(self.tape, GhostTape):
            return _MOST_RECORDS
        return max(1, MOST_GRADIENT_VALUES // sum(p.numel() for p in trainable(self.module)))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The outputs, and each record's loss with its weight."""
        inputs, targets = batch
        outputs = self.factory.forward(self.module, inputs)
        losses = self.task.record_losses(outputs, targets)
        return outputs, losses * self.task.record_weights(targets)

    def differentiate(self, batch: Batch) -> tuple[Tensor, Tensor, Gradients]:
        """As `forward`, with the records' gradients."""
        self.tape.start(len(batch[1]))
        outputs, losses = self.forward(batch)
        try:
            return outputs.detach(), losses.detach(), self.tape.gradients(losses)
        except RowMismatchError:
            raise InputError(_NO_ROWS) from None


def gradient_norms(gradients: Gradients) -> Tensor:
    """The L2 norm of each record's gradient over all parameters."""
    return torch.stack([own.squared_norms() for own in gradients.values()]).sum(0).sqrt()


def clipped_sums(gradients: Gradients, clip_norm: float) -> dict[nn.Parameter, Tensor]:
    """The sum of the records' gradients, each cut to `clip_norm`. One that is not finite is 0."""
    if not gradients:
        return {}
    norms = gradient_norms(gradients)
    weights = (clip_norm / (norms + 1e-6)).clamp(max=1)
    if not norms.sum().isfinite():
        # A NaN would pass through clipping, and show that its record was in the batch.
        weights = weights.nan_to_num(0)
        gradients = {parameter: own.made_finite() for parameter, own in gradients.items()}
    return {parameter: own.weighted_sum(weights) for parameter, own in gradients.items()}
