"""A narrow first convolution of grey images, with its pooling and ReLU, as one matrix product.

Convolution kernels are slow on one channel, and pooling with indices is slower still. Here each
corner of the pooling window has a slab of its own, so pooling is three maxima of whole slabs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedaudit.federation.stacked.layers import through_relu
from fedaudit.federation.stacked.optimizer import Parameter

MOST_CHANNELS = 16
"""A wider layer keeps the library's kernel busy enough."""
_TAPS = 9


class GreyConvolution:
    """It takes and gives what `layers.Convolution` does."""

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
        gradients = torch.bmm(self._patches, self._maps).mT
        self._weight.take(gradients[..., :_TAPS].view_as(self._weight.value))
        self._bias.take(gradients[..., _TAPS])
        return error


def _patches(inputs: Tensor) -> Tensor:
    """(clients, the nine taps and a 1 for the bias, corners × rows × columns × records)."""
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
