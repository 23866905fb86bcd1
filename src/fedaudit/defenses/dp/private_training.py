"""The private trainer: DP-SGD, with Opacus's per-record gradients and its optimiser."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from opacus.grad_sample import GradSampleHooks
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from fedaudit.federation.network import Network
from fedaudit.federation.plain import (
    add_proximal_gradient,
    batches,
    make_optimizer,
    seeded_layers,
    trainable,
)
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.support.arrays import Ints
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.tasks.task import Task

_MOST_GRADIENT_VALUES = 2**25
"""A batch is cut into parts, so that its records' gradients never take much over 128 MB."""


@dataclass(frozen=True)
class ClientPlan:
    """What the accountant was told of a client. None of it depends on the records it holds."""

    steps: int
    """In a round."""
    rate: float
    expected_batch: float
    noise_multiplier: float


@dataclass(frozen=True)
class PrivateTrainer(Trainer):
    clip_norm: float
    plans: tuple[ClientPlan, ...]

    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        module, task = network.load(fit.start).train(), training.task_of(network, fit.records)
        size = max(1, _MOST_GRADIENT_VALUES // network.layout.parameters)
        # An empty batch is one empty part: it has to release its noise too.
        parts = [
            (batch[start : start + size], start + size < len(batch))
            for batch in poisson_batches(len(fit.records), self.plans[fit.client], fit.seed)
            for start in range(0, max(len(batch), 1), size)
        ]
        loaded = batches(network, training, fit, (positions for positions, _ in parts))
        with per_record_gradients(module), seeded_layers(fit.seed, network.device):
            optimizer = self._optimizer(module, network, training, fit)
            for (inputs, targets), (_, more_follow) in zip(loaded, parts, strict=True):
                optimizer.zero_grad(set_to_none=True)
                backward(module, task, partial(network.forward, inputs), targets)
                optimizer.signal_skip_step(more_follow)
                optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        # No noise covers the buffers, so whatever a layer wrote there stays with the client.
        end = network.layout.parameters
        return torch.cat([network.read()[:end], fit.start[end:]])

    def _optimizer(
        self, module: nn.Module, network: Network, training: LocalTraining, fit: ClientFit
    ) -> DPOptimizer:
        plan, parameters = self.plans[fit.client], trainable(module)
        optimizer = DPOptimizer(
            make_optimizer(parameters, training),
            noise_multiplier=plan.noise_multiplier,
            max_grad_norm=self.clip_norm,
            expected_batch_size=plan.expected_batch,
            generator=torch.Generator(network.device).manual_seed(derive_seed(fit.seed, "noise")),
        )
        if mu := training.proximal_mu:
            anchors = [parameter.detach().clone() for parameter in parameters]
            # After the noise: this term reads no record.
            optimizer.attach_step_hook(lambda _: add_proximal_gradient(parameters, anchors, mu))
        return optimizer


def poisson_batches(records: int, plan: ClientPlan, seed: int) -> Iterator[Ints]:
    rng = stream(seed, "batches")
    for _ in range(plan.steps):
        # The same law as a coin for each record, without a pass over them all.
        yield np.sort(rng.choice(records, rng.binomial(records, plan.rate), replace=False))


@contextmanager
def per_record_gradients(module: nn.Module) -> Iterator[None]:
    """Let `backward` leave each record's gradient in the parameters' `grad_sample`."""
    for layer in module.modules():
        # Working in place breaks Opacus's hooks, and changes no result.
        if getattr(layer, "inplace", None) is True:
            vars(layer)["inplace"] = False
    hooks = GradSampleHooks(module, loss_reduction="sum", strict=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield
    finally:
        hooks.cleanup()


def backward(module: nn.Module, task: Task, forward: Callable[[], Tensor], targets: Tensor) -> None:
    """Fill every trainable parameter's `grad_sample`, also for a batch with no records."""
    if len(targets):
        torch.autograd.backward(
            task.record_losses(forward(), targets) @ task.record_weights(targets)
        )
    for parameter in trainable(module):
        gradients = vars(parameter)["grad_sample"]
        if gradients is None:
            vars(parameter)["grad_sample"] = parameter.new_zeros((len(targets), *parameter.shape))
        elif not gradients.sum().isfinite():
            # A NaN would pass through clipping, and show that its record was in the batch.
            vars(parameter)["grad_sample"] = gradients.nan_to_num(0, 0, 0)
