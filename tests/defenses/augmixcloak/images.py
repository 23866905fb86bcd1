"""Seeded images with the smooth shapes that a perceptual hash is made for."""

import numpy as np
from PIL import Image


def smooth_images(count, channels=3, size=32, seed=0):
    """(N, C, H, W), as uint8."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(0, 256, (count * channels, 6, 6), dtype=np.uint8)
    planes = [Image.fromarray(p).resize((size, size), Image.Resampling.BICUBIC) for p in coarse]
    return np.array([np.asarray(plane) for plane in planes]).reshape(count, channels, size, size)
