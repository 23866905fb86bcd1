"""Telling images from other arrays, and finding their axes and the scale of their pixels.

Only test records are looked at, so no training record changes how another is encoded.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedaudit.data.images.pixels import windowed
from fedaudit.support.arrays import Array, Bools

MOST_COLOUR_CHANNELS = 4

_LEAST_SIDE = 4
_LEAST_OBLONG_SIDE = 16
_LEAST_BYTE_SIDE = 8
_MOST_ASPECT = 4
_NEARLY_WHITE = 0.94
_LEAST_CORRELATION = 0.2
_STRAY_SHARE = 0.01


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the axis of the channels in an image or a volume of this shape, if it has one."""
    first, last = shape[0], shape[-1]
    if len(shape) == 2:
        return None
    if (first <= MOST_COLOUR_CHANNELS) != (last <= MOST_COLOUR_CHANNELS):
        return 0 if first < last else -1
    if len(shape) == 3 and (first == shape[1]) != (shape[1] == last):
        return 0 if shape[1] == last else -1
    return None if len(shape) == 3 else 0


def channels_first(block: Array, axis: int | None) -> Array:
    """Return records as (N, channels, ...), given their `channel_axis`."""
    return block[:, None] if axis is None else np.moveaxis(block, axis or 1, 1)


def look_like_images(sample: Array, notes: list[str]) -> bool:
    """Tell whether these records are 2-D images, and not series, volumes or tables of codes.

    Where that is in doubt and decides what numbers the model is given, a note says so.
    """
    axis = channel_axis(sample.shape[1:])
    images = channels_first(sample, axis)
    if images.ndim != 4 or images.shape[1] > MOST_COLOUR_CHANNELS:
        return False
    short, long = sorted(images.shape[2:])
    if short < _LEAST_SIDE:
        return False
    if (short == long or short >= _LEAST_OBLONG_SIDE) and _is_smooth(images):
        return True
    has_colours = axis is not None and images.shape[1] in (1, 3)
    rows = sample.reshape(len(sample), -1)
    low, high = np.median(rows.min(axis=1)), np.quantile(rows.max(axis=1), 0.9, method="lower")
    if sample.dtype.kind in "fb" and not (_is_whole(sample).mean() > 0.5 and high > 1):
        return has_colours or short == long
    if long > _MOST_ASPECT * short:
        return False
    is_square = short == long >= _LEAST_BYTE_SIDE
    has_white = low >= 0 and any(_NEARLY_WHITE * white <= high <= white for white in (255, 65535))
    if has_white and (has_colours or rows.dtype.kind == "u"):
        return True
    is_bytes = low >= 0 and high <= 255 and (has_colours or (is_square and rows.itemsize == 1))
    are_pixels = has_white or is_bytes
    if are_pixels and high > 1:
        notes.append(
            "The records are taken for images, and their whole numbers are scaled as pixels. If "
            "they are codes or counts, set data.images = false: scaled codes would hide a leak."
        )
    elif not are_pixels and is_square:
        notes.append(
            "The records do not look like images, so the model is given their numbers as they "
            "are. If they are pixels, set data.images = true."
        )
    return bool(are_pixels)


def _is_smooth(images: Array) -> bool:
    """Tell whether neighbouring values are alike both down and across, as pixels are."""
    values = np.nan_to_num(images.astype(np.float32)).astype(np.float64)
    values -= values.mean(axis=0) if len(values) > 1 else values.mean()
    least = _LEAST_CORRELATION * (values**2).mean()
    down, across = values[:, :, 1:] * values[:, :, :-1], values[..., 1:] * values[..., :-1]
    return bool(min(down.mean(), across.mean()) > least)


def _is_whole(block: Array) -> Bools:
    """Tell for each record whether all its values are whole numbers."""
    rows = block.reshape(len(block), -1)
    if block.dtype.kind != "f":
        return np.ones(len(rows), dtype=bool)
    is_whole: Bools = (rows == np.rint(rows)).all(axis=1)
    return is_whole


@dataclass(frozen=True)
class PixelScale:
    """The scale of an array: whole numbers are pixels of 8 or 16 bits, and others are inputs."""

    dtype: type[np.generic]
    largest: float = 0
    """The largest magnitude among the test records."""
    window: list[float] | None = None

    @classmethod
    def of(
        cls, test: Iterable[Array], window: list[float] | None, *, floats_are_inputs: bool
    ) -> Self:
        """Fit the scale on blocks of test records, of which one in a hundred may be stray."""
        types, facts = set(), []
        for block in test:
            rows = block.reshape(len(block), -1)
            is_input = floats_are_inputs and block.dtype.kind == "f"
            facts.append([-1.0 * rows.min(axis=1), rows.max(axis=1), is_input | ~_is_whole(block)])
            types.add(block.dtype)
        below, high, is_fractional = np.quantile(
            np.concatenate(facts, axis=1), 1 - _STRAY_SHARE, axis=1, method="higher"
        )
        if types == {np.dtype(np.uint8)} and high > 1:
            return cls(np.uint8)
        if window:
            return cls(np.uint16, window=window)
        if is_fractional or below > 0 or not 1 < high < 1 << 16:
            return cls(np.float32, max(high, below))
        return cls(np.uint8 if high < 1 << 8 else np.uint16, high)

    def convert(self, block: Array) -> tuple[Array, int]:
        """Return the records on this scale, and how many of them were clipped or rounded."""
        if self.window:
            return windowed(block, self.window), 0
        if self.dtype is np.float32 or block.dtype == self.dtype:
            return block.astype(self.dtype, copy=False), 0
        white = 255 if self.dtype is np.uint8 else 65535
        pixels = np.rint(np.clip(block.astype(np.float32), 0, white)).astype(self.dtype)
        return pixels, int((pixels != block).reshape(len(block), -1).any(axis=1).sum())
