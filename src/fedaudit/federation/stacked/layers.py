"""Layers that hold every client's weights, with their backward passes written out.

Dense layers pass (clients, features, records). Convolutions pass (records, clients × channels,
height, width) with channels last in memory, and treat each client as one group.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fedaudit.federation.stacked.optimizer import Parameter

aten = torch.ops.aten
ONE, TWO, ZERO = [1, 1], [2, 2], [0, 0]
MOST_GREY_CHANNELS = 16
"""A wider first layer keeps the library's kernel busy enough."""
_TAPS = 9
_HAS_WIDE_KERNEL = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
"""oneDNN's product uses AVX-512 wherever there is any, and MKL's only on Intel's processors."""
_LEAST_WIDE_PRODUCTS = 2**21
"""With fewer multiplications, oneDNN's time for each call outweighs its speed."""


class StackedLayer(Protocol):
    def forward(self, inputs: Tensor, sizes: Sequence[int]) -> Tensor:
        """Return the outputs. `sizes` holds the length of each client's batch, without padding."""

    def backward(self, error: Tensor) -> Tensor:
        """Hand the parameters their gradients, and return the inputs'. It may change `error`."""


def through_relu(error: Tensor, outputs: Tensor, into: Tensor) -> Tensor:
    masked: Tensor = aten.threshold_backward.grad_input(error, outputs, 0, grad_input=into)
    return masked


class Dense:
    """A dense layer.

    `weight` is (clients, outputs, inputs), and `bias` is (clients, outputs, 1).
    """

    def __init__(self, weight: Parameter, bias: Parameter, *, relu: bool, first: bool) -> None:
        self._weight, self._bias = weight, bias
        self._relu, self._first = relu, first

    def forward(self, inputs: Tensor, sizes: Sequence[int]) -> Tensor:
        self._inputs = inputs
        self._factor = self._weight.value.to(inputs.dtype)
        self._outputs = _applied(self._factor, inputs).add_(self._bias.value)
        return self._outputs.relu_() if self._relu else self._outputs

    def backward(self, error: Tensor) -> Tensor:
        if self._relu:
            error = through_relu(error, self._outputs, error)
        # First, as taking the gradient may move the weights.
        passed_on = error if self._first else self._pass_on(error)
        self._take(error)
        return passed_on

    def _take(self, error: Tensor) -> None:
        self._weight.take_product(error, self._inputs.mT)
        self._bias.take(error.sum(2, keepdim=True))

    def _pass_on(self, error: Tensor) -> Tensor:
        """Return the inputs' gradient, laid out in memory as they are."""
        if self._inputs.is_contiguous():
            return torch.bmm(self._factor.mT, error)
        return torch.bmm(error.mT, self._factor).mT


def _applied(weights: Tensor, inputs: Tensor) -> Tensor:
    """Return each client's weights times its inputs, from the quickest kernel for their shapes."""
    _, outputs, features = weights.shape
    if not inputs.is_cpu or inputs.dtype != torch.float32 or inputs.stride(1) != 1:
        return torch.bmm(weights, inputs)
    if _HAS_WIDE_KERNEL and outputs * features * inputs.shape[2] >= _LEAST_WIDE_PRODUCTS:
        linear = torch.ops.mkldnn._linear_pointwise.default
        pairs = zip(weights, inputs.mT, strict=True)
        return torch.stack([linear(own, batch, None, "none", [], "") for own, batch in pairs])
    # MKL takes up to twice as long if the result's rows do not fill its vectors.
    if inputs.shape[2] % 16:
        return torch.bmm(inputs.mT, weights.mT).mT.contiguous()
    return torch.bmm(weights, inputs)


class Dropout:
    """Draws for each client the very masks that `nn.Dropout` would draw on the CPU."""

    def __init__(self, rate: float, generators: Sequence[torch.Generator]) -> None:
        self._kept = 1 - rate
        self._generators = generators

    def forward(self, inputs: Tensor, sizes: Sequence[int]) -> Tensor:
        masks = inputs.new_zeros(inputs.mT.shape)
        for mask, size, generator in zip(masks, sizes, self._generators, strict=False):
            mask[:size].bernoulli_(self._kept, generator=generator)
        self._masks = masks.div_(self._kept).mT
        return inputs * self._masks

    def backward(self, error: Tensor) -> Tensor:
        return error.mul_(self._masks)


class Convolution:
    """A padded 3 × 3 convolution, pooling and ReLU. `weight` is (clients, out, 3, 3, in)."""

    def __init__(self, weight: Parameter, bias: Parameter, *, pool: bool, first: bool) -> None:
        self._weight, self._bias = weight, bias
        self._pool, self._first = pool, first

    def forward(self, inputs: Tensor, sizes: Sequence[int]) -> Tensor:
        self._inputs = inputs
        self._kernel = self._weight.value.flatten(0, 1).permute(0, 3, 1, 2).to(inputs.dtype)
        bias = self._bias.value.flatten().to(inputs.dtype)
        self._maps = outputs = functional.conv2d(inputs, self._kernel, bias, 1, 1, 1, len(sizes))
        if self._pool:
            outputs, self._winners = aten.max_pool2d_with_indices(outputs, TWO)
        self._outputs = outputs.relu_()
        return self._outputs

    def backward(self, error: Tensor) -> Tensor:
        clients = len(self._bias.value)
        error = through_relu(error, self._outputs, error)
        # Summed before unpooling, which would add three zeros for each term.
        self._bias.take(error.sum((0, 2, 3)).view_as(self._bias.value))
        passed_on, gradient = convolution_gradients(
            self._unpooled(error), self._inputs, self._kernel, of_inputs=not self._first
        )
        self._weight.take(gradient.permute(0, 2, 3, 1).unflatten(0, (clients, -1)))
        return error if self._first else passed_on

    def _unpooled(self, error: Tensor) -> Tensor:
        if self._pool:
            error = aten.max_pool2d_with_indices_backward.grad_input(
                error, self._maps, TWO, TWO, ZERO, ONE, False, self._winners, grad_input=self._maps
            )
        return error


def convolution_gradients(
    error: Tensor, inputs: Tensor, kernel: Tensor, *, of_inputs: bool = True, of_weight: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the gradients of a padded convolution's inputs and weight, each only if asked for."""
    groups, wanted = inputs.shape[1] // kernel.shape[1], [of_inputs, of_weight, False]
    passed_on, gradient, _ = aten.convolution_backward(
        error, inputs, kernel, None, ONE, ONE, ONE, False, ZERO, groups, wanted
    )
    return passed_on, gradient


class GreyConvolution:
    """A narrow first `Convolution` of grey images, as one matrix product.

    Convolution kernels are slow on one channel, and pooling with indices is slower still. Here each
    corner of the pooling window has a slab of its own, so pooling is three maxima of whole slabs.
    """

    def __init__(self, weight: Parameter, bias: Parameter) -> None:
        self._weight, self._bias = weight, bias

    def forward(self, inputs: Tensor, sizes: Sequence[int]) -> Tensor:
        records, clients, height, width = inputs.shape
        kernels = torch.cat([self._weight.value.flatten(2), self._bias.value[..., None]], 2)
        self._patches = _patches(inputs)
        self._maps = torch.bmm(self._patches.mT, kernels.to(inputs.dtype).mT)
        self._corners = self._maps.view(clients, 4, height // 2, width // 2, records, -1).unbind(1)
        self._upper = torch.maximum(*self._corners[:2])
        self._lower = torch.maximum(*self._corners[2:])
        self._pooled = torch.maximum(self._upper, self._lower)
        arranged = self._pooled.permute(3, 1, 2, 0, 4)
        outputs = torch.clamp_min(arranged, 0, out=arranged.new_empty(arranged.shape))
        return outputs.flatten(3).permute(0, 3, 1, 2)

    def backward(self, error: Tensor) -> Tensor:
        arranged = torch.unflatten(error, 1, (len(self._maps), -1)).permute(1, 3, 4, 0, 2)
        _to_winner(through_relu(arranged, self._pooled, self._pooled), self._upper, self._lower)
        _to_winner(self._upper, *self._corners[:2])
        _to_winner(self._lower, *self._corners[2:])
        self._take()
        return error

    def _take(self) -> None:
        gradients = torch.bmm(self._patches, self._maps).mT
        self._weight.take(gradients[..., :_TAPS].view_as(self._weight.value))
        self._bias.take(gradients[..., _TAPS])


def _patches(inputs: Tensor) -> Tensor:
    """Return (clients, the nine taps and a 1 for the bias, corners × rows × columns × records)."""
    records, clients, height, width = inputs.shape
    # With records innermost, the copy below moves whole runs.
    padded = inputs.new_zeros((clients, height + 2, width + 2, records))
    padded[:, 1:-1, 1:-1] = inputs.permute(1, 2, 3, 0)
    client, row, column, record = padded.stride()
    taps = padded.as_strided(
        (clients, 3, 3, 2, 2, height // 2, width // 2, records),
        (client, row, column, row, column, 2 * row, 2 * column, record),
    )
    patches = inputs.new_empty((clients, _TAPS + 1, taps[0, 0, 0].numel()))
    patches[:, :_TAPS].view(taps.shape).copy_(taps)
    patches[:, _TAPS] = 1
    return patches


def _to_winner(error: Tensor, first: Tensor, second: Tensor) -> None:
    """Overwrite two rivals for a maximum with their gradients. The first wins a tie."""
    through_relu(error, second.sub_(first), second)
    torch.sub(error, second, out=first)


class Flatten:
    """Joins convolutions to dense layers, with features ordered by height, width and channel."""

    def forward(self, inputs: Tensor, sizes: Sequence[int]) -> Tensor:
        by_client = torch.unflatten(inputs, 1, (len(sizes), -1)).permute(1, 0, 3, 4, 2)
        self._shape = by_client.shape
        return by_client.flatten(2).mT

    def backward(self, error: Tensor) -> Tensor:
        return side_by_side(error.mT.reshape(self._shape).permute(0, 1, 4, 2, 3))


def side_by_side(images: Tensor) -> Tensor:
    """Turn (clients, records, channels, height, width) into what a convolution takes."""
    return images.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)
