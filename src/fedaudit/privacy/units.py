"""The units that private training draws and clips whole: groups, or sets of equal records."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedaudit.support.arrays import Ints


@dataclass(frozen=True, eq=False)
class UnitIndex:
    """Says which of a site's records belong to each unit."""

    positions: Ints
    """The records, one unit after another."""
    sizes: Ints

    @classmethod
    def of(cls, keys: Iterable[Hashable]) -> Self:
        """Return the units in which the records with equal keys belong together."""
        numbers: dict[Hashable, int] = {}
        units = np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)
        return cls(np.argsort(units, kind="stable"), np.bincount(units))

    def __len__(self) -> int:
        return len(self.sizes)

    def records_of(self, units: Ints) -> tuple[Ints, Ints]:
        """Return these units' records, one unit after another, and the size of each unit."""
        if len(self.sizes) == len(self.positions):
            return self.positions[units], self.sizes[units]
        is_drawn = np.zeros(len(self), dtype=bool)
        is_drawn[units] = True
        return self.positions[np.repeat(is_drawn, self.sizes)], self.sizes[is_drawn]
