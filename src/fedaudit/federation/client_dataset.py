"""The dataset that a user's training function is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from fedaudit.data.dataset import as_inputs, separated
from fedaudit.data.items import ItemForm
from fedaudit.federation.records import Records
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Ints


@dataclass(frozen=True, eq=False)
class ClientDataset(Dataset[Any]):
    """A client's records in their stored order.

    Items have the form that the user's dataset gives them. For any other source, an item is the
    model's input and the loss's target. As in a `TensorDataset`, a slice gives a batch.
    """

    factory: ModelFactory
    records: Records
    _arrange: Callable[[Tensor], Tensor] | None = None
    _gives_pairs: bool = False
    fitted_on_training: tuple[str, ...] = ()
    """What these very records decided about their encoding, which voids an ε, and the remedy."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return self.__getitems__([index])[0]
        chosen = index if isinstance(index, slice) else np.asarray(index)
        return default_collate(self._items(np.arange(len(self))[chosen]))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return several items at once. A `DataLoader` asks this way, which is much faster."""
        return self._items(np.array([int(index) for index in indices])) if len(indices) else []

    @property
    def tensors(self) -> Any:
        return tuple(self[:])

    def as_pairs(self) -> Self:
        """Return the same records as pairs of an input and a target, whatever their source."""
        return replace(self, _gives_pairs=True)

    def _items(self, positions: Ints) -> list[Any]:
        features, targets = self.records.features(positions), self.records.targets(positions)
        if (form := self.factory.item_form) and not self._gives_pairs:
            parts = zip(separated(features), form.inputs, strict=True)
            stored = [as_inputs(part) if own.is_scaled else part for part, own in parts]
            return form.items(stored, targets, self._outlines(form, positions))
        task = self.factory.task
        taken = self.factory.taken(task.inputs(features))
        first, *others = [taken] if isinstance(taken, Tensor) else taken
        first = self._arrange(first) if self._arrange else first
        rows = zip(first, *others, strict=True) if others else first
        return list(zip(rows, task.targets(targets), strict=True))

    def _outlines(self, form: ItemForm, positions: Ints) -> list[bytes]:
        """Return each record's outline. Made-up records have none of their own."""
        own = self.records.item_outlines
        return [
            bytes(own[row]) if own is not None and row < len(own) else form.outline
            for row in self.records.rows[positions]
        ]
