"""The parts of a model's arrays that unmixing reads, chosen so that its cost is bounded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedaudit.support.seeding import stream

_MOST_COLUMNS, _MOST_ROWS = 1024, 256
_RANK_ONE_VALUES = 4096
"""Kept of one record, for all patches of rank one together."""
_FEWEST_FULL_VALUES, _MOST_FULL_VALUES = 2**13, 2**15
"""The same for the other patches. A larger model gets more, as its training costs more too."""
_MOST_FULL_COLUMNS = 288


@dataclass(frozen=True)
class Matrix:
    """A trained array, seen as a matrix of outputs by all the rest."""

    name: str
    rows: int
    channels: int
    kernel: int = 1
    """The columns for each input channel: more than one for a convolution."""
    layer: str | None = None
    """The module whose inputs and outputs give the gradients. Without one, autograd does."""
    bias: str | None = None
    is_transposed: bool = False
    is_rank_one: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.channels * self.kernel


@dataclass(frozen=True, eq=False)
class Patch:
    """Some rows and input channels of a matrix, with any bias as a last column."""

    matrix: Matrix
    rows: Tensor | slice
    channels: Tensor | slice
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: Matrix, rows: int | None = None, channels: int | None = None) -> "Patch":
        """Return a patch of at most that many rows and channels, or else of all."""
        rows = min(rows or matrix.rows, matrix.rows)
        channels = min(channels or matrix.channels, matrix.channels)
        shape = rows, channels * matrix.kernel + (matrix.bias is not None)
        return cls(matrix, _sample(matrix.rows, rows), _sample(matrix.channels, channels), shape)

    @property
    def values(self) -> int:
        """The numbers that one record's gradient takes."""
        return sum(self.shape) if self.matrix.is_rank_one else math.prod(self.shape)

    def cut(self, arrays: Mapping[str, Tensor], records: tuple[int, ...] = ()) -> Tensor:
        """Return this part of a model's arrays, or of a stack of them for several `records`."""
        matrix, array = self.matrix, arrays[self.matrix.name]
        array = array.mT if matrix.is_transposed else array
        whole = array.reshape(*records, matrix.rows, matrix.channels, matrix.kernel)
        part = whole[..., self.rows, :, :][..., self.channels, :].flatten(-2)
        if matrix.bias is None:
            return part.clone()
        return torch.cat([part, arrays[matrix.bias][..., self.rows, None]], dim=-1)


def _sample(total: int, count: int) -> Tensor | slice:
    if count == total:
        return slice(None)
    return torch.from_numpy(np.sort(stream(0, "patch").permutation(total)[:count]))


def patches_of(matrices: Sequence[Matrix], weights: int) -> tuple[Patch, ...]:
    """Return a patch of each matrix, within the budget of a model with so many weights."""
    pairs = [matrix for matrix in matrices if matrix.is_rank_one]
    others = [matrix for matrix in matrices if not matrix.is_rank_one]
    sides = [min(m.rows, _MOST_ROWS) + min(m.channels * m.kernel, _MOST_COLUMNS) for m in pairs]
    patches = {}
    for matrix, values in zip(pairs, _shares(sides, _RANK_ONE_VALUES), strict=True):
        rows = min(matrix.rows, _MOST_ROWS, max(values // 4, values - matrix.size // matrix.rows))
        columns = min(values - rows, _MOST_COLUMNS)
        patches[matrix] = Patch.of(matrix, rows, max(1, columns // matrix.kernel))
    budget = int(np.clip(weights // 16, _FEWEST_FULL_VALUES, _MOST_FULL_VALUES))
    for matrix, values in zip(others, _shares([m.size for m in others], budget), strict=True):
        # Only the input side is whitened, so columns are worth more than rows.
        most = _MOST_FULL_COLUMNS if matrix.rows > 4 else _MOST_COLUMNS
        channels = min(matrix.channels, max(1, min(most, values) // matrix.kernel))
        if values < matrix.size:
            channels = min(channels, max(1, values // min(matrix.rows, 8) // matrix.kernel))
        patches[matrix] = Patch.of(matrix, max(1, values // (channels * matrix.kernel)), channels)
    return tuple(patches[matrix] for matrix in matrices)


def _shares(wanted: Sequence[int], budget: int) -> list[int]:
    """Share a budget evenly, passing on what the smaller claims leave."""
    shares = list(wanted)
    for done, index in enumerate(np.argsort(wanted)):
        shares[index] = min(wanted[index], budget // (len(wanted) - done))
        budget -= shares[index]
    return shares
