"""Several clients' copies of one network, trained in step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.stacked import layers
from fedaudit.federation.stacked.chain import Chain, chain_of
from fedaudit.federation.stacked.optimizer import Optimizer, Parameter
from fedaudit.federation.stacked.schedule import Step
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.support.seeding import derive_seed


def stacked_chain(network: Network) -> Chain:
    chain = chain_of(network.factory)
    assert chain
    return chain


class Stack:
    dense_layer = layers.Dense
    convolution_layer = layers.Convolution
    grey_layer = layers.GreyConvolution

    def __init__(self, network: Network, training: LocalTraining, fits: Sequence[ClientFit]):
        self._network, self._training, self._fits = network, training, fits
        self._chain = stacked_chain(network)
        starts = [fit.start for fit in fits]
        shared = len({start.data_ptr() for start in starts}) == 1
        self._starts = starts[0][None] if shared else torch.stack(starts)
        self._parameters: list[Parameter] = []
        self._in_saved_order: dict[str, Tensor] = {}
        self._layers: list[layers.StackedLayer] = []
        self._dtype = getattr(torch, training.precision)
        self._channels = self._add_convolutions()
        self._add_dense_layers()
        self._optimizer = Optimizer(self._parameters, training)
        self._training_clients = len(fits)
        self._minus_one = network.initial.new_full((), -1)
        by, shape = network.factory.normalization, network.factory.input_shape
        self._mean_and_std = [
            network.initial.new_tensor(values).view(-1, *[1] * (len(shape) - 1))
            for _, values in by or ()
        ]

    def learn(self, step: Step) -> None:
        self._backpropagate(step)
        self._optimizer.step()

    def _backpropagate(self, step: Step) -> None:
        if len(step.sizes) < self._training_clients:
            self._training_clients = len(step.sizes)
            for parameter in self._parameters:
                parameter.narrow(len(step.sizes))
        signal = self._arranged(step.inputs)
        for layer in self._layers:
            signal = layer.forward(signal, step.sizes)
        # The gradient of the cross-entropy: the probabilities, less 1 for the true class.
        error = signal.softmax(1, torch.float32)
        error.scatter_add_(1, step.labels, self._minus_one.expand_as(step.labels))
        error = error.mul_(step.shares).to(self._dtype)
        for layer in reversed(self._layers):
            error = layer.backward(error)

    def write(self, models: Tensor, rows: Sequence[int]) -> None:
        """Put each client's weights into its row of `models`."""
        consecutive = list(rows) == list(range(rows[0], rows[0] + len(rows)))
        for name, arrays in self._in_saved_order.items():
            span = self._network.layout.by_name[name].span
            places = models[:, span].view(-1, *arrays.shape[1:])
            if consecutive:
                places[rows[0] : rows[-1] + 1] = arrays
            else:
                for row, array in zip(rows, arrays, strict=True):
                    places[row] = array

    def _arranged(self, inputs: Tensor) -> Tensor:
        if self._mean_and_std:
            inputs = (inputs - self._mean_and_std[0]).div_(self._mean_and_std[1])
        inputs = inputs.to(self._dtype)
        return layers.side_by_side(inputs) if self._channels else inputs.flatten(2).mT

    def _add_convolutions(self) -> int:
        """Add the convolutions, and return the last one's channels, or 0 if there is none."""
        names = self._chain.convolutions
        channels = 0
        for name in names:
            channels, inputs, *kernel = self._network.layout.by_name[f"{name}.weight"].shape
            weight = self._parameter(f"{name}.weight", (channels, *kernel, inputs), inputs)
            bias = self._parameter(f"{name}.bias", (channels,))
            pool = name != names[-1] or self._chain.pools_last
            first, on_cpu = not self._layers, self._network.device.type == "cpu"
            if first and pool and on_cpu and inputs == 1 and channels <= layers.MOST_GREY_CHANNELS:
                self._layers.append(self.grey_layer(weight, bias))
            else:
                self._layers.append(self.convolution_layer(weight, bias, pool=pool, first=first))
        if names:
            self._layers.append(layers.Flatten())
        return channels

    def _add_dense_layers(self) -> None:
        rate = self._chain.dropout
        generators = [
            torch.Generator().manual_seed(derive_seed(fit.seed, "layers"))
            for fit in (self._fits if rate else ())
        ]
        channels = self._channels
        for name in self._chain.dense:
            shape = self._network.layout.by_name[f"{name}.weight"].shape
            weight = self._parameter(f"{name}.weight", shape, channels)
            bias = self._parameter(f"{name}.bias", (shape[0], 1))
            hidden, channels = name != self._chain.dense[-1], 0
            self._layers.append(self.dense_layer(weight, bias, relu=hidden, first=not self._layers))
            if hidden and rate:
                self._layers.append(layers.Dropout(rate, generators))

    def _parameter(self, name: str, shape: tuple[int, ...], channels: int = 0) -> Parameter:
        """Return the clients' starting values. Any `channels` of the inputs are stored last."""
        value = saved = self._network.initial.new_empty((len(self._fits), *shape))
        if channels:
            saved = value.view(len(value), shape[0], -1, channels).mT
        span = self._network.layout.by_name[name].span
        saved.copy_(self._starts[:, span].view(-1, *saved.shape[1:]))
        self._in_saved_order[name] = saved
        self._parameters.append(Parameter(value, self._training))
        return self._parameters[-1]
