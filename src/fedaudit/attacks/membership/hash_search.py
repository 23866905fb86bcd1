"""Slightly changed copies of images whose hashes suit an attacker. It takes no query.

Noise changes a hash by luck. But each bit only says whether one frequency is above the median, so
an attacker can pick the bits that are nearest to it and push just those frequencies across.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedaudit.data.phash import (
    BITS,
    Hashes,
    Pixels,
    batches,
    frequency_map,
    hash_of,
    pack,
    phash,
    spectra,
    unpack,
)
from fedaudit.support.arrays import Bools, Floats, Ints

Suits = Callable[[Hashes, Ints], Bools]
"""Whether each hash would do for a copy of the image at each position."""

_HALF = BITS // 2
_ROUNDS, _PUSHES = 3, 10
_MARGIN = 30.0
"""How far past the median to push: about what rounding the pixels moves a frequency by."""


class Search:
    """Holds a copy of each image, which is the image itself until one that suits is found."""

    def __init__(self, images: Pixels, suits: Suits, rng: np.random.Generator) -> None:
        self.copies = images.copy()
        self._images, self._suits, self._rng = images, suits, rng
        self._spectra = spectra(images)
        self.found = suits(hash_of(self._spectra), np.arange(len(images)))

    def add_noise(self, levels: Sequence[float]) -> None:
        """Try rounded Gaussian noise of each of these standard deviations in turn."""
        for level in levels:
            for rows in self._in_batches(np.flatnonzero(~self.found)):
                noise = self._rng.standard_normal(self._images[rows].shape, dtype=np.float32)
                tried = _rounded(self._images[rows] + level * noise)
                self._keep(rows, tried, phash(tried))

    def aim(self, swaps: Sequence[int]) -> None:
        """Push each image towards a hash in which so many pairs of bits have changed sides."""
        for _ in range(_ROUNDS):
            rows, targets = self._targets(swaps)
            for batch in self._in_batches(np.arange(len(rows))):
                self._push(rows[batch], unpack(targets[batch]))

    def _targets(self, swaps: Sequence[int]) -> tuple[Ints, Hashes]:
        """Choose hashes to aim at: the cheapest swaps first, and then ever more random ones."""
        rows = np.flatnonzero(~self.found)
        order = np.argsort(self._spectra[rows], axis=1, kind="stable")
        ranked = np.take_along_axis(self._spectra[rows], order, axis=1)
        costs = np.log(np.abs(ranked - np.median(ranked, axis=1, keepdims=True)) + _MARGIN)
        targets, lacking = np.zeros(len(rows), dtype=np.uint64), np.ones(len(rows), dtype=bool)
        for attempt, count in enumerate(swaps):
            left = np.flatnonzero(lacking)
            chance = min(attempt / 8, 1.5) * self._rng.standard_normal((len(left), BITS))
            sides = (costs[left] + chance).reshape(-1, 2, _HALF)
            swapped = (sides <= np.sort(sides)[:, :, count - 1, None]).reshape(-1, BITS)
            bits = np.empty_like(swapped)
            np.put_along_axis(bits, order[left], swapped ^ (np.arange(BITS) >= _HALF), axis=1)
            targets[left] = pack(bits)
            lacking[left] = ~self._suits(targets[left], rows[left])
        return rows[~lacking], targets[~lacking]

    def _push(self, rows: Ints, bits: Bools) -> None:
        """Move the images towards these bits, in steps that make up for rounding and clipping."""
        height, width = self._images.shape[2:]
        down, across = _waves(height), _waves(width)
        # Dithered, since a change of less than half a level would otherwise round to nothing.
        dither = self._rng.random(self._images[rows].shape, dtype=np.float32) - 0.5
        exact, spectrum = self._images[rows] + dither, self._spectra[rows]
        for push in range(_PUSHES):
            gaps = spectrum - np.median(spectrum, axis=1, keepdims=True)
            margin = _MARGIN * (1 + push)
            wanted = np.where(bits, np.maximum(gaps, margin), np.minimum(gaps, -margin))
            step = (wanted - gaps).astype(np.float32).reshape(-1, 1, 8, 8)
            exact += down @ step @ across.T
            tried = _rounded(exact)
            spectrum = spectra(tried)
            left = ~self._keep(rows, tried, hash_of(spectrum))
            if not left.any():
                return
            rows, bits, exact, spectrum = rows[left], bits[left], exact[left], spectrum[left]

    def _keep(self, rows: Ints, tried: Pixels, hashes: Hashes) -> Bools:
        suited = self._suits(hashes, rows)
        self.copies[rows[suited]] = tried[suited]
        self.found[rows[suited]] = True
        return suited

    def _in_batches(self, rows: Ints) -> list[Ints]:
        parts = (rows[part] for part in batches(self._images))
        return [part for part in parts if len(part)]


def _waves(length: int) -> Floats:
    """Return a column for each frequency: the least change of pixels that raises it alone by 1."""
    return np.linalg.pinv(frequency_map(length), rtol=0.01).astype(np.float32)


def _rounded(levels: Floats) -> Pixels:
    return np.asarray(np.rint(levels).clip(0, 255), dtype=np.uint8)
