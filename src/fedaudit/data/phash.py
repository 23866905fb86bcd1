"""The 64-bit perceptual hash of images, bit for bit as `imagehash.phash` gives it, in batches."""

from functools import cache

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image

from fedaudit.support.arrays import Array, Bools, Floats

Hashes = NDArray[np.uint64]
Pixels = NDArray[np.uint8]
"""Images (N, C, H, W) of 8 bits, with one channel or three."""

BITS = 64
NO_HASHES: Hashes = np.empty(0, dtype=np.uint64)
_SIDE, _KEPT = 32, 8
_PIXELS_AT_ONCE = 1 << 16


def phash(images: Array) -> Hashes:
    """Return each image's hash, as the number that ImageHash prints in hexadecimal."""
    return hash_of(spectra(images))


def hash_of(spectrum: Floats) -> Hashes:
    ranked = np.sort(spectrum, axis=1)
    median = (ranked[:, BITS // 2 - 1] + ranked[:, BITS // 2]) / 2
    return pack(spectrum > median[:, None])


def spectra(images: Array) -> Floats:
    """Return each image's 64 lowest frequencies. A hash says which are above their median."""
    from scipy.fft import dct

    spectrum = np.empty((len(images), _KEPT, _KEPT))
    for batch in batches(images):
        small = _resized(_luminance(as_8bit(images[batch])))
        # The same transforms in the same order as ImageHash, since rounding decides ties.
        spectrum[batch] = dct(dct(small, axis=1)[:, :_KEPT], axis=2)[:, :, :_KEPT]
    return spectrum.reshape(-1, BITS)


@cache
def frequency_map(length: int) -> Floats:
    """Return the matrix (8, length) that takes a line of pixels to its frequencies."""
    from scipy.fft import dct

    resizing = _lanczos(np.eye(length, dtype=np.float32), _SIDE, length)
    return np.array(dct(resizing.astype(np.float64), axis=1)[:, :_KEPT].T)


def pack(bits: Bools) -> Hashes:
    """Pack rows of 64 bits into numbers, with the first bit highest."""
    return np.packbits(bits, axis=1).view(">u8")[:, 0].astype(np.uint64)


def unpack(hashes: Hashes) -> Bools:
    return np.unpackbits(hashes.astype(">u8").view(np.uint8)).reshape(-1, BITS).astype(bool)


def as_8bit(images: Array) -> Pixels:
    """Convert images of 8 or 16 bits, or of fractions, to the depth that is hashed."""
    if images.dtype == np.uint8:
        return images
    levels = images.astype(np.float32) * (255 / _white(images.dtype))
    return np.asarray(np.rint(levels).clip(0, 255), dtype=np.uint8)


def from_8bit(images: Pixels, dtype: DTypeLike) -> Array:
    """Convert images back from the depth that `as_8bit` gives."""
    if np.dtype(dtype).kind == "u":
        return np.asarray(images.astype(dtype) * (_white(dtype) // 255))
    return np.asarray(images.astype(dtype) / 255)


def batches(images: Array) -> list[slice]:
    """Return slices small enough that the work on one stays in the processor's cache."""
    size = max(1, _PIXELS_AT_ONCE // max(images.shape[2] * images.shape[3], _SIDE**2))
    return [slice(start, start + size) for start in range(0, len(images), size)]


def _white(dtype: DTypeLike) -> int:
    return (1 << 8 * np.dtype(dtype).itemsize) - 1 if np.dtype(dtype).kind == "u" else 1


def _luminance(images: Pixels) -> Pixels:
    count, channels, height, width = images.shape
    if channels == 1:
        return images[:, 0]
    if count == 1:  # A lone query: each Pillow image costs more than its pixels do.
        return np.asarray(Image.fromarray(images[0].transpose(1, 2, 0)).convert("L"))[None]
    bands = [Image.fromarray(images[:, band].reshape(-1, width)) for band in range(channels)]
    return np.asarray(Image.merge("RGB", bands).convert("L")).reshape(count, height, width)


def _resized(grey: Pixels) -> Pixels:
    """Resize a whole batch, as one long strip for the rows and another for the columns."""
    count, height, width = grey.shape
    if height != width:
        # For these, the order of the passes depends on the shape and on Pillow's version.
        return np.array([_lanczos(image, _SIDE, _SIDE) for image in grey])
    if width == _SIDE:
        return grey
    rows = _lanczos(grey.reshape(-1, width), _SIDE, count * height).reshape(count, height, _SIDE)
    columns = _lanczos(rows.transpose(1, 0, 2).reshape(height, -1), count * _SIDE, _SIDE)
    return columns.reshape(_SIDE, count, _SIDE).transpose(1, 0, 2)


def _lanczos(strip: Array, width: int, height: int) -> Array:
    return np.asarray(Image.fromarray(strip).resize((width, height), Image.Resampling.LANCZOS))
