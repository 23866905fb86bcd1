"""The image that stands for each class, and its fusion with a query."""

import numpy as np

from fedaudit.data.phash import Pixels, as_8bit, batches
from fedaudit.support.arrays import Array, Floats, Ints

_MOST_FOR_COMPONENT = 1000
_PIXELS_AT_ONCE = 4096
_MID_GREY = 128


def class_prototypes(source: Array, rows: Ints, labels: Ints, num_classes: int) -> Pixels:
    """Return each class's prototype: mean + standard deviation × first principal component.

    Our reading: a class that the owner lacks takes the mean of the others' prototypes.
    """
    prototypes = np.full((num_classes, *source.shape[1:]), _MID_GREY, dtype=np.uint8)
    held = np.bincount(labels, minlength=num_classes) > 0
    for label in np.flatnonzero(held):
        prototypes[label] = _prototype(as_8bit(source[rows[labels == label]]))
    if held.any():
        prototypes[~held] = np.rint(prototypes[held].mean(axis=0))
    return prototypes


def fuse(images: Pixels, prototypes: Pixels, alpha: float) -> Pixels:
    mixed = np.float32(alpha) * images + np.float32(1 - alpha) * prototypes
    return np.asarray(np.rint(mixed), dtype=np.uint8)


def _prototype(images: Pixels) -> Floats:
    pixels = images.reshape(len(images), -1)
    mean = pixels.mean(axis=0)
    squares = sum(np.square(pixels[batch] - mean).sum(axis=0) for batch in batches(images))
    evenly = np.linspace(0, len(pixels) - 1, min(len(pixels), _MOST_FOR_COMPONENT)).astype(int)
    prototype = mean + np.sqrt(squares / len(pixels)) * _first_component(pixels[evenly], mean)
    return np.asarray(np.rint(prototype).clip(0, 255).reshape(images.shape[1:]))


def _first_component(pixels: Pixels, mean: Floats) -> Floats:
    """Return the first principal component as scikit-learn does, or 0 if there is none.

    It comes from the images' Gram matrix, whose size does not grow with theirs.
    """
    from scipy.linalg import eigh

    blocks = [slice(at, at + _PIXELS_AT_ONCE) for at in range(0, len(mean), _PIXELS_AT_ONCE)]
    gram = np.zeros((len(pixels), len(pixels)))
    for block in blocks:
        centred = pixels[:, block] - mean[block]
        gram += centred @ centred.T
    if not gram.any():
        return np.zeros_like(mean)
    last = len(pixels) - 1
    mix = eigh(gram, subset_by_index=(last, last))[1][:, 0]
    component = np.concatenate([mix @ (pixels[:, block] - mean[block]) for block in blocks])
    sign = np.sign(component[np.abs(component).argmax()])
    return np.asarray(sign * component / np.linalg.norm(component))
