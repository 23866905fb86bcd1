"""A user's images, labels, hashes and settings, checked and put into the form that `Cloak` uses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from fedaudit.data.phash import Hashes
from fedaudit.defenses.augmixcloak.settings import CloakSettings
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.errors import Fault, InputError, suggest

CHANNELS = (1, 3)
_MOST_CLASSES = 100_000
_ROUNDING = 1e-3


def as_array(values: Any, place: str) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return np.asarray((values.float() if values.dtype == torch.bfloat16 else values).numpy())
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError.at(place, "its items differ in shape", "Give one array") from None


def channels_first(images: Array) -> Array:
    """Return a writable (N, C, H, W) view of a batch in any of the usual layouts."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4 and images.shape[1] in CHANNELS:
        return images
    if images.ndim == 4 and images.shape[3] in CHANNELS:
        return images.transpose(0, 3, 1, 2)
    raise InputError.at(
        "images",
        f"an array of shape {images.shape} is not a batch of grey or colour images",
        "Give (N, H, W), or (N, C, H, W) or (N, H, W, C) with 1 or 3 channels",
    )


def require_pixels(images: Array) -> None:
    """Refuse what cannot be hashed as the training images were, as the gate would never fire."""
    remedy = "Give uint8, uint16, or fractions from 0 to 1, and normalise inside the model"
    if 0 in images.shape[1:]:
        raise InputError.at("images", "they have no pixels", remedy)
    if images.dtype in (np.uint8, np.uint16):
        return
    if images.dtype.kind != "f":
        raise InputError.at("images", f"the pixels are of type {images.dtype}", remedy)
    if images.size and not -_ROUNDING <= images.min() <= images.max() <= 1 + _ROUNDING:
        cause = f"the pixels range from {images.min():g} to {images.max():g}"
        raise InputError.at("images", cause, remedy)


def class_indices(labels: Any, count: int, num_classes: int | None) -> tuple[Ints, int]:
    """Return a class index for each of `count` images, and the number of classes."""
    values = as_array(labels, "labels")
    if values.ndim == 2 and len(values) == count:
        is_one_hot = values.shape[1] > 1 and ((values != 0).sum(axis=1) == 1).all()
        values = values.argmax(axis=1) if is_one_hot else values.squeeze().reshape(-1)
    if values.shape != (count,) or not count:
        cause = f"there are {values.size:,} for {count:,} images"
        raise InputError.at("labels", cause, "Give at least one image, and a label for each")
    if num_classes is None:
        names, indices = np.unique(values, return_inverse=True)
        return indices, len(names)
    if not (isinstance(num_classes, int | np.integer) and 1 <= num_classes <= _MOST_CLASSES):
        raise InputError.at("num_classes", f"it is {num_classes!r}", "Give the number of classes")
    if not np.isin(values, np.arange(num_classes)).all():
        cause = f"some are not whole numbers from 0 to {num_classes - 1}"
        raise InputError.at("labels", cause, "Give class indices, or leave num_classes out")
    return values.astype(np.int64), int(num_classes)


def as_hashes(values: Any) -> Hashes:
    if isinstance(values, list | tuple) and all(
        isinstance(value, int) and 0 <= value < 1 << 64 for value in values
    ):
        return np.array(values, dtype=np.uint64)
    hashes = as_array(values, "hashes")
    if hashes.dtype != np.uint64 or hashes.ndim != 1:
        raise InputError.at(
            "hashes",
            f"an array of type {hashes.dtype} and shape {hashes.shape} is not a hash list",
            "Give a neighbour's `cloak.hashes`, or the file from its `save_hashes`",
        )
    return hashes


def as_settings(values: Mapping[str, Any]) -> CloakSettings:
    plain = {key: list(item) if isinstance(item, tuple) else item for key, item in values.items()}
    try:
        return CloakSettings.model_validate(plain)
    except ValidationError as error:
        raise InputError(*map(_fault, error.errors())) from None


def _fault(error: Mapping[str, Any]) -> Fault:
    place = str(error["loc"][0]) if error["loc"] else "settings"
    if error["type"] == "extra_forbidden":
        return Fault(place, "there is no such setting", suggest(place, CloakSettings.model_fields))
    if error["type"] == "value_error":
        return Fault(place, *str(error["ctx"]["error"]).rsplit(". ", 1))
    return Fault(place, f"{error['input']!r} is not allowed", error["msg"])
