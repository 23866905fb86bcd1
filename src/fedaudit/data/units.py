"""Privacy units: groups where the data has them, and otherwise single records."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedaudit.support.arrays import Ints


@dataclass(frozen=True)
class Units:
    """The unit of each record, and the number of records in each unit."""

    of_record: Ints
    sizes: Ints

    @classmethod
    def of(cls, records: Ints, groups: Ints | None) -> Self:
        """Return the units of these records, numbered from 0."""
        if groups is None:
            return cls(np.arange(len(records)), np.ones(len(records), dtype=np.int64))
        _, of_record, sizes = np.unique(groups[records], return_inverse=True, return_counts=True)
        return cls(of_record, sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def commonest(self, values: Ints) -> Ints:
        """Return the value that most of each unit's records have. The lowest wins a tie."""
        if len(self) == len(values):
            return values[np.argsort(self.of_record, kind="stable")]
        width = int(values.max()) + 1
        pairs, counts = np.unique(self.of_record * width + values, return_counts=True)
        ranked = pairs[np.lexsort((-counts, pairs // width))]
        return ranked[np.searchsorted(ranked // width, np.arange(len(self)))] % width
