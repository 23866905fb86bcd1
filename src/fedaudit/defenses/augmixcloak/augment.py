"""Which operations a query gets, and with which random numbers: its hash alone decides."""

import hashlib

import numpy as np

from fedaudit.data.phash import Hashes, Pixels, as_8bit, phash
from fedaudit.defenses.augmixcloak.operations import DRAWS, OPERATIONS
from fedaudit.defenses.augmixcloak.settings import CloakSettings
from fedaudit.support.arrays import Array, Floats, Ints


class Batch:
    """The work on some queries that is the same under every cloak: hashing and augmenting."""

    def __init__(self, images: Array) -> None:
        self.hashes = phash(images)
        self._augmented = np.empty(images.shape, dtype=np.uint8)
        self._is_done = np.zeros(len(images), dtype=bool)
        self._done_with: object = None

    def augmented(self, images: Array, rows: Ints, settings: CloakSettings) -> Pixels:
        """Return these rows of the batch's images, augmented."""
        if self._done_with != (settings.counts, settings.weights):
            self._done_with = (settings.counts, settings.weights)
            self._is_done[:] = False
        new = rows[~self._is_done[rows]]
        self._augmented[new] = augment(as_8bit(images[new]), self.hashes[new], settings)
        self._is_done[new] = True
        return self._augmented[rows]


def augment(images: Pixels, hashes: Hashes, settings: CloakSettings) -> Pixels:
    """Apply the operations (h + j) mod 12 for j < k, in that order, as we read the paper."""
    steps = operations_for(hashes, settings)
    draws = _uniform(hashes, 1 + steps.shape[1] * DRAWS)[:, 1:]
    augmented = images.copy()
    for step, chosen in enumerate(steps.T):
        for operation in np.unique(chosen[chosen >= 0]):
            rows = np.flatnonzero(chosen == operation)
            numbers = draws[rows, step * DRAWS : (step + 1) * DRAWS]
            augmented[rows] = OPERATIONS[operation](augmented[rows], numbers)
    return augmented


def operations_for(hashes: Hashes, settings: CloakSettings) -> Ints:
    """Return a row for each hash with the operations that it gets, padded with -1."""
    edges = np.cumsum(settings.weights) / sum(settings.weights)
    drawn = np.searchsorted(edges[:-1], _uniform(hashes, 1)[:, 0], side="right")
    counts = np.array(settings.counts)[drawn]
    steps = np.arange(max(settings.counts))
    keys = (hashes % len(OPERATIONS)).astype(np.int64)
    return np.where(steps < counts[:, None], (keys[:, None] + steps) % len(OPERATIONS), -1)


def _uniform(hashes: Hashes, count: int) -> Floats:
    """Return the first `count` numbers of each hash's random stream.

    NumPy's generators may change between its versions, and a deployed answer must not.
    """
    streams = b"".join(
        hashlib.shake_128(value.to_bytes(8, "big")).digest(4 * count) for value in hashes.tolist()
    )
    numbers: Floats = np.frombuffer(streams, dtype=">u4").reshape(-1, count) / 2**32
    return numbers
