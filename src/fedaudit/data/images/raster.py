"""PNG, JPEG, TIFF and the like, of 8 or 16 bits and in any colour mode."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from fedaudit.data.images.pixels import OpenImage, windowed
from fedaudit.data.limits import MAX_IMAGE_PIXELS, check_pixels
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError

RASTER_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff"),
    *(".bmp", ".gif", ".webp", ".pgm", ".ppm"),
)
COLOURED = 1 << 24
"""Added to a colour's 0xRRGGBB in a mask, which tells it from a grey value."""

_WHITE = 65535
# Pillow reads more, some of it by running other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# Values of TIFF 6.0's fields PhotometricInterpretation, SampleFormat and NewSubfileType.
_WHITE_IS_ZERO = 0
_UNSIGNED, _SIGNED = 1, 2
_PREVIEW_OR_TRANSPARENCY = 0b101

# Pillow opens 16-bit files in which white is zero only if they are little-endian.
TiffImagePlugin.OPEN_INFO.setdefault(
    (TiffImagePlugin.MM, _WHITE_IS_ZERO, (_UNSIGNED,), 1, (16,), ()), ("I;16B", "I;16B")
)


def open_raster(content: bytes, place: str, read: Callable[[Image.Image], Array]) -> OpenImage:
    """Open a file whose pages are decoded by `read`, which is `values_of` or `mask_of`."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        cause = "it is not an image of a known kind" if content else "it is empty"
        raise InputError.at(place, cause, "Save it as PNG, JPEG or TIFF, or remove it") from None
    except Image.DecompressionBombError:
        cause = f"it has far more pixels than the limit of {MAX_IMAGE_PIXELS:,}"
        raise InputError.at(place, cause, "Scale it down") from None
    pages = _pages(image)
    image.seek(pages[0])
    check_pixels(place, image.height, image.width)

    def slice_at(index: int) -> Array:
        image.seek(pages[index])
        return read(image)

    return OpenImage(len(pages), slice_at, _is_inverted(image))


def _pages(image: Image.Image) -> list[int]:
    """List the frames of the main image's size. Others, and a JPEG's second, are previews."""
    sizes = {}
    for page in range(1 if image.format == "MPO" else getattr(image, "n_frames", 1)):
        image.seek(page)
        if not _tags(image).get(Tag.NewSubfileType, 0) & _PREVIEW_OR_TRANSPARENCY:
            sizes[page] = image.size
    return [page for page, size in sizes.items() if size == next(iter(sizes.values()))] or [0]


def _tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_inverted(image: Image.Image) -> bool:
    """Tell whether white is zero. Pillow itself inverts only images of up to 8 bits."""
    return _is_deep(image) and _tags(image).get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO


def pixels_of(image: Image.Image, window: Sequence[float] | None) -> Array:
    """Return the image as a viewer shows it, in pixels of 8 or 16 bits."""
    opened = OpenImage(1, lambda _: values_of(image, window), _is_inverted(image))
    return opened.pixels(opened.slice_at(0), window)


def values_of(image: Image.Image, window: Sequence[float] | None) -> Array:
    """Return the image upright, and on white where it is transparent."""
    if image.format == "PPM" and image.mode == "I":
        return (
            _stored_values(image).astype(np.float64) if window else np.array(image, np.uint16)[None]
        )
    tags, image = _tags(image), ImageOps.exif_transpose(image)
    (bits, *_), (kind, *_) = tags.get(Tag.BitsPerSample, [16]), tags.get(Tag.SampleFormat, [1])
    if _is_deep(image) or kind == _SIGNED:
        values = np.asarray(image)[None]
        if image.mode.startswith("I;16") and values.dtype.kind == "u" and not window:
            return values.astype(np.uint16) if bits == 16 else windowed(values, (0, 2**bits - 1))
        if tags and image.mode in ("L", "I"):
            # Pillow holds signed bytes as unsigned, and unsigned 32-bit numbers as signed.
            values = values.view(f"{'i' if kind == _SIGNED else 'u'}{values.itemsize}")
        return values.astype(np.float64)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode in ("L", "1"):
        return np.asarray(image.convert("L"))[None]
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def _stored_values(image: Image.Image) -> Array:
    """Return the numbers in a 16-bit PGM, which Pillow stretches from the file's white to 65535."""
    # Pillow forgets the decoder's arguments, which have the white, once it has decoded.
    assert isinstance(image, ImageFile.ImageFile)
    arguments = image.info.setdefault("decoding", image.tile and image.tile[0].args)
    white = arguments[-1] if isinstance(arguments, tuple) else _WHITE
    values: Array = np.rint(np.asarray(image) * (white / _WHITE)).astype(np.int32)
    return values[None]


def mask_of(image: Image.Image) -> Array:
    """Return each pixel's grey value, palette index or colour, or 0 where it is transparent."""
    if image.format == "PPM" and image.mode == "I":
        return _stored_values(image)
    is_lossy, image = image.format in ("JPEG", "MPO"), ImageOps.exif_transpose(image)
    if is_lossy:
        return np.where(np.asarray(image.convert("L")) < 128, 0, 255)[None]
    palette = np.reshape(image.getpalette() or [], (-1, 3)) if image.mode == "P" else None
    if _is_deep(image) or (palette is not None and (palette != palette[:, :1]).any()):
        return np.asarray(image)[None]
    red, green, blue, alpha = np.asarray(image.convert("RGBA"), np.int32).transpose(2, 0, 1)
    colours = COLOURED | red << 16 | green << 8 | blue
    values: Array = np.where((red == green) & (red == blue), red, colours) * (alpha > 0)
    return values[None]
