"""Turning the values in masks, such as 0 and 255 or colours, into the indices of classes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fedaudit.data.images.raster import COLOURED
from fedaudit.data.naming import fold, listing
from fedaudit.data.settings import DataSettings
from fedaudit.support.arrays import Array, Bools
from fedaudit.support.errors import InputError

MAX_MASK_CLASSES = 200

_BLOCK_VALUES = 4 << 20
_LIKELY_SOFT = 16
_WHITE = 255
_LOWEST_GREY = 20
"""Values that stay below this, and then rise by one, are indices and no shades of grey."""
_NO_CLASS = ("ignore", "ignored", "void", "unlabeled", "unlabelled", "unannotated")
_THRESHOLD = "If the masks have soft edges, set data.mask_threshold to where the foreground starts"


def mask_values(values: Array, settings: DataSettings, place: str) -> Array:
    """Return one mask's values as int32, or 0 and 1 under `data.mask_threshold`."""
    if settings.mask_threshold is not None:
        return (values >= settings.mask_threshold).astype(np.int32)
    # NIfTI's scaling leaves a whole number a little off.
    whole = np.rint(values) if values.dtype.kind == "f" else values
    if not (np.abs(values.astype(np.float64) - whole) < 0.01).all() or whole.max() >= 1 << 31:
        raise InputError.at(place, "a mask holds values that are not classes", _THRESHOLD)
    return whole.astype(np.int32)


@dataclass(frozen=True, eq=False)
class MaskClasses:
    """The classes of a data set's masks. The first is the background."""

    index_of: Mapping[int, int]
    """The class of each value. A pixel that is not annotated has the index after the last."""
    names: tuple[str, ...]
    is_fitted: bool
    """Whether the test records and the spec alone would have given other classes."""

    def indices(self, masks: Array) -> Iterator[Array]:
        """Yield the masks in blocks, with each value replaced by its class's index."""
        values, indices = np.array(sorted(self.index_of.items())).T
        for rows in _blocks(masks):
            yield indices[np.searchsorted(values, masks[rows])].astype(np.uint8)


def mask_classes(
    masks: Array,
    is_test: Bools,
    settings: DataSettings,
    titles: Mapping[int, str],
    notes: list[str],
) -> MaskClasses:
    """Find the classes in masks from `mask_values`.

    Args:
        masks: One for each record.
        is_test: For each record.
        settings: Gives `classes` and `ignore_label`.
        titles: The names that the source gives to values.
        notes: Warnings are added to it.
    """
    held: list[frozenset[int]] = []
    found: set[int] = set()
    for mask in masks:
        held.append(frozenset(np.unique(mask).tolist()))
        found |= held[-1]
        if len(found) > MAX_MASK_CLASSES:
            cause = f"the masks hold more than {MAX_MASK_CLASSES} different values"
            raise InputError.at("data.source", cause, _THRESHOLD)
    declared = {value for value, title in titles.items() if value and fold(title) in _NO_CLASS}
    declared |= set() if settings.ignore_label is None else {_value(str(settings.ignore_label))}
    if settings.classes:
        values = _listed_values(list(map(str, settings.classes)), found - declared, titles)
        index_of, is_fitted = {value: index for index, value in enumerate(values)}, False
    else:
        index_of = _found_classes(set(held), declared, titles)
        is_fitted = index_of != _found_classes(set(compress(held, is_test)), declared, titles)
        notes += _notes(index_of, found - declared)
    first_values = {index: value for value, index in reversed(index_of.items())}
    names = tuple(
        titles.get(value) or _spelling(value) for _, value in sorted(first_values.items())
    )
    if len(names) < 2:
        cause = f"every pixel of every mask is {listing(names) or 'left unannotated'}"
        raise InputError.at("data.source", cause, "Mark a structure, or raise data.slices")
    return MaskClasses(dict.fromkeys(found, len(names)) | index_of, names, is_fitted)


def _found_classes(
    masks: set[frozenset[int]], unannotated: set[int], titles: Mapping[int, str]
) -> dict[int, int]:
    """Return the class of each value that is one, given the values that each mask holds."""
    values = set[int]().union(*masks) - unannotated
    unnamed = values - titles.keys()
    if values == {0, 1, _WHITE} and _WHITE in unnamed and not any({1, _WHITE} <= m for m in masks):
        return {0: 0, 1: 1, _WHITE: 1}
    # PyTorch marks such pixels with -100 or -1, and Pascal VOC and Cityscapes with 255.
    marks = unnamed & {-100, -1, _WHITE}
    rest = values - marks
    if len(rest) > 1 and min(rest) == 0 and max(rest) < _LOWEST_GREY + len(rest):
        values = rest
    return {value: index for index, value in enumerate(sorted(values))}


def _notes(index_of: Mapping[int, int], found: set[int]) -> Iterator[str]:
    remedy = "If that is wrong, list the classes in data.classes."
    if marks := sorted(found - index_of.keys()):
        yield f"In the masks, {listing(marks)} is taken to mean not annotated. {remedy}"
    if len(set(index_of.values())) < len(index_of):
        yield f"Some masks mark the structure with 1 and others with 255: one class. {remedy}"
    if len(index_of) > _LIKELY_SOFT and _WHITE in index_of:
        yield f"The masks hold {len(index_of)} values, each a class. {_THRESHOLD}."


def _listed_values(listed: list[str], found: set[int], titles: Mapping[int, str]) -> list[int]:
    by_title = {fold(title): value for value, title in titles.items()}
    try:
        values = [
            by_title[name] if name in by_title else _value(name) for name in map(fold, listed)
        ]
    except ValueError:
        cause = "it lists something that is no value of a mask"
        raise InputError.at(
            "data.classes", cause, 'List numbers, or colours as "#ff0000"'
        ) from None
    if lacking := [_spelling(value) for value in sorted(found - set(values))]:
        cause = f"it lacks {listing(lacking)}, which the masks hold"
        remedy = "List every value, with the background first, or name one in data.ignore_label"
        raise InputError.at("data.classes", cause, remedy)
    if len(set(values)) < len(values) or len(values) > MAX_MASK_CLASSES:
        cause = f"it lists a value twice, or more than {MAX_MASK_CLASSES}"
        raise InputError.at("data.classes", cause, "List each value of the masks once")
    return values


def _spelling(value: int) -> str:
    return f"#{value ^ COLOURED:06x}" if value >> 24 == 1 else str(value)


def _value(spelling: str) -> int:
    return COLOURED | int(spelling[1:], 16) if spelling.startswith("#") else int(spelling)


def _blocks(masks: Array) -> Iterator[slice]:
    step = max(1, _BLOCK_VALUES // masks[0].size)
    return (slice(start, start + step) for start in range(0, len(masks), step))
