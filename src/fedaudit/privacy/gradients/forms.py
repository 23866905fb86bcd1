"""The forms that records' gradients take, and their clipped sum.

A layer's inputs and the gradient of its outputs give both the norms and the weighted sum, so the
gradients need not be written out. That is ghost clipping (Li et al. 2022; Bu et al. 2023).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

MOST_GRADIENT_VALUES = 2**25
"""Where gradients have to be written out, they take at most some 128 MB at a time."""
ROUNDING = 1e-6
"""Terms may cancel, and a norm that is rounded down would let too much through."""


class RecordGradients(ABC):
    """One parameter's gradient for each record of a batch, in whatever form is cheapest."""

    shape: torch.Size
    """The parameter's shape."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def written_out(self, records: slice) -> Tensor:
        """Return these records' gradients, a row each."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return the sum of the gradients, with a weight for each record."""

    def squared_norms(self) -> Tensor:
        """Return the squared norm of each record's gradient."""
        return torch.cat([_squared_norms(self.written_out(part)) for part in self._parts()])

    def summed_squares(self) -> Tensor:
        """Return the sum over the records of each entry's square, in the parameter's shape."""
        parts = [self.written_out(part).square().sum(0) for part in self._parts()]
        return torch.stack(parts).sum(0).view(self.shape)

    def unit_squared_norms(self, units: Tensor) -> Tensor:
        """Return the squared norm of each unit's summed gradient.

        Args:
            units: Each record's unit, rising from 0 without a gap.
        """
        squares: list[Tensor] = []
        unfinished = None
        for part in self._parts():
            rows, own = self.written_out(part), units[part] - units[part][0]
            sums = rows.new_zeros(int(own[-1]) + 1, rows.shape[1]).index_add_(0, own, rows)
            if unfinished is not None:
                sums[0] += unfinished
            goes_on = part.stop < len(self) and units[part.stop] == units[part.stop - 1]
            unfinished = sums[-1] if goes_on else None
            squares.append(_squared_norms(sums[:-1] if goes_on else sums))
        return torch.cat(squares)

    def made_finite(self) -> Self:
        """Return a copy with zeros for NaNs and infinities, which would outlast a weight of 0."""
        tensors = {k: v.nan_to_num(0, 0, 0) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)  # type: ignore[type-var]

    def _parts(self) -> list[slice]:
        size = max(1, MOST_GRADIENT_VALUES // self.shape.numel())
        return [slice(at, at + size) for at in range(0, len(self), size)]


Gradients = dict[nn.Parameter, RecordGradients]
Sums = dict[nn.Parameter, Tensor]


@dataclass
class Explicit(RecordGradients):
    """Gradients that are written out anyway, as those of a bias are."""

    shape: torch.Size
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def written_out(self, records: slice) -> Tensor:
        return self.rows[records].reshape(-1, self.shape.numel())

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return (weights @ self.rows.reshape(len(self), -1)).view(self.shape)

    def squared_norms(self) -> Tensor:
        return _squared_norms(self.written_out(slice(None)))


@dataclass
class Products(RecordGradients):
    """Each record's gradient is leftᵀ right, where both are (records, positions, features)."""

    shape: torch.Size
    left: Tensor
    right: Tensor

    def __len__(self) -> int:
        return len(self.left)

    def written_out(self, records: slice) -> Tensor:
        return (self.left[records].mT @ self.right[records]).flatten(1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        left = (self.left * weights[:, None, None]).flatten(0, 1)
        return (left.T @ self.right.flatten(0, 1)).view(self.shape)

    def squared_norms(self) -> Tensor:
        if self.left.shape[1] == 1:
            return _squared_norms(self.left) * _squared_norms(self.right)
        terms = (self.left @ self.left.mT) * (self.right @ self.right.mT)
        return terms.sum((1, 2)) + ROUNDING * terms.abs().sum((1, 2))

    def summed_squares(self) -> Tensor:
        if self.left.shape[1] > 1:
            return super().summed_squares()
        return (self.left[:, 0].square().T @ self.right[:, 0].square()).view(self.shape)

    def unit_squared_norms(self, units: Tensor) -> Tensor:
        if self.left.shape[1] > 1:
            return super().unit_squared_norms(units)
        left, right = self.left[:, 0], self.right[:, 0]
        terms = ((left @ left.T) * (right @ right.T)).where(units[:, None] == units, 0)
        return by_unit(terms.sum(1), units).clamp(min=0)


@dataclass
class Lookups(RecordGradients):
    """An embedding's: each of a record's `ids` adds the gradient at its position to one row."""

    shape: torch.Size
    ids: Tensor
    errors: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def written_out(self, records: slice) -> Tensor:
        ids, errors = self.ids[records], self.errors[records]
        rows = errors.new_zeros(len(ids), *self.shape)
        return rows.scatter_add_(1, ids[..., None].expand_as(errors), errors).flatten(1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        errors = (self.errors * weights[:, None, None]).flatten(0, 1)
        return errors.new_zeros(self.shape).index_add_(0, self.ids.flatten(), errors)

    def squared_norms(self) -> Tensor:
        return self.unit_squared_norms(torch.arange(len(self), device=self.ids.device))

    def unit_squared_norms(self, units: Tensor) -> Tensor:
        keys = (units[:, None] * self.shape[0] + self.ids).flatten()
        pairs, places = torch.unique(keys, return_inverse=True)
        errors = self.errors.flatten(0, 1)
        rows = errors.new_zeros(len(pairs), self.shape[1]).index_add_(0, places, errors)
        return by_unit(_squared_norms(rows), pairs // self.shape[0])


@dataclass
class Convolutions(RecordGradients):
    shape: torch.Size
    layer: nn.modules.conv._ConvNd
    padding: Sequence[int]
    inputs: Tensor
    errors: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def written_out(self, records: slice) -> Tensor:
        # Side by side as groups of channels, the records do not meet.
        inputs, errors = self.inputs[records], self.errors[records]
        count = len(inputs)
        joined = self._gradient(inputs.flatten(0, 1)[None], errors.flatten(0, 1)[None], count)
        return joined.reshape(count, -1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        errors = self.errors * weights.view(-1, *[1] * (self.errors.ndim - 1))
        return self._gradient(self.inputs, errors, 1)

    def squared_norms(self) -> Tensor:
        layer = self.layer
        if not isinstance(layer, nn.Conv2d) or layer.groups > 1:
            return super().squared_norms()
        patches = functional.unfold(
            self.inputs, layer.kernel_size, layer.dilation, tuple(self.padding), layer.stride
        )
        return Products(self.shape, self.errors.flatten(2).mT, patches.mT).squared_norms()

    def _gradient(self, inputs: Tensor, errors: Tensor, copies: int) -> Tensor:
        layer = self.layer
        weight = inputs.new_empty(copies * self.shape[0], *self.shape[1:])
        geometry = layer.stride, self.padding, layer.dilation, layer.transposed
        gradient: Tensor = torch.ops.aten.convolution_backward(
            *(errors, inputs, weight, None, *geometry, layer.output_padding),
            copies * layer.groups,
            (False, True, False),
        )[1]
        return gradient


@dataclass
class SeveralUses(RecordGradients):
    """The gradients of a parameter that one pass uses several times."""

    shape: torch.Size
    uses: Sequence[RecordGradients]

    def __len__(self) -> int:
        return len(self.uses[0])

    def written_out(self, records: slice) -> Tensor:
        first, *others = self.uses
        return sum((use.written_out(records) for use in others), first.written_out(records))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        first, *others = self.uses
        return sum((use.weighted_sum(weights) for use in others), first.weighted_sum(weights))

    def squared_norms(self) -> Tensor:
        return super().squared_norms() + self._slack()

    def unit_squared_norms(self, units: Tensor) -> Tensor:
        return super().unit_squared_norms(units) + by_unit(self._slack(), units)

    def made_finite(self) -> Self:
        return replace(self, uses=[use.made_finite() for use in self.uses])

    def _slack(self) -> Tensor:
        return ROUNDING * torch.stack([use.squared_norms() for use in self.uses]).sum(0)


def by_unit(values: Tensor, units: Tensor) -> Tensor:
    """Return the sum of each unit's values, where the units rise from 0."""
    return values.new_zeros(int(units[-1]) + 1).index_add_(0, units, values)


def clipped_sums(gradients: Gradients, units: Tensor | None, clip_norm: float) -> Sums:
    """Return the sum of the units' gradients, each cut to `clip_norm`.

    A unit whose gradient is not finite adds nothing: a NaN would pass through the clipping, and
    show that the unit was drawn.

    Args:
        gradients: Each parameter's gradient for each record.
        units: Each record's unit, rising from 0 without a gap. None if each record is its own.
        clip_norm: The largest L2 norm of one unit's gradient, over all parameters.
    """
    if not gradients:
        return {}
    squares = torch.stack([own.squared_norms() for own in gradients.values()]).sum(0)
    if units is not None:
        slack = ROUNDING * by_unit(squares.sqrt(), units).square()
        joint = torch.stack([own.unit_squared_norms(units) for own in gradients.values()]).sum(0)
        squares = (joint + slack)[units]
    weights = (clip_norm / squares.sqrt()).clamp(max=1)
    if not squares.sum().isfinite():
        weights = weights.nan_to_num(0)
        gradients = {parameter: own.made_finite() for parameter, own in gradients.items()}
    return {p: own.weighted_sum(weights.to(p.dtype)) for p, own in gradients.items()}


def clipped(sums: Sums, clip_norm: float) -> Sums:
    """Return one unit's gradient cut to `clip_norm`, or nothing if it is not finite."""
    if not sums:
        return {}
    norm = torch.stack([torch.linalg.vector_norm(own) for own in sums.values()]).norm()
    if not norm.isfinite():
        return {}
    weight = (clip_norm / norm).clamp(max=1)
    return {parameter: own * weight for parameter, own in sums.items()}


def add_to(total: Sums, more: Sums) -> None:
    for parameter, own in more.items():
        total[parameter] = total[parameter] + own if parameter in total else own


def _squared_norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows.flatten(1), dim=1)
    return norms.square()
