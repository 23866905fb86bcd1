"""The twelve operations, in the paper's order. Each takes its random numbers as an argument.

The paper uses torchvision's, so these resample as those do and fill with black.
"""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from fedaudit.data.phash import Pixels
from fedaudit.support.arrays import Floats

DRAWS = 8
"""The uniform numbers in [0, 1) that an operation is given for each image."""

Operation = Callable[[Pixels, Floats], Pixels]

_CROPPED_AREA = 0.9
_DISTORTION = 0.08
_PADDING = 4


def _each(change: Callable[[Image.Image, list[float]], Image.Image]) -> Operation:
    """Turn an operation on a single Pillow image into one on a batch."""

    def operation(images: Pixels, draws: Floats) -> Pixels:
        count, channels, height, width = images.shape
        mode = "L" if channels == 1 else "RGB"
        rows = np.ascontiguousarray(images.transpose(0, 2, 3, 1))
        changed = b"".join(
            change(Image.frombytes(mode, (width, height), image.tobytes()), numbers).tobytes()
            for image, numbers in zip(rows, draws.tolist(), strict=True)
        )
        pixels = np.frombuffer(changed, dtype=np.uint8).reshape(count, height, width, channels)
        return pixels.transpose(0, 3, 1, 2)

    return operation


def flip(images: Pixels, draws: Floats) -> Pixels:
    return images[..., ::-1]


@_each
def rotate(image: Image.Image, draws: list[float]) -> Image.Image:
    return _turned(image, 20 + 2 * draws[0])


@_each
def rotate_and_shift(image: Image.Image, draws: list[float]) -> Image.Image:
    right = round(0.1 * image.width * (2 * draws[1] - 1))
    down = round(0.1 * image.height * (2 * draws[2] - 1))
    return _turned(image, -(10 + 2 * draws[0]), shift=(right, down))


@_each
def rotate_and_shrink(image: Image.Image, draws: list[float]) -> Image.Image:
    return _turned(image, -(3 + 2 * draws[0]), scale=0.95)


@_each
def crop(image: Image.Image, draws: list[float]) -> Image.Image:
    width = image.width * _CROPPED_AREA ** draws[0]
    height = image.height * _CROPPED_AREA ** (1 - draws[0])
    left, top = draws[1] * (image.width - width), draws[2] * (image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    return image.resize(image.size, Image.Resampling.BILINEAR, box)


@_each
def perspective(image: Image.Image, draws: list[float]) -> Image.Image:
    """Move each corner inward by up to 8% of half the side."""
    equations, corners = [], []
    for corner, (right, low) in enumerate([(0, 0), (1, 0), (1, 1), (0, 1)]):
        u, v = right * image.width, low * image.height
        x = abs(u - draws[2 * corner] * _DISTORTION * image.width / 2)
        y = abs(v - draws[2 * corner + 1] * _DISTORTION * image.height / 2)
        equations += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
        corners += [u, v]
    # Rounded, so that the last bits of one machine's solver do not reach the pixels.
    mapping = np.linalg.solve(equations, corners).round(9).tolist()
    return image.transform(
        image.size, Image.Transform.PERSPECTIVE, mapping, Image.Resampling.BILINEAR
    )


@_each
def equalize(image: Image.Image, draws: list[float]) -> Image.Image:
    return ImageOps.equalize(image)


@_each
def pad_and_crop(image: Image.Image, draws: list[float]) -> Image.Image:
    left, top = (int(draw * (2 * _PADDING + 1)) - _PADDING for draw in draws[:2])
    return image.crop((left, top, left + image.width, top + image.height))


def blur(images: Pixels, draws: Floats) -> Pixels:
    """Blur with a 3 × 3 kernel and σ 2 up to 64 pixels, and with 21 × 21 and σ 6 at 224.

    The paper gives no sizes between these, so we interpolate.
    """
    from scipy.ndimage import gaussian_filter

    size = min(images.shape[2:])
    radius = round(float(np.interp(size, (64, 224), (1, 10))))
    sigma = float(np.interp(size, (64, 224), (2, 6)))
    smooth = gaussian_filter(
        images, sigma, radius=radius, axes=(2, 3), mode="mirror", output=np.float64
    )
    return np.asarray(np.rint(smooth), dtype=np.uint8)


@_each
def greyscale(image: Image.Image, draws: list[float]) -> Image.Image:
    return image.convert("L").convert(image.mode)


@_each
def sharpen(image: Image.Image, draws: list[float]) -> Image.Image:
    return ImageEnhance.Sharpness(image).enhance(4)


def posterize(images: Pixels, draws: Floats) -> Pixels:
    return images & np.uint8(0xF0)


OPERATIONS: tuple[Operation, ...] = (
    flip,
    rotate,
    rotate_and_shift,
    rotate_and_shrink,
    crop,
    perspective,
    equalize,
    pad_and_crop,
    blur,
    greyscale,
    sharpen,
    posterize,
)


def _turned(
    image: Image.Image, degrees: float, scale: float = 1.0, shift: tuple[int, int] = (0, 0)
) -> Image.Image:
    """Rotate the image anticlockwise and scale it about its centre, and then shift it."""
    cos, sin = math.cos(math.radians(degrees)) / scale, math.sin(math.radians(degrees)) / scale
    middle_x, middle_y = image.width / 2, image.height / 2
    x, y = middle_x + shift[0], middle_y + shift[1]
    source = (cos, -sin, middle_x - cos * x + sin * y, sin, cos, middle_y - sin * x - cos * y)
    return image.transform(image.size, Image.Transform.AFFINE, source)
