"""Random changes to a batch of training images, drawn for each image on its own."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedaudit.federation.settings import Augmentation

MAX_SHIFT = 1 / 8
MAX_DEGREES = 15


def augmented(images: Tensor, kinds: Collection[Augmentation], rng: np.random.Generator) -> Tensor:
    """The images mirrored, shifted by whole pixels and turned, with black where they left."""
    if not kinds or not len(images):
        return images
    count, _, height, width = images.shape
    mirror = rng.choice([-1.0, 1.0], count) if "flip" in kinds else np.ones(count)
    angle = np.radians(rng.uniform(-1, 1, count) * MAX_DEGREES * ("rotate" in kinds))
    size = np.array([width, height])
    reach = np.maximum(1, (size * MAX_SHIFT).astype(int)) * ("crop" in kinds)
    shift = 2 * rng.integers(-reach, reach + 1, (count, 2)) / size
    cos, sin = np.cos(angle), np.sin(angle)
    # The grid runs from -1 to 1 along both sides, so a turn has to allow for their lengths.
    rows = [
        [mirror * cos, -sin * height / width, shift[:, 0]],
        [mirror * sin * width / height, cos, shift[:, 1]],
    ]
    affine = torch.from_numpy(np.array(rows).transpose(2, 0, 1)).to(images)
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)
