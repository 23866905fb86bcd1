"""Noise for a real deployment, which no seed determines."""

import os
from math import prod
from typing import Any

import numpy as np
from scipy.special import ndtri

_BITS = 52


class SystemNoise(np.random.Generator):
    """Draws every Gaussian value from the operating system's cryptographic generator.

    Participants see millions of noised values, and NumPy's generators are not made to keep their
    state secret from someone who sees their output.
    """

    def __init__(self) -> None:
        super().__init__(np.random.PCG64())

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        shape = () if size is None else np.broadcast_shapes(size)
        words = np.frombuffer(os.urandom(8 * prod(shape)), dtype=np.uint64)
        uniform = ((words >> np.uint64(64 - _BITS)) + 0.5) / 2**_BITS
        return loc + scale * ndtri(uniform).reshape(shape)
