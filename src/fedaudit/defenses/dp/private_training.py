"""The private trainer: DP-SGD's Poisson batches, clipping and noise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.defenses.dp.escapes import (
    checked_gradients,
    is_vouched_for,
    require_same_in_smaller_batch,
)
from fedaudit.defenses.dp.record_gradients import RecordwiseModel, clipped_sums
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

Sums = dict[nn.Parameter, Tensor]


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
        module, plan = network.load(fit.start).train(), self.plans[fit.client]
        model = RecordwiseModel.of(network.factory, module, training.task_of(network, fit.records))
        parameters = trainable(module)
        anchors = [p.detach().clone() for p in parameters] if training.proximal_mu else []
        optimizer = make_optimizer(parameters, training)
        noise = torch.Generator(network.device).manual_seed(derive_seed(fit.seed, "noise"))
        with model.tape.attached(), seeded_layers(fit.seed, network.device):
            for sums in self._clipped_sums(model, network, training, fit):
                self._set_gradients(parameters, sums, plan, noise)
                if anchors:  # After the noise: this term reads no record.
                    add_proximal_gradient(parameters, anchors, training.proximal_mu)
                optimizer.step()
        optimizer.zero_grad()
        return network.read()

    def _clipped_sums(
        self, model: RecordwiseModel, network: Network, training: LocalTraining, fit: ClientFit
    ) -> Iterator[Sums]:
        """Those of each step. An empty batch has none, and still has to release its noise."""
        size, is_watched = model.most_records, not is_vouched_for(network.factory)
        steps = [
            [batch[start : start + size] for start in range(0, len(batch), size)]
            for batch in poisson_batches(len(fit.records), self.plans[fit.client], fit.seed)
        ]
        loaded = batches(network, training, fit, (part for parts in steps for part in parts))
        largest = max((part for parts in steps for part in parts), key=len, default=None)
        for parts in steps:
            sums: Sums = {}
            for part, batch in zip(parts, loaded, strict=False):
                if not is_watched:
                    gradients = model.differentiate(batch)[2]
                else:
                    gradients = checked_gradients(model, batch, thorough=part is largest)
                    if part is largest:
                        load = partial(network.batch, fit.records.take(part))
                        require_same_in_smaller_batch(model, load, len(part))
                for parameter, own in clipped_sums(gradients, self.clip_norm).items():
                    sums[parameter] = sums[parameter] + own if parameter in sums else own
            yield sums

    def _set_gradients(
        self,
        parameters: Sequence[nn.Parameter],
        sums: Mapping[nn.Parameter, Tensor],
        plan: ClientPlan,
        noise: torch.Generator,
    ) -> None:
        """The noisy sum over the expected batch size. The draws are those that Opacus makes."""
        sigma, share = plan.noise_multiplier * self.clip_norm, 1 / plan.expected_batch
        for parameter in parameters:
            gradient = torch.empty_like(parameter).normal_(0, sigma * share, generator=noise)
            if parameter in sums:
                gradient.add_(sums[parameter], alpha=share)
            parameter.grad = gradient


def poisson_batches(records: int, plan: ClientPlan, seed: int) -> Iterator[Ints]:
    rng = stream(seed, "batches")
    for _ in range(plan.steps):
        # The same law as a coin for each record, without a pass over them all.
        yield np.sort(rng.choice(records, rng.binomial(records, plan.rate), replace=False))
