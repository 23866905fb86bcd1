"""Many records' gradients for one matrix of weights, in the two forms that keep them small."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class RankOne:
    """Gradients that are each the product of two vectors, as for a dense layer."""

    outputs: Tensor
    """(records, rows): the loss's gradient with respect to the layer's outputs."""
    inputs: Tensor
    """(records, columns)."""

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, records: Tensor | slice) -> "RankOne":
        return RankOne(self.outputs[records], self.inputs[records])

    def scaled(self, factors: Tensor) -> "RankOne":
        """Return each record's gradient times its own factor, or times the one factor."""
        return RankOne(self.outputs * factors.view(-1, 1), self.inputs)

    def transformed(self, rows: Tensor, factor: Tensor) -> "RankOne":
        """Return each gradient with its rows scaled, and `divided` by the factor."""
        return RankOne(self.outputs * rows, divided(self.inputs, factor))

    def columns(self, chosen: slice) -> "RankOne":
        return RankOne(self.outputs, self.inputs[:, chosen])

    def weighted_sums(self, factors: Tensor) -> Tensor:
        """Return weighted sums of the gradients as (sums, rows, columns), given (sums, records)."""
        rows = (self.outputs[:, None] * factors.T[..., None]).flatten(1)
        return torch.unflatten(rows.T @ self.inputs, 0, (len(factors), -1))

    def sum_of_squares(self) -> Tensor:
        """Return the sum over the records of each coordinate's square."""
        return self.outputs.square().T @ self.inputs.square()

    def squared_norms(self) -> Tensor:
        return self.outputs.square().sum(1) * self.inputs.square().sum(1)

    def input_moments(self, rows: Tensor) -> Tensor:
        """Return the sum of GᵀG over the records' gradients G, with their rows scaled."""
        weighted = self.inputs * (self.outputs * rows).norm(dim=1, keepdim=True)
        return _inner(weighted.T)

    def dot(self, matrices: Tensor) -> Tensor:
        """Return each gradient's inner product with each matrix: (matrices, records)."""
        products = torch.unflatten(self.inputs @ matrices.flatten(0, 1).T, 1, matrices.shape[:2])
        return (products * self.outputs[:, None]).sum(2).T

    def gram(self) -> Tensor:
        """Return the inner products of all pairs of gradients."""
        return _inner(self.inputs).mul_(_inner(self.outputs))


@dataclass(frozen=True, eq=False)
class FullRank:
    """Gradients that are written out, with the methods of `RankOne`."""

    values: Tensor
    """(records, rows, columns)."""

    def __len__(self) -> int:
        return len(self.values)

    def take(self, records: Tensor | slice) -> "FullRank":
        return FullRank(self.values[records])

    def scaled(self, factors: Tensor) -> "FullRank":
        return FullRank(self.values * factors.view(-1, 1, 1))

    def transformed(self, rows: Tensor, factor: Tensor) -> "FullRank":
        if factor.ndim == 1:
            return FullRank((self.values / factor).mul_(rows[:, None]))
        # With so many rows, a product with the inverse is quicker than a solve.
        inverse = divided(torch.eye(len(factor), device=factor.device), factor)
        return FullRank((self.values @ inverse).mul_(rows[:, None]))

    def columns(self, chosen: slice) -> "FullRank":
        return FullRank(self.values[..., chosen])

    def weighted_sums(self, factors: Tensor) -> Tensor:
        return (factors @ self.values.flatten(1)).view(-1, *self.values.shape[1:])

    def sum_of_squares(self) -> Tensor:
        return self.values.square().sum(0)

    def squared_norms(self) -> Tensor:
        norms: Tensor = self.values.flatten(1).norm(dim=1)
        return norms.square()

    def input_moments(self, rows: Tensor) -> Tensor:
        weighted = (self.values * rows[:, None]).flatten(0, 1)
        return _inner(weighted.T)

    def dot(self, matrices: Tensor) -> Tensor:
        return matrices.flatten(1) @ self.values.flatten(1).T

    def gram(self) -> Tensor:
        return _inner(self.values.flatten(1))


Gradients = RankOne | FullRank


def _inner(rows: Tensor) -> Tensor:
    """Return the inner products of all pairs of rows. NumPy computes only half of them."""
    if rows.device.type != "cpu":
        return rows @ rows.T
    array = rows.numpy()
    with np.errstate(all="ignore"):
        return torch.from_numpy(array @ array.T)


def divided(values: Tensor, factor: Tensor) -> Tensor:
    """Return the rows times the inverse of an upper triangle. A vector stands for a diagonal."""
    if factor.ndim == 1:
        return values / factor
    rows = values.flatten(0, -2)
    solved: Tensor = torch.linalg.solve_triangular(factor, rows, upper=True, left=False)
    return solved.reshape(values.shape)


def concatenated(parts: Sequence[Gradients]) -> Gradients:
    """Return the gradients of several batches as one."""
    if len(parts) == 1:
        return parts[0]
    pairs = [part for part in parts if isinstance(part, RankOne)]
    if len(pairs) == len(parts):
        return RankOne(torch.cat([p.outputs for p in pairs]), torch.cat([p.inputs for p in pairs]))
    return FullRank(torch.cat([written_out(part) for part in parts]))


def mean_of(parts: Sequence[Gradients]) -> Gradients:
    """Return the mean of the same records' gradients at several weights.

    Those of rank one keep their rank: each factor is averaged, which is exact for a first layer.
    """
    pairs = [part for part in parts if isinstance(part, RankOne)]
    if len(pairs) < len(parts):
        return FullRank(reduce(torch.add, map(written_out, parts)) / len(parts))
    sides = zip(*((pair.outputs, pair.inputs) for pair in pairs), strict=True)
    return RankOne(*(reduce(torch.add, side) / len(pairs) for side in sides))


def written_out(gradients: Gradients) -> Tensor:
    """Return the gradients as (records, rows, columns)."""
    if isinstance(gradients, FullRank):
        return gradients.values
    return gradients.outputs[:, :, None] * gradients.inputs[:, None]
