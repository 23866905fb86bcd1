"""Targets that come as arrays, read as the task asks: classes, flags, numbers or masks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedaudit.data.dataset import TargetKind
from fedaudit.data.images.arrays import MOST_COLOUR_CHANNELS
from fedaudit.data.images.masks import MAX_MASK_CLASSES, mask_values
from fedaudit.data.images.pixels import resized_mask
from fedaudit.data.limits import MAX_CLASSES
from fedaudit.data.naming import Named, name_values, plural
from fedaudit.data.settings import LABEL_GAP_KEYS, DataSettings
from fedaudit.data.sources.arrays import ArrayFeatures, LazyArray, chosen, record_shape
from fedaudit.data.store import digest_of
from fedaudit.data.targets import Targets
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.errors import InputError

_UNCERTAIN = {"yes": 1, "no": 0, "unknown": np.nan}


def used_keys(reads: TargetKind) -> frozenset[str]:
    """Return the keys of `[data]` that a source of named arrays reads."""
    further = {"mask": {"mask"}, "flags": LABEL_GAP_KEYS}.get(reads, ())
    return frozenset({"label", "features", *further})


def read_array_labels(
    arrays: Mapping[str, Sequence[tuple[Array, str]]],
    settings: DataSettings,
    reads: TargetKind,
    notes: list[str],
) -> tuple[Named, Targets | None]:
    """Return the classes, or else the strata and the targets.

    Args:
        arrays: For each label's name, the values of each part of the data, and their place.
        settings: Its `classes` name the columns of flags.
        reads: What the task needs.
        notes: Warnings are added to it.
    """
    if reads not in ("flags", "numbers"):
        if len(arrays) > 1:
            cause = f"it names {len(arrays)} arrays, and in this task a record has one class"
            remedy = 'Name one, or set task.name to "multi-label" or "regression"'
            raise InputError.at("data.label", cause, remedy)
        (parts,) = arrays.values()
        return joined_names([class_labels(*part) for part in parts]), None
    columns, names = [], []
    for name, parts in arrays.items():
        blocks = [_columns(values, place, settings, reads) for values, place in parts]
        if len(widths := {block.shape[1] for block in blocks}) > 1:
            cause = "its parts have different numbers of targets"
            raise InputError.at(parts[0][1], cause, "Give every record the same targets")
        columns.append(np.concatenate(blocks))
        names += [name] if widths == {1} else [f"{name}[{n}]" for n in range(max(widths))]
    if settings.classes and reads == "flags":
        if len(settings.classes) != len(names):
            cause = f"it has {len(settings.classes)} names, for {plural(len(names), 'label')}"
            raise InputError.at("data.classes", cause, "Name each column of the labels, in order")
        names = list(map(str, settings.classes))
    targets = Targets(np.hstack(columns), tuple(names))
    if blank := int(np.isnan(targets.values).sum()):
        notes.append(f"{plural(blank, 'blank label')}: left out of the loss and of the figures.")
    return targets.strata(), targets


def _columns(values: Array, place: str, settings: DataSettings, reads: TargetKind) -> Array:
    if values.dtype.kind not in "buif":
        cause = f"it holds values of type {values.dtype}, and this task predicts numbers"
        raise InputError.at(place, cause, "Save a column of numbers for each target")
    if sum(side > 1 for side in values.shape[1:]) > 1 or values[0].size > MAX_CLASSES:
        cause = (
            f"its shape is {values.shape}, and not one row of up to {MAX_CLASSES:,} targets each"
        )
        raise InputError.at(place, cause, 'If it holds masks, set task.name = "segmentation"')
    columns = values.reshape(len(values), -1).astype(np.float64)
    if reads == "flags":
        if (blank := str(settings.blank_labels)) in ("0", "1"):
            columns[np.isnan(columns)] = int(blank)
        if settings.uncertain_labels:
            columns[columns == -1] = _UNCERTAIN[settings.uncertain_labels]
        is_valid = np.isin(columns, (0, 1)) | np.isnan(columns)
        remedy = "Write 1 or 0, or NaN for unknown. Say in data.uncertain_labels what -1 means"
    else:
        is_valid = np.abs(columns) <= np.finfo(np.float32).max
        remedy = "Give each record a finite number"
    if not is_valid.all():
        record, column = np.argwhere(~is_valid)[0]
        cause = f"record {record} has the label {columns[record, column]:g}"
        raise InputError.at(place, cause, remedy)
    return columns.astype(np.float32)


def class_labels(labels: Array, place: str, role: str = "label") -> Array:
    """Return one value for each record, from a vector, a column or one-hot rows."""
    if labels.dtype.kind not in "buifUS":
        cause = f"it holds values of type {labels.dtype}"
        raise InputError.at(place, cause, "Save the labels as numbers or text")
    if labels.size == len(labels):
        labels = labels.reshape(-1)
    elif labels.ndim == 2 and labels.dtype.kind in "buif" and np.isin(labels, (0, 1)).all():
        if (wrong := np.flatnonzero(labels.sum(axis=1) != 1)).size:
            cause = f"record {wrong[0]} is in no class, or in several"
            remedy = 'Give each record exactly one class, or set task.name = "multi-label"'
            raise InputError.at(place, cause, remedy)
        labels = labels.argmax(axis=1)
    else:
        cause = f"its shape is {labels.shape}, and its rows are not one-hot"
        task = "segmentation" if labels.ndim > 2 else "regression"
        remedy = f'Give each record exactly one class, or set task.name = "{task}"'
        raise InputError.at(place, cause, remedy)
    if labels.dtype.kind in "US":
        # Missing values become these words when an array of objects is saved as text.
        is_valid = ~np.isin(
            np.strings.strip(labels), np.array(["", "nan", "<NA>"], labels.dtype.kind)
        )
    else:
        is_valid = np.isfinite(labels) & (labels.dtype.kind != "f" or labels == np.rint(labels))
    if not is_valid.all():
        cause = f"record {is_valid.argmin()} has the {role} {labels[is_valid.argmin()].item()!r}"
        remedy = f"Give each record a {role}: a whole number or a name"
        if role == "label" and labels.dtype.kind == "f":
            remedy += '. For a measurement, set task.name = "regression"'
        raise InputError.at(place, cause, remedy)
    return labels


def joined_names(parts: Sequence[Array]) -> Named:
    is_text = any(part.dtype.kind in "US" for part in parts)
    if is_text:
        parts = [np.array(named.names)[named.indices] for named in map(name_values, parts)]
    return name_values(np.concatenate(parts))


@dataclass(frozen=True, eq=False)
class ArrayMasks:
    """Concatenated arrays of masks, each of class values or with a plane for each class."""

    parts: Sequence[LazyArray]
    settings: DataSettings
    digest: Callable[[], str] | None
    image_axis: int | None
    """Where the images have their channels, if they have any."""
    axis: int | None
    titles: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def beside(
        cls,
        images: Sequence[LazyArray],
        parts: Sequence[LazyArray],
        settings: DataSettings,
        digest: Callable[[], str] | None = None,
    ) -> "ArrayMasks":
        """Find the sides that the images and the masks share, which tells the channels of both."""
        own, others = record_shape(parts), record_shape(images)
        fits = [
            (image_axis, axis)
            for axis in (None, 0, -1)
            for image_axis in (None, 0, -1)
            if len(sides := _without(own, axis)) in (2, 3)
            and sides == _without(others, image_axis)
            and (axis is None or own[axis] <= MAX_MASK_CLASSES)
            # Images and masks of (1, H, W) are flat, and not volumes of one slice.
            and (len(sides) == 2 or 1 not in sides)
        ]
        if not fits:
            cause = f"its records have shape {own}, which is no mask for images of shape {others}"
            raise InputError.at(parts[0].place, cause, "Give each pixel of an image a class")
        # Colour images with three planes of masks could also be volumes.
        flat = [
            fit for fit in fits if None not in fit and others[fit[0] or 0] <= MOST_COLOUR_CHANNELS
        ]
        return cls(parts, settings, digest, *(flat or fits)[0])

    def images(self, parts: Sequence[LazyArray], *, are_inputs: bool = False) -> ArrayFeatures:
        """Return the images that these masks are `beside`, with their channels first."""
        return ArrayFeatures(
            parts,
            self.settings.model_copy(update={"images": True}),
            self.digest,
            floats_are_inputs=are_inputs,
            axis=self.image_axis,
        )

    def key(self, records: Ints) -> str | None:
        return digest_of(self.digest(), "masks", records) if self.digest else None

    def decode(self, records: Ints, size: tuple[int, ...], notes: list[str]) -> Iterator[Array]:
        place = self.parts[0].place
        for block in chosen(self.parts, records):
            masks = mask_values(block, self.settings, place)
            if self.axis is not None:
                masks = _from_planes(np.moveaxis(masks, self.axis or 1, 1), place)
            if masks.shape[1:] != size:
                masks = np.stack([resized_mask(mask, size) for mask in masks])
            yield masks


def _without(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return shape if axis is None else shape[1:] if axis == 0 else shape[:-1]


def _from_planes(planes: Array, place: str) -> Array:
    """Return the classes from one plane of values, or from a plane each, background first."""
    if planes.shape[1] == 1:
        return planes[:, 0]
    if not ((planes != 0).sum(axis=1) == 1).all():
        cause = f"its masks have {planes.shape[1]} planes, and a pixel is in none or in several"
        raise InputError.at(place, cause, "Give each pixel one class, with 0 for the background")
    classes: Array = (planes != 0).argmax(axis=1).astype(np.int32)
    return classes
