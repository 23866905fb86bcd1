"""Records that come as arrays, read block by block so that no file has to fit in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any, Self

import numpy as np

from fedaudit.data.images.pixels import dim_images_note, resized, windowed, with_channels
from fedaudit.data.limits import MAX_UNPACKED_BYTES, check_bytes, check_cells, check_pixels
from fedaudit.data.naming import Named, name_values
from fedaudit.data.settings import PIXEL_KEYS, DataSettings
from fedaudit.data.sources.catalogue import Catalogue
from fedaudit.data.sources.tree import reading
from fedaudit.data.store import Store, check_decoded_size, digest_of
from fedaudit.data.tables.encoding import standardized
from fedaudit.support.arrays import Array, Bools, Ints
from fedaudit.support.errors import InputError

_BLOCK_BYTES = 4 << 20
_MOST_COLOUR_CHANNELS = 4
_LARGE_INPUT = 100


@dataclass(frozen=True)
class LazyArray:
    """An array that is read in blocks of rows when it is needed."""

    place: str
    shape: tuple[int, ...]
    blocks: Callable[[], Iterator[Array]]

    @classmethod
    def of(cls, place: str, array: Array) -> Self:
        return cls(place, array.shape, lambda: iter([array]))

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
        """The array whose bytes start at `offset` in the stream."""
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

        return cls(place, shape, blocks)

    def whole(self) -> Array:
        check_cells(self.place, math.prod(self.shape))
        return np.concatenate(list(self.blocks()))


class ArrayFeatures:
    """Concatenated arrays as features: table rows, or images with channels first or last."""

    def __init__(
        self,
        parts: Sequence[LazyArray],
        settings: DataSettings,
        digest: Callable[[], str] | None = None,
        *,
        floats_are_inputs: bool = False,
    ) -> None:
        self._floats_are_inputs = floats_are_inputs
        self._parts, self._settings, self._digest = parts, settings, digest
        self._place, self._shape = parts[0].place, parts[0].shape[1:]
        for part in parts:
            if part.shape[1:] != self._shape:
                cause = f"its records have shape {part.shape[1:]}, and the others {self._shape}"
                raise InputError.at(part.place, cause, "Save all records in one shape")
        self.is_images = len(self._shape) > 1
        self.used_keys = PIXEL_KEYS if self.is_images else frozenset({"standardize"})
        if self.is_images:
            self._axes = _channels_first(self._shape, self._place)
            check_pixels(self._place, *self._upright(np.empty((0, *self._shape))).shape[2:])

    def key(self, records: Ints) -> str | None:
        # A standardised table depends on the split as well.
        return digest_of(self._digest(), records) if self._digest and self.is_images else None

    def decode(
        self, records: Ints, is_test: Bools, store: Store, notes: list[str]
    ) -> Iterator[Array]:
        if not self.is_images:
            yield self._table(records, is_test, notes)
            return
        size, channels = self._settings.image_size, self._settings.channels
        check_decoded_size(len(records), size * size if size else 0)
        as_pixels = self._conversion(records, notes)
        for block in self._chosen(records):
            images = as_pixels(self._upright(block))
            if not size and not channels:
                yield images
                continue
            for image in images:
                image = resized(image, size, size) if size else image
                yield with_channels(image, channels or len(image))[None]

    def _upright(self, block: Array) -> Array:
        return (block[:, None] if block.ndim == 3 else block).transpose(self._axes)

    def _chosen(self, records: Ints) -> Iterator[Array]:
        start = 0
        for part in self._parts:
            for block in part.blocks():
                if block.dtype.kind not in "buif":
                    cause = f"it holds values of type {block.dtype}, which are not real numbers"
                    raise InputError.at(part.place, cause, "Save the records as numbers")
                first, last = np.searchsorted(records, [start, start + len(block)])
                if last > first:
                    yield block[records[first:last] - start]
                start += len(block)

    def _table(self, records: Ints, is_test: Bools, notes: list[str]) -> Array:
        check_cells(self._place, len(records) * math.prod(self._shape))
        rows = np.concatenate([block.reshape(len(block), -1) for block in self._chosen(records)])
        if self._settings.standardize:
            self._check_finite(np.where(np.isnan(rows), 0, rows), records)
            return np.hstack([standardized(column.astype(float), is_test) for column in rows.T])
        self._check_finite(rows, records, ", or set data.standardize = true to fill in NaNs")
        rows = rows.astype(np.float32)
        if np.abs(rows).max() > _LARGE_INPUT:
            notes.append(
                "The features are used as they are, and some are large. A model that learns little "
                "from them also leaks little: unless yours expects them so, set "
                "data.standardize = true."
            )
        return rows

    def _check_finite(self, block: Array, records: Ints, alternative: str = "") -> None:
        fits = (np.abs(block.reshape(len(block), -1)) <= np.finfo(np.float32).max).all(axis=1)
        if not fits.all():
            cause = f"record {records[fits.argmin()]} holds a NaN or an infinity"
            raise InputError.at(self._place, cause, f"Mend or remove such records{alternative}")

    def _conversion(self, records: Ints, notes: list[str]) -> Callable[[Array], Array]:
        """Whole numbers are pixels of 8 or 16 bits. Other numbers are a model's inputs already."""
        low, high, is_whole, seen = 0.0, 0.0, True, 0
        types = set()
        for block in self._chosen(records):
            if block.dtype.kind == "f":
                self._check_finite(block, records[seen:])
                is_whole &= not self._floats_are_inputs and bool((block == np.rint(block)).all())
            low, high = min(low, float(block.min())), max(high, float(block.max()))
            types.add(block.dtype)
            seen += len(block)
        if types == {np.dtype(np.uint8)} and high > 1:
            return lambda block: block
        if window := self._settings.window:
            return lambda block: windowed(block, window)
        dtype: type[np.generic] = np.float32
        if is_whole and low >= 0 and 1 < high < 1 << 16:
            dtype = np.uint8 if high < 1 << 8 else np.uint16
        if dtype is np.uint16:
            notes.extend(dim_images_note(high))
        elif dtype is np.float32 and max(high, -low) > _LARGE_INPUT:
            notes.append(
                "The pixels are used as they are, and some are large. Unless your model expects "
                "them so, set data.window to the values of black and white."
            )
        return lambda block: block.astype(dtype)


def read_digits(settings: DataSettings) -> Catalogue:
    """The 1,797 handwritten digits that come with scikit-learn, whose white is 16."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    features = ArrayFeatures([LazyArray.of("digits", images)], settings)
    return Catalogue("scikit-learn's digits", features, name_values(digits.target))


def _channels_first(shape: tuple[int, ...], place: str) -> tuple[int, ...]:
    if len(shape) == 2:
        return (0, 1, 2, 3)
    if len(shape) == 3:
        first, middle, last = shape
        if (first <= _MOST_COLOUR_CHANNELS) != (last <= _MOST_COLOUR_CHANNELS):
            return (0, 1, 2, 3) if first < last else (0, 3, 1, 2)
        if (first == middle) != (middle == last):
            return (0, 1, 2, 3) if middle == last else (0, 3, 1, 2)
    raise InputError.at(
        place,
        f"its records have shape {shape}, which is not clearly that of a 2-D image",
        "Save images as (N, H, W), (N, H, W, C) or (N, C, H, W), and slices in place of volumes",
    )


def class_labels(labels: Array, place: str, role: str = "label") -> Array:
    """One value for each record, from a vector, a column or one-hot rows."""
    if labels.dtype.kind not in "buifUS":
        cause = f"it holds values of type {labels.dtype}"
        raise InputError.at(place, cause, "Save the labels as numbers or text")
    if labels.size == len(labels):
        labels = labels.reshape(-1)
    elif labels.ndim == 2 and labels.dtype.kind in "buif" and np.isin(labels, (0, 1)).all():
        if (wrong := np.flatnonzero(labels.sum(axis=1) != 1)).size:
            cause = f"record {wrong[0]} is in no class, or in several"
            raise InputError.at(place, cause, "Give each record exactly one class")
        labels = labels.argmax(axis=1)
    else:
        cause = f"its shape is {labels.shape}, and its rows are not one-hot"
        raise InputError.at(place, cause, "Give each record exactly one class")
    if labels.dtype.kind in "US":
        # Missing values become these words when an array of objects is saved as text.
        is_valid = ~np.isin(
            np.strings.strip(labels), np.array(["", "nan", "<NA>"], labels.dtype.kind)
        )
    else:
        is_valid = np.isfinite(labels) & (labels.dtype.kind != "f" or labels == np.rint(labels))
    if not is_valid.all():
        cause = f"record {is_valid.argmin()} has the {role} {labels[is_valid.argmin()].item()!r}"
        raise InputError.at(place, cause, f"Give each record a {role}: a whole number or a name")
    return labels


def joined_names(parts: Sequence[Array]) -> Named:
    is_text = any(part.dtype.kind in "US" for part in parts)
    if is_text:
        parts = [np.array(named.names)[named.indices] for named in map(name_values, parts)]
    return name_values(np.concatenate(parts))
