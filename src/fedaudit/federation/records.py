"""Some records of a data set, read a batch at a time so that memory does not grow with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedaudit.data.dataset import Dataset, as_inputs
from fedaudit.support.arrays import Array, Bools, Ints

Positions = Ints | Bools | slice
ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Records:
    source: Array
    """The features of the whole data set, which are shared and never copied."""
    rows: Ints
    labels: Ints
    """One for each row. A planted record's label is not the data set's."""
    groups: Ints | None = None

    @classmethod
    def of(cls, dataset: Dataset, rows: Ints, labels: Ints | None = None) -> Self:
        return cls(
            np.asarray(dataset.features),
            rows,
            dataset.labels[rows] if labels is None else labels,
            None if dataset.groups is None else dataset.groups[rows],
        )

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> Self:
        """Records of one data set, one part after another."""
        groups = [part.groups for part in parts if part.groups is not None]
        return cls(
            parts[0].source,
            np.concatenate([part.rows for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate(groups) if groups else None,
        )

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, positions: Positions) -> "Records":
        groups = None if self.groups is None else self.groups[positions]
        return Records(self.source, self.rows[positions], self.labels[positions], groups)

    def features(self, positions: Positions = ALL) -> Array:
        """The records as stored, such as 8-bit pixels."""
        return self.source[self.rows[positions]]

    def tensors(self, positions: Positions, device: torch.device) -> tuple[Tensor, Tensor]:
        """A model's inputs and their labels."""
        inputs = torch.from_numpy(as_inputs(self.features(positions)))
        labels = torch.from_numpy(np.array(self.labels[positions], dtype=np.int64))
        return inputs.to(device), labels.to(device)

    def chunks(self) -> list[slice]:
        return chunks(len(self), self.source.shape[1:])

    def blocks(self) -> list[slice]:
        """Larger slices, for reading features without a network: some 16 million values each."""
        size = max(1, 2**24 // int(np.prod(self.source.shape[1:])))
        return [slice(start, start + size) for start in range(0, len(self), size)]


def chunks(count: int, record_shape: tuple[int, ...]) -> list[slice]:
    """Slices small enough that a network's activations for one stay near the processor's cache."""
    size = int(np.clip(2**18 // np.prod(record_shape), 4, 2048))
    return [slice(start, start + size) for start in range(0, count, size)]
