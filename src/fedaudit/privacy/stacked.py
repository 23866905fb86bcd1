"""Several simulated clients' private rounds as one stack, for the built-in MLP and CNN.

It takes the same batches and noise as `train_round`, and the tests hold the results equal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.plain import augmented
from fedaudit.federation.stacked import layers
from fedaudit.federation.stacked.optimizer import Parameter
from fedaudit.federation.stacked.schedule import Step
from fedaudit.federation.stacked.stack import Stack
from fedaudit.federation.stacked.trainer import (
    LARGEST_HEAP_BLOCK,
    StackedTrainer,
    empty_models,
    most_clients,
)
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.privacy.gradients.forms import ROUNDING
from fedaudit.privacy.plan import SitePlan
from fedaudit.privacy.randomness import SeededRandomness
from fedaudit.privacy.units import UnitIndex
from fedaudit.support.arrays import Ints

_MOST_RECORDS = 384
"""A stack takes a batch in one pass, and compares all pairs of its records."""


@dataclass(frozen=True, eq=False)
class Member:
    fit: ClientFit
    plan: SitePlan
    units: UnitIndex

    @property
    def batch_records(self) -> int:
        return math.ceil(self.plan.rate * len(self.fit.records))


def can_stack(network: Network, training: LocalTraining, members: Sequence[Member]) -> bool:
    is_small = all(member.batch_records <= _MOST_RECORDS for member in members)
    return bool(members) and is_small and StackedTrainer.accepts(network, training)


def train_stacked(network: Network, training: LocalTraining, members: Sequence[Member]) -> Tensor:
    """Return a row of weights for each member, after its private round."""
    np.empty(LARGEST_HEAP_BLOCK, np.uint8)  # As in `StackedTrainer.train`.
    models, training = empty_models(network, len(members)), replace(training, precision="float32")
    rows = sorted(range(len(members)), key=lambda row: -members[row].plan.steps)
    most = most_clients(network, training, max(member.batch_records for member in members))
    with torch.inference_mode():
        for part in np.array_split(rows, math.ceil(len(rows) / most)):
            stack = _PrivateStack(network, training, [members[row] for row in part])
            for number in range(members[part[0]].plan.steps):
                stack.learn_privately(number)
            stack.write(models, part.tolist())
    return models


def _products(rows: Tensor, in_pairs: bool) -> Tensor:
    """Return the products among each client's rows: of all pairs, or of each with itself."""
    return rows @ rows.mT if in_pairs else rows.square().sum(2)


class _Dense(layers.Dense):
    """Holds its gradient back until the records' weights are known."""

    def _take(self, error: Tensor) -> None:
        self._error = error.clone()

    def products(self, in_pairs: bool) -> Tensor:
        return _products(self._error.mT, in_pairs) * (_products(self._inputs.mT, in_pairs) + 1)

    def release(self, weights: Tensor, is_finite: bool) -> None:
        if not is_finite:
            self._error, self._inputs = (t.nan_to_num(0, 0, 0) for t in (self._error, self._inputs))
        super()._take(self._error.mul_(weights[:, None]))


class _WrittenOut:
    """Holds each record's gradient of a convolution, as (clients, records, channels, taps)."""

    _weight: Parameter
    _bias: Parameter
    _of_weight: Tensor
    _of_bias: Tensor

    def products(self, in_pairs: bool) -> Tensor:
        return _products(self._of_weight.flatten(2), in_pairs) + _products(self._of_bias, in_pairs)

    def release(self, weights: Tensor, is_finite: bool) -> None:
        for parameter, rows in ((self._weight, self._of_weight), (self._bias, self._of_bias)):
            rows = rows.flatten(2) if is_finite else rows.flatten(2).nan_to_num(0, 0, 0)
            parameter.take((weights[:, None] @ rows).view_as(parameter.value))


class _Convolution(layers.Convolution, _WrittenOut):
    def backward(self, error: Tensor) -> Tensor:
        clients = len(self._bias.value)
        error = layers.through_relu(error, self._outputs, error)
        self._of_bias = error.sum((2, 3)).view(len(error), clients, -1).transpose(0, 1)
        error = self._unpooled(error)
        # As a group of its own, each record gets its own gradient from the library's kernel.
        inputs, errors = (_as_one_image(maps, clients) for maps in (self._inputs, error))
        kernels = error.new_empty(errors.shape[1], *self._weight.value.shape[2:]).movedim(3, 1)
        _, gradient = layers.convolution_gradients(errors, inputs, kernels, of_inputs=False)
        self._of_weight = gradient.movedim(1, 3).reshape(*self._of_bias.shape, -1)
        if self._first:
            return error
        return layers.convolution_gradients(error, self._inputs, self._kernel, of_weight=False)[0]


def _as_one_image(maps: Tensor, clients: int) -> Tensor:
    """Return a batch of one, with the channels of each client's records one after another."""
    by_place = torch.unflatten(maps, 1, (clients, -1)).permute(3, 4, 1, 0, 2)
    return by_place.flatten(2).contiguous()[None].movedim(3, 1)


class _GreyConvolution(layers.GreyConvolution, _WrittenOut):
    def _take(self) -> None:
        clients, records = len(self._maps), self._pooled.shape[3]
        patches = torch.unflatten(self._patches, 2, (-1, records)).flatten(1, 2).mT.contiguous()
        errors = torch.unflatten(self._maps, 1, (-1, records)).transpose(1, 2)
        taps = patches.view(clients, records, -1, errors.shape[2])
        rows = torch.stack([own @ error for own, error in zip(taps, errors, strict=True)]).mT
        self._of_weight, self._of_bias = rows[..., :-1], rows[..., -1]


class _PrivateStack(Stack):
    dense_layer, convolution_layer, grey_layer = _Dense, _Convolution, _GreyConvolution

    def __init__(self, network: Network, training: LocalTraining, members: Sequence[Member]):
        super().__init__(network, training, [member.fit for member in members])
        self._members = members
        self._draws = [SeededRandomness(member.fit.seed, network.device) for member in members]
        self._held = [own for own in self._layers if isinstance(own, _Dense | _WrittenOut)]
        self._class_weights = [training.loss_weights(m.fit.records, network) for m in members]
        self._in_pairs = any(len(m.units) < len(m.fit.records) for m in members)
        plans = [[m.plan.clip_norm, m.plan.expected_batch] for m in members]
        self._clip_norms, self._batches = network.initial.new_tensor(plans).T[..., None]
        self._sinks = [
            (p, p.sink.as_strided(saved.shape, saved.stride()), network.layout.by_name[name].span)
            for p, (name, saved) in zip(self._parameters, self._in_saved_order.items(), strict=True)
        ]

    def learn_privately(self, number: int) -> None:
        """Take this step for each member whose round has one. Those members come first."""
        members = [member for member in self._members if number < member.plan.steps]
        drawn = [
            member.units.records_of(draws.poisson_sample(len(member.units), member.plan.rate))
            for member, draws in zip(members, self._draws, strict=False)
        ]
        step = self._step([positions for positions, _ in drawn])
        self._backpropagate(step)
        squares = self._squared_norms([sizes for _, sizes in drawn])
        weights = (self._clip_norms[: len(members)] / squares.sqrt()).clamp_(max=1).nan_to_num_(0)
        weights /= self._batches[: len(members)]
        is_finite = bool(squares.sum().isfinite())
        for layer in self._held:
            layer.release(weights, is_finite)
        for row, (member, draws) in enumerate(zip(members, self._draws, strict=False)):
            noise, sigma = draws.normal(self._network.layout.size), member.plan.gradient_noise
            for parameter, sink, span in self._sinks:
                sink[row].add_(noise[span].view(sink.shape[1:]), alpha=parameter.scale * sigma)
        self._optimizer.step()

    def _step(self, batches: Sequence[Ints]) -> Step:
        """Return the members' batches, padded with blank records that have no loss."""
        network, sizes = self._network, list(map(len, batches))
        shape = len(sizes), max(1, *sizes)
        inputs = network.initial.new_zeros(*shape, *network.factory.input_shape)
        labels, shares = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        for row, positions in enumerate(batches):
            records, size = self._fits[row].records, len(positions)
            own = network.task.inputs(records.features(positions), network.device)
            assert isinstance(own, Tensor)
            inputs[row, :size] = augmented(own, self._training.augment, self._draws[row].augmenting)
            labels[row, :size], shares[row, :size] = records.labels[positions], 1
            if (by_class := self._class_weights[row]) is not None:
                shares[row] *= by_class.numpy(force=True)[labels[row]]
        targets = (torch.from_numpy(part[:, None]).to(network.device) for part in (labels, shares))
        return Step(inputs, next(targets), next(targets), sizes)

    def _squared_norms(self, unit_sizes: Sequence[Ints]) -> Tensor:
        """Return the squared norm of each record's unit, as (clients, records)."""
        products = torch.stack([layer.products(self._in_pairs) for layer in self._held]).sum(0)
        if not self._in_pairs:
            return products
        numbers = np.full(products.shape[:2], -1)
        for row, sizes in zip(numbers, unit_sizes, strict=True):
            row[: sizes.sum()] = np.repeat(np.arange(len(sizes)), sizes)
        units = torch.from_numpy(numbers).to(products.device)
        together = units[:, :, None] == units[:, None]

        def over_unit(values: Tensor) -> Tensor:
            return values.where(together, 0).sum(2)

        slack = ROUNDING * over_unit(products.diagonal(0, 1, 2).sqrt()[:, None]).square()
        return over_unit(over_unit(products)[:, None]).clamp_(min=0) + slack
