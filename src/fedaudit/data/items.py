"""The form of a PyTorch dataset's items, so that a training function gets them back in it.

An audit stores the inputs and the targets in a form of its own, and may change or invent records.
So an item is rebuilt: its outline holds all else that it had, and marks where those two belong.
"""

import base64
import json
from collections import namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image

from fedaudit.support.arrays import Array

Channels = Literal["as stored", "last", "none"]
"""Where an item has the axis that comes first in a stored record."""


@dataclass(frozen=True)
class ValueType:
    """What kind of object holds a value in an item, and what kind of number."""

    holder: Literal["tensor", "array", "python", "pillow"]
    dtype: str

    @classmethod
    def of(cls, value: object, array: Array) -> Self:
        """Return the type of `value`, whose numbers are in `array`."""
        if isinstance(value, torch.Tensor):
            return cls("tensor", str(value.dtype).removeprefix("torch."))
        if isinstance(value, Image.Image):
            return cls("pillow", array.dtype.str)
        dtype = "U" if array.dtype.kind == "U" else array.dtype.str
        return cls("array" if isinstance(value, np.ndarray | np.generic) else "python", dtype)

    def convert(self, batch: Array) -> list[Any]:
        """Return each row of the batch as a value of this type."""
        if self.holder == "tensor":
            return list(torch.from_numpy(batch.copy()).to(getattr(torch, self.dtype)))
        batch = batch.astype(self.dtype, order="C")
        if self.holder == "pillow":
            return [Image.fromarray(row) for row in batch]
        return list(batch.tolist() if self.holder == "python" else batch)


@dataclass(frozen=True)
class InputForm:
    type: ValueType
    channels: Channels
    is_scaled: bool = False
    """Whether the spec changed the values, so that the model's input stands in for the item's."""

    def arrange(self, batch: Any) -> Any:
        """Return a stored batch, as an array or a tensor, with its axes in the item's order."""
        if self.channels == "last":
            return (torch if isinstance(batch, torch.Tensor) else np).moveaxis(batch, 1, -1)
        return batch[:, 0] if self.channels == "none" else batch


@dataclass(frozen=True)
class NumbersForm:
    """A label that holds some columns of the stored targets."""

    type: ValueType
    shape: tuple[int, ...]
    columns: range
    unknown: float = np.nan

    def values(self, targets: Array) -> list[Any]:
        """Return each record's label as its item has it."""
        columns = targets[:, self.columns]
        known = np.where(np.isnan(columns), self.unknown, columns)
        return self.type.convert(known.reshape(len(targets), *self.shape))


@dataclass(frozen=True)
class ClassForm:
    """A label that names a class, for the record or for each of its pixels."""

    type: ValueType
    spellings: Mapping[int, Any]
    """How the items write each stored class: as a number, a name or a one-hot row."""
    axis: int | None = None
    """Where a mask has its planes."""

    def values(self, targets: Array) -> list[Any]:
        """Return each record's label as its item has it."""
        classes = sorted(self.spellings)
        places = np.searchsorted(classes, targets).clip(max=len(classes) - 1)
        batch = np.array([self.spellings[index] for index in classes])[places]
        return self.type.convert(np.moveaxis(batch, -1, 1) if self.axis == 0 else batch)


@dataclass(frozen=True)
class Blank:
    """Stands in an item for its input or label with this number. The inputs come first."""

    number: int


@dataclass(frozen=True)
class ItemForm:
    inputs: tuple[InputForm, ...]
    labels: tuple[NumbersForm | ClassForm, ...]
    outline: bytes
    """The outline of a test record, which a made-up record borrows."""

    def items(
        self, inputs: Sequence[Array], targets: Array, outlines: Sequence[bytes]
    ) -> list[Any]:
        """Rebuild a batch of items from their inputs, stored targets and outlines."""
        columns = [
            form.type.convert(form.arrange(batch))
            for form, batch in zip(self.inputs, inputs, strict=True)
        ]
        columns += [label.values(targets) for label in self.labels]
        parsed = {outline: json.loads(outline) for outline in set(outlines)}
        rows = zip(*columns, strict=True)
        return [_filled(parsed[outline], row) for outline, row in zip(outlines, rows, strict=True)]


def outline_of(item: object) -> bytes:
    """Return an item as JSON, with its blanks marked. An object of an unknown kind becomes text."""
    return json.dumps(_outlined(item), separators=(",", ":")).encode()


def _outlined(value: object) -> list[Any]:
    if isinstance(value, Blank):
        return ["blank", value.number]
    if isinstance(value, Mapping):
        return ["dict", [[_outlined(key), _outlined(part)] for key, part in value.items()]]
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, list(map(_outlined, value)), *getattr(value, "_fields", ())]
    if isinstance(value, torch.Tensor | np.ndarray | np.generic | Image.Image):
        array = numbers_in(value)
        if not array.dtype.hasobject:
            held, content = ValueType.of(value, array), base64.b64encode(array.tobytes()).decode()
            return ["array", content, array.dtype.str, array.shape, held.holder, held.dtype]
        return _outlined(array.tolist())
    return ["plain", value if isinstance(value, str | int | float | None) else str(value)]


def _filled(outline: list[Any], values: Sequence[Any]) -> Any:
    kind, content, *details = outline
    if kind == "blank":
        return values[content]
    if kind == "dict":
        return {_filled(key, values): _filled(part, values) for key, part in content}
    if kind == "array":
        dtype, shape, *held = details
        array = np.frombuffer(base64.b64decode(content), dtype).reshape(1, *shape)
        return ValueType(*held).convert(array)[0]
    if kind == "plain":
        return content
    parts = [_filled(part, values) for part in content]
    if details:
        return _named_tuple(*details)(*parts)
    return parts if kind == "list" else tuple(parts)


@cache
def _named_tuple(*fields: str) -> Any:
    return namedtuple("Item", fields)


def numbers_in(value: object) -> Array:
    """Return a tensor, a Pillow image or anything else that NumPy reads as an array."""
    if isinstance(value, torch.Tensor):
        is_narrow = value.is_floating_point() and value.element_size() < 4
        return (value.float() if is_narrow else value).numpy(force=True)
    return np.array(value)
