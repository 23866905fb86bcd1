"""Guessed records as free variables, and the loop that optimises them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.federation.network import Network

_RATE = 0.3
"""In standard deviations of the records."""
_MOST_EXAMPLES = 64


class Guesses:
    """One input of the guessed records, in standard deviations from the attacker's mean record."""

    def __init__(self, own: Tensor, count: int, rng: np.random.Generator) -> None:
        self._mean, is_table = own.mean(dim=0), own.ndim == 2
        self._std = own.std(dim=0).clamp(min=0.1 * float(own.std())) if is_table else own.std()
        low, high = (own.amin(0), own.amax(0)) if is_table else (own.min(), own.max())
        self._categories = one_hot_columns(own) if is_table else []
        self._bounds = [(end - self._mean) / self._std.clamp(min=1e-12) for end in (low, high)]
        for columns in self._categories:
            self._bounds[0][columns], self._bounds[1][columns] = -8, 8
        self._whitening = _channel_whitening(own) if own.ndim > 2 else None
        start = torch.tensor(rng.standard_normal((count, *own.shape[1:]))).to(own)
        self.values = (start * (0.5 if is_table else 0.1)).requires_grad_()

    def records(self) -> Tensor:
        """Return the guesses as the model takes them, with each category relaxed by a softmax."""
        records = self._mean + self._std * self.values
        for columns in self._categories:
            logits = self.values[:, columns] + self._mean[columns].clamp(min=0.01).log()
            records[:, columns] = logits.softmax(dim=1)
        return records

    def clamp(self) -> None:
        """Bring the guesses back into the range of the attacker's own records."""
        self.values.data.clamp_(*self._bounds)

    def variation(self) -> Tensor:
        """Return the total variation along every side of an image or a volume.

        Changes of colour count for more than changes of brightness, as far as they are rarer.
        """
        if self._whitening is None:
            return self.values.new_zeros(())
        values = self.values.movedim(1, -1) @ self._whitening
        steps = (values.diff(dim=axis).abs().mean() for axis in range(1, values.ndim - 1))
        return sum(steps, values.new_zeros(())).nan_to_num()


def _channel_whitening(own: Tensor) -> Tensor:
    """Return the matrix that makes the channels' changes from pixel to pixel alike in size."""
    changes = own[:_MOST_EXAMPLES].diff(dim=-1).movedim(1, -1).flatten(0, -2)
    variances, axes = torch.linalg.eigh(changes.T @ changes)
    return torch.mul(axes, (variances / variances[-1]).nan_to_num(1).clamp(min=1e-2).rsqrt())


def minimise(
    objective: Callable[[float], Tensor],
    guesses: Sequence[Guesses],
    steps: int,
    others: Sequence[Tensor] = (),
) -> float:
    """Optimise the guesses and any other variables in place, and return the last objective.

    The objective is given the share of the steps that are done.
    """
    free = [*(each.values for each in guesses), *others]
    optimizer = torch.optim.Adam(free, _RATE)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _RATE * (1 + math.cos(math.pi * step / steps)) / 2
        value = objective(step / steps)
        if not value.requires_grad:  # The model has cut its inputs off from the gradient.
            break
        gradients = torch.autograd.grad(value, free, allow_unused=True)
        for variable, gradient in zip(free, gradients, strict=True):
            # Gradients shrink by orders of magnitude, which Adam's long memory would not follow.
            variable.grad = None if gradient is None else at_unit_length(gradient.nan_to_num())
        optimizer.step()
        for each in guesses:
            each.clamp()
    return float(value.detach())


def at_unit_length(vector: Tensor) -> Tensor:
    """Return the vector scaled to length 1, or zeros for zeros."""
    return vector / vector.square().sum().sqrt().clamp(min=1e-30)


def as_in_training(network: Network, weights: Tensor) -> nn.Module:
    """Load the weights, with BatchNorm on a batch's own statistics and with no dropout."""
    module = network.load(weights).train()
    for layer in module.modules():
        layer.training &= isinstance(layer, nn.modules.batchnorm._NormBase)
    return module


def one_hot_columns(own: Tensor) -> list[slice]:
    """Return the runs of yes-or-no columns of which each record has exactly one."""
    is_flag = ((own == 0) | (own == 1)).all(dim=0).tolist()
    totals, runs, start = own.cumsum(dim=1), [], 0
    for end in range(own.shape[1]):
        held = totals[:, end] - (totals[:, start - 1] if start else 0)
        if not is_flag[end] or held.max() > 1.5:
            start = end + (not is_flag[end])
        elif held.min() > 0.5:
            if end > start:
                runs.append(slice(start, end + 1))
            start = end + 1
    return runs
