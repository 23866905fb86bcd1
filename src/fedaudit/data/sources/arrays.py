"""Records that come as arrays, read block by block so that no file has to fit in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, Literal, Self

import numpy as np

from fedaudit.data.images.arrays import PixelScale, channel_axis, channels_first, look_like_images
from fedaudit.data.images.pixels import dim_images_note, resized, with_channels
from fedaudit.data.limits import MAX_UNPACKED_BYTES, check_bytes, check_cells, check_pixels
from fedaudit.data.naming import name_values, plural
from fedaudit.data.settings import PIXEL_KEYS, DataSettings
from fedaudit.data.sources.catalogue import Catalogue
from fedaudit.data.sources.tree import reading
from fedaudit.data.store import Store, check_decoded_size, digest_of
from fedaudit.data.tables.encoding import standardized
from fedaudit.support.arrays import Array, Bools, Ints
from fedaudit.support.errors import InputError

_BLOCK_BYTES = 4 << 20
_SAMPLE_RECORDS = 200
_LARGE_INPUT = 100
_LARGE_NOTE = (
    "The features are used as they are, and some are large. A model that learns little from them "
    "also leaks little: unless yours expects them so,"
)


@dataclass(frozen=True)
class LazyArray:
    """An array that is read in blocks of rows when it is needed."""

    place: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Callable[[], Iterator[Array]]

    @classmethod
    def of(cls, place: str, array: Array) -> Self:
        return cls(place, array.shape, array.dtype, lambda: iter([array]))

    @classmethod
    def streamed(
        cls,
        place: str,
        opener: Callable[[], AbstractContextManager[IO[bytes]]],
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        fortran_order: bool = False,
    ) -> Self:
        """Return the array whose bytes start at `offset` in the stream."""
        if not shape or min(shape) < 1 or not dtype.itemsize:
            raise InputError.at(
                place, f"it is empty: its shape is {shape}", "Save the records in it"
            )
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        check_bytes(place, shape[0] * row_bytes, MAX_UNPACKED_BYTES)
        step = shape[0] if fortran_order else max(1, _BLOCK_BYTES // row_bytes)

        def blocks() -> Iterator[Array]:
            with reading(place), opener() as stream:
                stream.read(offset)
                for start in range(0, shape[0], step):
                    rows = min(step, shape[0] - start)
                    content = stream.read(rows * row_bytes)
                    if len(content) < rows * row_bytes:
                        raise InputError.at(place, "it is cut short", "Save or copy it again")
                    flat = np.frombuffer(content, dtype)
                    yield flat.reshape((rows, *shape[1:]), order="F" if fortran_order else "C")
                stream.read(1)  # Reaching the end makes the stream compare its checksum.

        return cls(place, shape, dtype, blocks)

    def whole(self) -> Array:
        check_cells(self.place, math.prod(self.shape))
        return np.concatenate(list(self.blocks()))


class ArrayFeatures:
    """Concatenated arrays as features.

    Images and volumes of pixels get their channels first. Rows, series, other volumes and ids keep
    their shape, and whole numbers stay whole.
    """

    def __init__(
        self,
        parts: Sequence[LazyArray],
        settings: DataSettings,
        digest: Callable[[], str] | None = None,
        *,
        floats_are_inputs: bool = False,
        are_images: bool = False,
        axis: int | Literal["unknown"] | None = "unknown",
    ) -> None:
        """Take the arrays, with `are_images` and the channels' `axis` if the source knows them.

        Otherwise the spec or the test records tell.
        """
        self._floats_are_inputs = floats_are_inputs
        self._parts, self._settings, self._digest = parts, settings, digest
        self._place, self.shape = parts[0].place, record_shape(parts)
        self.is_rows = len(self.shape) < 2
        self.used_keys = frozenset({"standardize"}) if self.is_rows else PIXEL_KEYS | {"images"}
        self._axis = axis
        self._are_images = settings.images
        if settings.images is None and (are_images or settings.asks_for_pixels):
            self._are_images = True

    def key(self, records: Ints, is_test: Bools) -> str | None:
        if self.is_rows or not self._digest:
            return None
        return digest_of(self._digest(), records, is_test, self._are_images, self._axis)

    def decode(
        self, records: Ints, is_test: Bools, store: Store, notes: list[str]
    ) -> Iterator[Array]:
        if self.is_rows:
            yield self._table(records, is_test, notes)
        elif self._holds_images(records[is_test], notes):
            yield from self._images(records, is_test, notes)
        else:
            dtype, largest = self._own_type(), 0.0
            for block in self._finite(records):
                largest = max(largest, float(block.max()), -float(block.min()))
                yield block.astype(dtype)
            if dtype == np.float32 and largest > _LARGE_INPUT:
                notes.append(f"{_LARGE_NOTE} scale them, or set model.normalize.")

    def _own_type(self) -> np.dtype[Any]:
        """Return float32, or else a signed type, since unsigned features are taken for pixels."""
        types = [part.dtype for part in self._parts]
        if any(dtype.kind not in "iu" for dtype in types):
            return np.dtype(np.float32)
        widest = max(dtype.itemsize * (2 if dtype.kind == "u" else 1) for dtype in types)
        return np.dtype(f"i{min(widest, 8)}")

    def _holds_images(self, test: Ints, notes: list[str]) -> bool:
        if self._are_images is not None:
            return self._are_images
        sample = test[: min(_SAMPLE_RECORDS, max(2, _BLOCK_BYTES // math.prod(self.shape)))]
        return look_like_images(np.concatenate(list(self._finite(sample))), notes)

    def _images(self, records: Ints, is_test: Bools, notes: list[str]) -> Iterator[Array]:
        side, channels = self._settings.image_size, self._settings.channels
        axis = channel_axis(self.shape) if self._axis == "unknown" else self._axis
        size = channels_first(np.empty((0, *self.shape)), axis).shape[2:]
        if len(size) > 3:
            cause = f"its records have shape {self.shape}, which is no image and no volume"
            raise InputError.at(self._place, cause, "Set data.images = false")
        check_pixels(self._place, *size[-2:])
        size = (side,) * len(size) if side else size
        check_decoded_size(len(records), math.prod(size))
        test, window = self._finite(records[is_test]), self._settings.window
        scale = PixelScale.of(test, window, floats_are_inputs=self._floats_are_inputs)
        strays = 0
        for block in self._finite(records):
            images, changed = scale.convert(channels_first(block, axis))
            strays += changed
            if not side and not channels:
                yield images
                continue
            for image in images:
                yield with_channels(resized(image, size), channels or len(image))[None]
        notes += _scale_notes(scale, strays)

    def _finite(self, records: Ints) -> Iterator[Array]:
        seen = 0
        for block in chosen(self._parts, records):
            if block.dtype.kind == "f":
                self._check_finite(block, records[seen:])
            seen += len(block)
            yield block

    def _table(self, records: Ints, is_test: Bools, notes: list[str]) -> Array:
        check_cells(self._place, len(records) * math.prod(self.shape))
        blocks = chosen(self._parts, records)
        rows = np.concatenate([block.reshape(len(block), -1) for block in blocks])
        if self._settings.standardize:
            self._check_finite(np.where(np.isnan(rows), 0, rows), records)
            columns = (standardized(column.astype(float), is_test) for column in rows.T)
            return np.column_stack([own.astype(np.float32) for own in chain(*columns)])
        if self._settings.keep_gaps:
            rows = np.hstack([np.where(np.isnan(rows), 0, rows), np.isnan(rows)])
        self._check_finite(rows, records, ", or set data.standardize = true to fill in NaNs")
        rows = rows.astype(self._own_type())
        if max(float(rows.max()), -float(rows.min())) > _LARGE_INPUT:
            notes.append(f"{_LARGE_NOTE} set data.standardize = true.")
        return rows

    def _check_finite(self, block: Array, records: Ints, alternative: str = "") -> None:
        fits = (np.abs(block.reshape(len(block), -1)) <= np.finfo(np.float32).max).all(axis=1)
        if not fits.all():
            cause = f"record {records[fits.argmin()]} holds a NaN or an infinity"
            raise InputError.at(self._place, cause, f"Mend or remove such records{alternative}")


def further_input(parts: Sequence[LazyArray], settings: DataSettings) -> ArrayFeatures:
    """Return a further input of the model, to which the keys for pixels do not apply."""
    plain = settings.model_copy(update=dict.fromkeys([*PIXEL_KEYS, "images"]))
    return ArrayFeatures(parts, plain, floats_are_inputs=True)


def record_shape(parts: Sequence[LazyArray]) -> tuple[int, ...]:
    """Return the shape of a record, which all the parts have to share."""
    shape = parts[0].shape[1:]
    for part in parts:
        if part.shape[1:] != shape:
            cause = f"its records have shape {part.shape[1:]}, and the others {shape}"
            raise InputError.at(part.place, cause, "Save all records in one shape")
    return shape


def chosen(parts: Sequence[LazyArray], records: Ints) -> Iterator[Array]:
    """Yield these records of the joined parts in blocks, reading only the parts needed."""
    end = 0
    for part in parts:
        start, end = end, end + part.shape[0]
        if part.dtype.kind not in "buif":
            cause = f"it holds values of type {part.dtype}, which are not real numbers"
            raise InputError.at(part.place, cause, "Save the records as numbers")
        for block in part.blocks() if np.ptp(np.searchsorted(records, [start, end])) else ():
            first, last = np.searchsorted(records, [start, start + len(block)])
            if last > first:
                yield block[records[first:last] - start]
            start += len(block)


def _scale_notes(scale: PixelScale, strays: int) -> list[str]:
    notes = dim_images_note(scale.largest) if scale.dtype is np.uint16 and not scale.window else []
    if scale.dtype is np.float32 and scale.largest > _LARGE_INPUT:
        notes.append(
            "The pixels are used as they are, and some are large. Unless your model expects "
            "them so, set data.window to the values of black and white."
        )
    if strays:
        notes.append(
            f"The test images have whole pixels of {8 * np.dtype(scale.dtype).itemsize} bits, and "
            f"other values in {plural(strays, 'image')} were clipped or rounded to fit. Set "
            "data.window to choose the values of black and white."
        )
    return notes


def read_digits(settings: DataSettings) -> Catalogue:
    """Read the 1,797 handwritten digits that come with scikit-learn, whose white is 16."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    features = ArrayFeatures([LazyArray.of("digits", images)], settings, are_images=True)
    return Catalogue("scikit-learn's digits", features, name_values(digits.target))
