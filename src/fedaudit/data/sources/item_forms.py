"""Working out an `ItemForm`, by comparing a PyTorch dataset's items with the stored records."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.images.pixels import resized_mask
from fedaudit.data.images.raster import COLOURED
from fedaudit.data.items import Channels, ClassForm, InputForm, NumbersForm, ValueType
from fedaudit.support.arrays import Array


def input_form(
    held: ValueType, given: tuple[int, ...], stored: Array, axis: int | None, is_changed: bool
) -> InputForm:
    """Return the form of one input.

    Args:
        held: Its type in the items.
        given: Its shape in the items.
        stored: The stored records of this input.
        axis: Where the items have their channels, if they are images.
        is_changed: Whether the spec has changed its values, as by a window.
    """
    channels: Channels = "as stored"
    if held.holder == "pillow":
        layout: Channels = "none" if stored.shape[1] == 1 else "last"
        return InputForm(replace(held, dtype=stored.dtype.str), layout)
    if stored.ndim - 1 > len(given) and stored.shape[1] == 1:
        channels = "none"
    elif axis == -1 and stored.shape[1:] != given:
        channels = "last"
    return InputForm(replace(held, dtype="float32") if is_changed else held, channels, is_changed)


def numbers_forms(labels: Iterable[tuple[ValueType, Array]]) -> Iterator[NumbersForm]:
    """Yield the form of each label of a regression or a multi-label task, given its values."""
    start = 0
    for held, values in labels:
        columns = range(start, start := start + values[0].size)
        is_minus_one = values.dtype.kind != "f" or not np.isnan(values).any()
        yield NumbersForm(held, values.shape[1:], columns, -1 if is_minus_one else np.nan)


def class_form(held: ValueType, values: Array, dataset: Dataset) -> ClassForm:
    """Return the form of a class label, given its value for each record of the data set."""
    spellings: dict[int, Any] = {}
    for index, name in enumerate(dataset.class_names):
        # A listed class that no record has can still be given to a made-up record.
        with suppress(ValueError, IndexError):
            if values[0].size > 1:
                spellings[index] = np.eye(values[0].size)[int(name)].reshape(values.shape[1:])
            else:
                value = name if values.dtype.kind == "U" else float(name)
                spellings[index] = np.full(values.shape[1:], value)
    classes, first = np.unique(dataset.labels, return_index=True)
    spellings |= dict(zip(classes.tolist(), values[first], strict=True))
    return ClassForm(held, {index: value.tolist() for index, value in spellings.items()})


def mask_form(
    held: ValueType, masks: Iterable[Array], axis: int | None, stored: Sequence[Array] | Array
) -> ClassForm:
    """Return the form of a mask, given each record's mask as its item has it and as stored."""
    spellings: dict[int, Any] = {}
    for mask, classes in zip(masks, stored, strict=True):
        for index in set(np.unique(classes).tolist()) - spellings.keys():
            planes = mask[None] if axis is None else np.moveaxis(mask, axis, 0)
            if planes.shape[1:] != classes.shape:
                planes = np.stack([resized_mask(plane, classes.shape) for plane in planes])
            cells, counts = np.unique(planes[:, classes == index], axis=1, return_counts=True)
            commonest = cells[:, counts.argmax()]
            spellings[index] = (commonest[0] if axis is None else commonest).tolist()
    if held.holder != "pillow":
        return ClassForm(held, spellings, axis)
    if max(spellings.values()) < COLOURED:
        dtype = "uint8" if max(spellings.values()) < 256 else "int32"
        return ClassForm(replace(held, dtype=dtype), spellings)
    colours = {
        index: list((value ^ COLOURED).to_bytes(3)) if value >= COLOURED else [value] * 3
        for index, value in spellings.items()
    }
    return ClassForm(replace(held, dtype="uint8"), colours, -1)
