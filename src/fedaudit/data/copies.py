"""Records that are exactly equal, which count as one: leaving out a copy hides nothing."""

import hashlib
from collections import defaultdict
from functools import lru_cache

import numpy as np

from fedaudit.data.coded_rows import CodedRows
from fedaudit.data.dataset import Dataset
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.seeding import stream

_BLOCK_VALUES = 2**24
_MOST_SHUFFLED_COLUMNS = 4096
_FEWEST_UNITS = 20


@lru_cache(maxsize=4)
def units_with_copies(dataset: Dataset) -> Ints:
    """Return each record's unit: its group or else itself, joined with units of equal records.

    Rows of a few codes coincide by chance, and are different people all the same. They stay apart.
    """
    first_input = dataset.features
    if isinstance(first_input, CodedRows):
        first_input = first_input.places.astype(np.int64) << 32 | first_input.values.view(np.uint32)
    arrays = [first_input, *dataset.extra_features]
    arrays.append(dataset.labels if dataset.targets is None else dataset.targets)
    digests, contents = record_digests(arrays), defaultdict(list)
    for unit, digest in zip(dataset.units.tolist(), digests, strict=True):
        contents[unit].append(digest)
    first: dict[tuple[bytes, ...], int] = {}
    joined = {unit: first.setdefault(tuple(sorted(own)), unit) for unit, own in contents.items()}
    if len(first) == len(contents) or len(first) < _FEWEST_UNITS:
        return dataset.units
    if not dataset.is_images and first_input[0].size <= _MOST_SHUFFLED_COLUMNS:
        rng, rows = stream(0, "copies"), first_input.reshape(len(dataset), -1)
        by_chance = len(dataset) - len(
            set(record_digests([rng.permuted(rows, axis=0), *arrays[1:]]))
        )
        if 4 * by_chance > len(dataset) - len(set(digests)):
            return dataset.units
    return np.array([joined[unit] for unit in dataset.units.tolist()])


def has_copies(dataset: Dataset) -> bool:
    return bool((units_with_copies(dataset) != dataset.units).any())


def record_digests(arrays: list[Array]) -> list[bytes]:
    """Return a digest of each record, over all these arrays, which have a row for each."""
    count, digests = len(arrays[0]), []
    size = max(1, _BLOCK_VALUES // sum(array[0].size for array in arrays))
    for start in range(0, count, size):
        blocks = [np.ascontiguousarray(array[start : start + size]) for array in arrays]
        joined = np.hstack([block.reshape(len(block), -1).view(np.uint8) for block in blocks])
        digests += [hashlib.sha256(row.data).digest()[:16] for row in joined]
    return digests
