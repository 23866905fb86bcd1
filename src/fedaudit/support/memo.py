"""An in-memory cache for results that many jobs of one process would compute again."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np

from fedaudit.support.arrays import Array

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """Results by their inputs' content, so that none changes. The least recently used go first."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._kept: dict[bytes, tuple[Value, int]] = {}

    def get(self, inputs: Iterable[Array | str], size: int, make: Callable[[], Value]) -> Value:
        """Return what `make` gives for these inputs, from memory if it is still here.

        `size` is the result's size in bytes.
        """
        key = _digest(inputs)
        entry = self._kept.pop(key, None) or (make(), size)
        self._kept[key] = entry
        while sum(size for _, size in self._kept.values()) > self.most_bytes:
            del self._kept[next(iter(self._kept))]
        return entry[0]


def _digest(inputs: Iterable[Array | str]) -> bytes:
    digest = hashlib.sha256()
    for item in inputs:
        array = np.ascontiguousarray(item)
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.digest()
