"""PNG, JPEG, TIFF and the like, of 8 or 16 bits and in any colour mode."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedaudit.data.images.pixels import OpenImage, windowed
from fedaudit.data.limits import MAX_IMAGE_PIXELS, check_pixels
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError

RASTER_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff"),
    *(".bmp", ".gif", ".webp", ".pgm", ".ppm"),
)
# Pillow reads more, some of it by running other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")


def open_raster(content: bytes, place: str, window: list[float] | None) -> OpenImage:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        cause = "it is not an image of a known kind" if content else "it is empty"
        raise InputError.at(place, cause, "Save it as PNG, JPEG or TIFF, or remove it") from None
    except Image.DecompressionBombError:
        cause = f"it has far more pixels than the limit of {MAX_IMAGE_PIXELS:,}"
        raise InputError.at(place, cause, "Scale it down") from None
    check_pixels(place, image.height, image.width)
    pages = _pages(image)

    def slice_at(index: int) -> Array:
        image.seek(pages[index])
        return pixels_of(image, window)

    return OpenImage(len(pages), slice_at)


def _pages(image: Image.Image) -> list[int]:
    """List the frames of the first frame's size. Others, and a JPEG's second, are previews."""
    pages, size = [0], image.size
    for page in range(1, 1 if image.format == "MPO" else getattr(image, "n_frames", 1)):
        image.seek(page)
        if image.size == size:
            pages.append(page)
    return pages


def pixels_of(image: Image.Image, window: list[float] | None) -> Array:
    """The image as a viewer shows it: upright, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)[None]
        is_16_bit = image.mode.startswith("I;16") and values.dtype.kind == "u"
        return values.astype(np.uint16) if is_16_bit and not window else windowed(values, window)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode in ("L", "1"):
        return np.asarray(image.convert("L"))[None]
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
