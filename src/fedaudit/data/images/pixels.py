"""One image as an array of (channels, height, width): its size, channels and window."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fedaudit.support.arrays import Array

_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_WHITE = np.iinfo(np.uint16).max


@dataclass(frozen=True)
class OpenImage:
    """An image file whose header has been read. A plain image is a volume of one slice."""

    depth: int
    slice_at: Callable[[int], Array]
    """Decodes one slice, as uint8 or uint16 of shape (channels, height, width)."""
    patient: str = ""
    """The patient's id, if the file has one."""


def resized(image: Array, height: int, width: int) -> Array:
    if image.shape[1:] == (height, width):
        return image
    planes = [
        Image.fromarray(plane.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR)
        for plane in image
    ]
    return _as_type(np.stack([np.asarray(plane) for plane in planes]), image)


def with_channels(image: Array, channels: int) -> Array:
    """Convert between grey and colour. A fourth channel is transparency, and is dropped."""
    if len(image) == channels:
        return image
    if len(image) < 3:
        return np.repeat(image[:1], channels, axis=0)
    if channels == 3:
        return image[:3]
    return _as_type(np.tensordot(_LUMA, image[:3], axes=1)[None], image)


def windowed(values: Array, window: list[float] | None) -> Array:
    """Map the window, or else the image's own range, to 16-bit pixels from black to white."""
    values = values.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = window or ((finite.min(), finite.max()) if finite.size else (0, 0))
    shares = np.nan_to_num((values - low) / ((high - low) or 1))
    pixels: Array = np.rint(np.clip(shares, 0, 1) * _WHITE).astype(np.uint16)
    return pixels


def dim_images_note(brightest: float) -> list[str]:
    if brightest >= 1 << 14:
        return []
    return [
        "The 16-bit images use under a quarter of their range, so the model sees them nearly "
        "black. Set data.window to the values of black and white, such as [0, 4095]."
    ]


def _as_type(values: Array, like: Array) -> Array:
    return (values if like.dtype.kind == "f" else np.rint(values)).astype(like.dtype)
