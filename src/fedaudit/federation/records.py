"""Some records of a data set, read a batch at a time so that memory does not grow with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedaudit.data.dataset import Dataset, as_inputs, packed
from fedaudit.support.arrays import Array, Bools, Ints

Positions = Ints | Bools | slice
ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Records:
    """Rows of a data set, whose arrays (the sources) are shared and never copied."""

    source: Array
    rows: Ints
    labels: Ints
    """Each row's class, or its stratum. A planted record's class is not the data set's."""
    groups: Ints | None = None
    target_source: Array | None = None
    extra_sources: tuple[Array, ...] = ()
    item_outlines: Array | None = None

    @classmethod
    def of(cls, dataset: Dataset, rows: Ints, labels: Ints | None = None) -> Self:
        """Return these rows of a data set, with other `labels` in place of its own if given."""
        return cls(
            dataset.features,
            rows,
            dataset.labels[rows] if labels is None else labels,
            None if dataset.groups is None else dataset.groups[rows],
            None if dataset.targets is None else np.asarray(dataset.targets),
            dataset.extra_features,
            dataset.item_outlines,
        )

    @staticmethod
    def joined(parts: Sequence["Records"]) -> "Records":
        """Join records of one data set, one part after another."""
        groups = [part.groups for part in parts if part.groups is not None]
        return replace(
            parts[0],
            rows=np.concatenate([part.rows for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            groups=np.concatenate(groups) if groups else None,
        )

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, positions: Positions) -> "Records":
        """Return the records at these positions among this object's own."""
        groups = None if self.groups is None else self.groups[positions]
        rows, labels = self.rows[positions], self.labels[positions]
        return replace(self, rows=rows, labels=labels, groups=groups)

    def features(self, positions: Positions = ALL) -> Array:
        """Return the records as stored, such as 8-bit pixels, with several inputs packed."""
        rows = self.rows[positions]
        return packed([source[rows] for source in (self.source, *self.extra_sources)])

    def targets(self, positions: Positions = ALL) -> Array:
        """Return what the model has to predict, as stored."""
        if self.target_source is None:
            return self.labels[positions]
        return self.target_source[self.rows[positions]]

    def tensors(self, positions: Positions, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the first input and the labels. For training, use `Network.batch`."""
        inputs = torch.from_numpy(as_inputs(self.source[self.rows[positions]]))
        labels = torch.from_numpy(np.array(self.labels[positions], dtype=np.int64))
        return inputs.to(device), labels.to(device)

    def chunks(self) -> list[slice]:
        return chunks(len(self), self.source.shape[1:])

    def blocks(self, outputs: int = 1) -> list[slice]:
        """Return slices of some 16 million values, for reading features without a network."""
        size = max(1, 2**24 // max(math.prod(self.source.shape[1:]), 4 * outputs))
        return [slice(start, start + size) for start in range(0, len(self), size)]


def chunks(count: int, record_shape: tuple[int, ...], outputs: int = 1) -> list[slice]:
    """Return slices so small that a network's activations stay near the processor's cache.

    With many `outputs` for each record, as for every pixel or token, they stay below 16 million.
    """
    size = min(max(2**18 // math.prod(record_shape), 4), 2048, max(1, 2**24 // outputs))
    return [slice(start, start + size) for start in range(0, count, size)]
