"""A table's inputs as codes, which take the room of its cells however many categories it has."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedaudit.data.store import map_array, mapped_file
from fedaudit.support.arrays import Array


@dataclass(frozen=True, eq=False)
class CodedRows:
    """Rows of inputs, which are indexed as an array is and expanded only when they are.

    Each cell of the table sets one input of its row. All the others are 0.
    """

    places: Array
    """(records, columns) as int32: the input that each cell sets."""
    values: Array
    """(records, columns) as float32: what it sets it to."""
    width: int

    dtype = np.dtype(np.float32)
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.places), self.width

    @property
    def nbytes(self) -> int:
        """The size as stored."""
        return self.places.nbytes + self.values.nbytes

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Array:
        rows, *columns = index if isinstance(index, tuple) else (index,)
        places = self.places[rows]
        inputs = np.zeros((*places.shape[:-1], self.width), self.dtype)
        np.put_along_axis(inputs, places, self.values[rows], axis=-1)
        return inputs[..., columns[0]] if columns else inputs

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:].astype(dtype or self.dtype, copy=False)

    def in_memory(self) -> "CodedRows":
        """Return a copy that needs no file."""
        return CodedRows(np.array(self.places), np.array(self.values), self.width)

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = (mapped_file(array) or array for array in (self.places, self.values))
        return _reopened, (*arrays, self.width)


def _reopened(places: Array | Path, values: Array | Path, width: int) -> CodedRows:
    places, values = (map_array(own) if isinstance(own, Path) else own for own in (places, values))
    return CodedRows(places, values, width)
