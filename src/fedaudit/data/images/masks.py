"""From the values in masks, such as 0 and 255 or colours, to the indices of classes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fedaudit.data.images.raster import COLOURED
from fedaudit.data.naming import fold, listing
from fedaudit.data.settings import DataSettings
from fedaudit.support.arrays import Array, Bools, Ints
from fedaudit.support.errors import InputError

MAX_MASK_CLASSES = 200

_BLOCK_VALUES = 4 << 20
_LIKELY_SOFT = 16
_THRESHOLD = "If the masks have soft edges, set data.mask_threshold to where the foreground starts"


def mask_values(values: Array, settings: DataSettings, place: str) -> Array:
    """One mask's values as int32, or 0 and 1 under `data.mask_threshold`."""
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

    values: Ints
    names: tuple[str, ...]
    only_in_training: tuple[str, ...]
    """Those that neither the spec lists nor a test record has."""

    def indices(self, masks: Array) -> Iterator[Array]:
        """The masks in blocks, with each value replaced by its class's index."""
        order = np.argsort(self.values)
        for rows in _blocks(masks):
            yield order[np.searchsorted(self.values, masks[rows], sorter=order)].astype(np.uint8)


def mask_classes(
    masks: Array, is_test: Bools, listed: list[str], titles: Mapping[int, str], notes: list[str]
) -> MaskClasses:
    """Find the classes in masks from `mask_values`.

    Args:
        masks: One for each record.
        is_test: For each record.
        listed: The values in `data.classes`, in the order of the model's outputs, if any.
        titles: The names that the source gives to values.
        notes: Warnings are added to it.
    """
    tested: set[int] = set()
    found: set[int] = set()
    for rows in _blocks(masks):
        found.update(np.unique(masks[rows]).tolist())
        tested.update(np.unique(masks[rows][is_test[rows]]).tolist())
        if len(found) > MAX_MASK_CLASSES:
            cause = f"the masks hold more than {MAX_MASK_CLASSES} different values"
            raise InputError.at("data.source", cause, _THRESHOLD)
    values = _listed_values(listed, found, titles) if listed else sorted(found)
    if len(values) < 2:
        cause = f"every pixel of every mask is {_spelling(values[0])}"
        raise InputError.at("data.source", cause, "Mark a structure, or raise data.slices")
    if not listed and len(values) > _LIKELY_SOFT and 255 in values:
        notes.append(f"The masks hold {len(values)} values, each a class. {_THRESHOLD}.")
    elif not listed and values == [0, 1, 255]:
        notes.append(
            "The masks hold 0, 1 and 255, which are three classes. If 1 and 255 mean the same, "
            "set data.mask_threshold = 1."
        )
    names = {value: titles.get(value) or _spelling(value) for value in values}
    unseen = [] if listed else [names[value] for value in values if value not in tested]
    return MaskClasses(np.array(values), tuple(names.values()), tuple(unseen))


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
        raise InputError.at("data.classes", cause, "List every value, with the background first")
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
