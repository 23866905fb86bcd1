"""A picture of what a cloak does to some images, step by step."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fedaudit.data.phash import Pixels, phash
from fedaudit.defenses.augmixcloak.augment import augment
from fedaudit.defenses.augmixcloak.cloak import Cloak

_TILE, _GAP, _LABELS = 64, 4, 84


def before_and_after(cloak: Cloak, images: Pixels) -> bytes:
    """Return a PNG with a column for each image. The gate should fire on all of them."""
    hashes = phash(images)
    steps = {
        "Query": images,
        "Augmented": augment(images, hashes, cloak.settings),
        "Prototype": cloak.prototypes[hashes % len(cloak.prototypes)],
        "Served": cloak(images),
    }
    pitch = _TILE + _GAP
    sheet = Image.new("RGB", (_LABELS + pitch * len(images), pitch * len(steps) + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for row, (label, tiles) in enumerate(steps.items()):
        top = _GAP + row * pitch
        pen.text((_GAP, top + _TILE // 2 - 8), label, "black", font)
        for column, tile in enumerate(tiles):
            sheet.paste(_tile(tile), (_LABELS + column * pitch, top))
    content = io.BytesIO()
    sheet.save(content, "PNG")
    return content.getvalue()


def _tile(image: Pixels) -> Image.Image:
    colour = np.broadcast_to(image, (3, *image.shape[1:])).transpose(1, 2, 0)
    return Image.fromarray(colour).resize((_TILE, _TILE), Image.Resampling.BOX)
