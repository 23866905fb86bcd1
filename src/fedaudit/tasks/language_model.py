"""Predicting each token from those before it. Outputs are (records, tokens, vocabulary)."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedaudit.data.dataset import Dataset
from fedaudit.support.arrays import Array, Floats
from fedaudit.tasks.task import Task, Utility

_NONE = -1
"""The target where no token follows."""


def _perplexity(outcomes: Floats) -> float:
    losses, tokens = outcomes.sum(axis=0)
    return float(np.exp(min(losses / tokens, 700))) if tokens else np.nan


class LanguageModel(Task):
    name = "language-model"
    reads = "tokens"
    utilities: Mapping[str, Utility] = {
        "perplexity": Utility("perplexity", _perplexity, higher_is_better=False)
    }
    vocabulary = 0

    @property
    def num_outputs(self) -> int:
        return self.vocabulary

    def output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*input_shape, self.vocabulary)

    def targets(self, stored: Array, device: torch.device | str = "cpu") -> Tensor:
        """Return each position's next token."""
        return functional.pad(super().targets(stored[:, 1:], device), (0, 1), value=_NONE)

    def token_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return losses of shape (records, tokens), with 0 where no token follows."""
        flat = outputs.flatten(0, 1), targets.flatten()
        return functional.cross_entropy(*flat, ignore_index=_NONE, reduction="none").view_as(
            targets
        )

    def record_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.token_losses(outputs, targets).sum(dim=1) / _lengths(targets).clamp(min=1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean over the batch's tokens, as transformers has it."""
        return self.token_losses(outputs, targets).sum() / _lengths(targets).sum().clamp(min=1)

    def signal(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean log probability of a record's tokens."""
        return -self.record_losses(outputs, targets)

    def outcomes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self.token_losses(outputs, targets).sum(dim=1)
        return torch.stack([losses, _lengths(targets)], dim=1).double()

    def chance(self, utility: str, outcomes: Floats) -> float | None:
        return float(self.vocabulary)

    def canaries(self, dataset: Dataset, count: int, rng: np.random.Generator) -> Dataset:
        ids = rng.integers(self.vocabulary, size=(count, *dataset.input_shape), dtype=np.int32)
        return dataset.made_up(ids, ids)


def _lengths(targets: Tensor) -> Tensor:
    return (targets != _NONE).sum(dim=1)
