"""The regression of many updates on the records' gradients, in blocks of similar records."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from fedaudit.attacks.unmixing.equations import Equation
from fedaudit.support.arrays import Bools, Floats, Ints

_BLOCK = 1024
_SMALLER_RIDGES, _LARGER_RIDGES = (0.03, 0.003), (2.0, 20.0)
_WHITE_RIDGES = tuple(2.0**power for power in range(-3, 6))
"""The ridges to try, as multiples of the Gram matrix's mean diagonal."""
_FEWEST_TO_CLEAN = 30


@dataclass(eq=False)
class _Block:
    records: Ints
    units: Tensor
    """Each record's unit, numbered within the block."""
    gram: Tensor
    """(units, units), summed over the updates so far."""
    products: Tensor
    """(updates, units): the gradients' products with each of `Equation.updates`."""

    @classmethod
    def of(cls, records: Ints, units: Ints, updates: int, device: torch.device) -> "_Block":
        distinct, first, numbers = np.unique(units[records], True, True)
        numbers = np.argsort(np.argsort(first))[numbers]
        gram, products = (
            torch.zeros(n, len(distinct), device=device) for n in (len(distinct), updates)
        )
        return cls(records, torch.from_numpy(numbers).to(device), gram, products)

    def by_unit(self, values: Tensor, units: Tensor) -> Tensor:
        """Sum the last axis, which has a place for each of some records, over each unit."""
        return values.new_zeros(len(values), len(self.gram)).index_add_(1, units, values)

    def factor(self, ridge: float) -> Tensor:
        damped = self.gram.clone()
        damped.diagonal().add_(max(ridge, 1e-4 * float(self.gram.diagonal().max()), 1e-20))
        factor: Tensor = torch.linalg.cholesky_ex(damped).L
        return factor

    def log_likelihood(self, ridge: float) -> float:
        """Return that of the real update, less a constant, for coefficients of variance 1/ridge."""
        factor = self.factor(ridge)
        fit = torch.linalg.solve_triangular(factor, self.products[:1].T, upper=False).square().sum()
        return float(fit / 2 - (factor.diagonal() / ridge**0.5).log().sum())

    def scores(self, ridge: float) -> Floats:
        """Return (updates, records): each unit's product with what the others leave unexplained."""
        inverse = torch.cholesky_inverse(self.factor(ridge))
        scores = (self.products @ inverse / inverse.diagonal()).nan_to_num(0, 0, 0)
        return scores[:, self.units].double().numpy(force=True)


class Regression(ABC):
    """Adds up the equations of many updates, and then scores each record.

    The solve is cubic in a block and linear in the number of blocks.

    Args:
        order: The records to solve for, with similar ones and those of one unit side by side.
        units: Each record's unit. The records of a unit share one coefficient.
        device: Where the equations are.
    """

    updates: ClassVar[int]
    """How many an equation holds."""
    usual_ridge: ClassVar[float]

    def __init__(self, order: Ints, units: Ints, device: torch.device) -> None:
        parts = np.array_split(order, -(-len(order) // _BLOCK)) if len(order) else []
        self._blocks = [_Block.of(records, units, self.updates, device) for records in parts]
        self._count = len(units)

    def add(self, equations: Sequence[Equation], present: Ints) -> None:
        """Add the equations of one update, whose gradients are those of the `present` records."""
        if not (parts := list(self._parts(equations, present))):
            return
        for block, units, own in parts:
            gram = own[0].gram()
            for equation in own[1:]:
                gram += equation.gram()
            if not torch.equal(units, torch.arange(len(block.gram), device=units.device)):
                gram = block.by_unit(block.by_unit(gram, units).T, units)
            block.gram += gram
        residuals = [equation.updates for equation in equations]
        if len(parts) == 1:
            block, units, own = parts[0]
            block.products += block.by_unit(_products(own, residuals), units)
            return
        # Gauss-Seidel: each block is shown the update less what the others are thought to explain.
        ridge = self.usual_ridge * self._mean_diagonal()
        factors = [block.factor(ridge) for block, _, _ in parts]
        explained = [[torch.zeros_like(update) for update in residuals] for _ in parts]
        for is_last in (False, True):
            for (block, units, own), factor, before in zip(parts, factors, explained, strict=True):
                residuals = [rest + part for rest, part in zip(residuals, before, strict=True)]
                products = block.products + block.by_unit(_products(own, residuals), units)
                coins = torch.cholesky_solve(products.T, factor).T.nan_to_num(0, 0, 0)
                before[:] = [equation.predicted(coins[:, units]) for equation in own]
                residuals = [rest - part for rest, part in zip(residuals, before, strict=True)]
                if is_last:
                    block.products = products

    def _parts(
        self, equations: Sequence[Equation], present: Ints
    ) -> Iterator[tuple[_Block, Tensor, list[Equation]]]:
        places = np.full(self._count, -1)
        places[present] = np.arange(len(present))
        for block in self._blocks:
            if (is_present := places[block.records] >= 0).any():
                own = torch.from_numpy(places[block.records][is_present])
                units = block.units[torch.from_numpy(is_present)]
                yield block, units, [equation.take(own) for equation in equations]

    def _mean_diagonal(self) -> float:
        """Return the mean of the equations' diagonal, over the units whose holders were heard."""
        diagonal = torch.cat([block.gram.diagonal() for block in self._blocks])
        return float(diagonal.sum() / diagonal.count_nonzero().clamp(min=1))

    def scores(self, members: Bools) -> Floats:
        """Return each record's score. `members` are those of the first replay, if there is one."""
        scores = np.zeros(self._count)
        if self._blocks and (scale := self._mean_diagonal()) > 0:
            trial = max(self._blocks, key=lambda block: int(block.gram.diagonal().count_nonzero()))
            solved = np.concatenate([block.records for block in self._blocks])
            scores[solved] = self._solved(trial, scale, members[trial.records])
        return scores

    @abstractmethod
    def _solved(self, trial: _Block, scale: float, members: Bools) -> Floats:
        """Choose a ridge on one block, as a multiple of `scale`, and return all blocks' scores."""


class ReplayedRegression(Regression):
    """Takes the ridge that best finds the first replay's members."""

    updates, usual_ridge = 4, 0.3

    def _solved(self, trial: _Block, scale: float, members: Bools) -> Floats:
        tried: dict[float, Floats] = {}

        def merit(ridge: float) -> float:
            if ridge not in tried:
                tried[ridge] = trial.scores(ridge * scale)
            _, replay, _, other_error = tried[ridge]
            return separation(_cleaned(replay, other_error), members)

        best = self.usual_ridge
        for ridges in (_SMALLER_RIDGES, _LARGER_RIDGES):
            for ridge in ridges if best == self.usual_ridge else ():
                if merit(ridge) <= merit(best):
                    break
                best = ridge
        real, _, *errors = np.hstack(
            [tried[best] if b is trial else b.scores(best * scale) for b in self._blocks]
        )
        return _cleaned(real, np.mean(errors, 0))


class WhiteRegression(Regression):
    """Takes the ridge that makes the updates likeliest, if their noise is white with variance 1."""

    updates, usual_ridge = 1, 2.0

    def _solved(self, trial: _Block, scale: float, members: Bools) -> Floats:
        ridge = max((scale * own for own in _WHITE_RIDGES), key=trial.log_likelihood)
        return np.hstack([block.scores(ridge)[0] for block in self._blocks])


def _cleaned(scores: Floats, errors: Floats) -> Floats:
    """Return the scores less the part that they share with a replay's errors."""
    if len(scores) < _FEWEST_TO_CLEAN:
        return scores
    # A few large groups have most of the variance, and must not decide this for all.
    bounded, known = (own.clip(*np.quantile(own, [0.1, 0.9])) for own in (scores, errors))
    if not (size := known @ known):
        return scores
    return np.asarray(scores - errors * np.clip(bounded @ known / size, 0, 1))


def _products(equations: Sequence[Equation], updates: Sequence[Tensor]) -> Tensor:
    pairs = zip(equations, updates, strict=True)
    return torch.stack([equation.gradients.dot(update) for equation, update in pairs]).sum(0)


def separation(scores: Floats, members: Bools) -> float:
    """Return the AUC of the scores of several replays together."""
    inside, outside = int(members.sum()), int((~members).sum())
    ranks = rankdata(scores.ravel())[members.ravel()]
    return float(ranks.mean() - (inside + 1) / 2) / outside if inside and outside else 0.5
