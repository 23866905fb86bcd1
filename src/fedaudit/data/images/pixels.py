"""An image as an array of (channels, height, width), or a volume with a depth before its height."""

from collections.abc import Callable, Sequence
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
    """Decodes one slice, of shape (channels, height, width). Unsigned numbers are pixels, and
    floats are measurements that still need a window, with NaN where nothing was measured."""
    is_inverted: bool = False
    """Whether the lowest value is white."""
    orientation: object = None
    """How the file's axes were turned, if they were."""

    def pixels(self, values: Array, window: Sequence[float] | None) -> Array:
        """Turn one of its slices, or a stack of them, into pixels of 8 or 16 bits."""
        if values.dtype.kind != "f":
            return ~values if self.is_inverted else values
        pixels = np.stack([windowed(channel, window) for channel in values])
        return np.where(np.isnan(values), 0, ~pixels) if self.is_inverted else pixels


def resized(image: Array, size: tuple[int, ...]) -> Array:
    """Scale an image or a volume by linear interpolation, averaging where it shrinks."""
    if image.shape[1:] == size:
        return image
    planes = _resized_planes(image.reshape(-1, *image.shape[-2:]), *size[-2:])
    if len(size) == 3:
        columns = planes.reshape(*image.shape[:2], -1)
        planes = _resized_planes(columns, size[0], columns.shape[2])
    return _as_type(planes.reshape(-1, *size), image)


def resized_mask(mask: Array, size: tuple[int, ...]) -> Array:
    """Scale a mask on the grid that `resized` uses. Each pixel takes its nearest one's class."""
    nearest = [
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(mask.shape, size, strict=True)
    ]
    return mask[np.ix_(*nearest)]


def _resized_planes(planes: Array, height: int, width: int) -> Array:
    images = (Image.fromarray(plane.astype(np.float32)) for plane in planes)
    scaled = (image.resize((width, height), Image.Resampling.BILINEAR) for image in images)
    return np.stack([np.asarray(image) for image in scaled])


def with_channels(image: Array, channels: int) -> Array:
    """Convert between grey and colour. A fourth channel is transparency, and is dropped."""
    if len(image) == channels:
        return image
    if len(image) < 3:
        return np.repeat(image[:1], channels, axis=0)
    if channels == 3:
        return image[:3]
    return _as_type(np.tensordot(_LUMA, image[:3], axes=1)[None], image)


def windowed(values: Array, window: Sequence[float] | None) -> Array:
    """Map the window, or else the values' own range, to 16-bit pixels from black to white."""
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
