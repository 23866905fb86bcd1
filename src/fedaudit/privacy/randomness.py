"""Where private training gets its batches and noise: from a seed in a simulation, else secretly."""

import os
import random
import ssl
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.plain import seeded_layers
from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.seeding import derive_seed, stream

_JUST_BELOW_ONE = 2.0**-63 * (1 - 2.0**-53)
"""Scales any int64 to strictly between -1 and 1."""
_TWISTER_WORDS = slice(3, 3 + 624)
"""The Mersenne Twister's part in the state of PyTorch's CPU generator, read as 64-bit numbers."""


class Randomness(ABC):
    """The random draws of one round at one site."""

    augmenting: np.random.Generator

    @abstractmethod
    def poisson_sample(self, count: int, rate: float) -> Ints:
        """Return the numbers below `count` that each win a coin of their own at this rate."""

    @abstractmethod
    def normal(self, count: int) -> Tensor:
        """Return that many independent standard normal numbers."""

    @abstractmethod
    def layers(self) -> AbstractContextManager[None]:
        """Set the global generators, which dropout draws from, and put them back afterwards."""


class SeededRandomness(Randomness):
    """Draws that repeat with their seed, and so protect nobody. They are for simulations only."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device, self._batches = seed, device, stream(seed, "batches")
        self._noise = torch.Generator(device).manual_seed(derive_seed(seed, "noise"))
        self._bits = np.random.SFC64(derive_seed(seed, "noise"))
        self.augmenting = stream(seed, "augment")

    def poisson_sample(self, count: int, rate: float) -> Ints:
        # The same law as a coin for each, without a pass over them all.
        drawn = self._batches.binomial(count, rate)
        return np.sort(self._batches.choice(count, drawn, replace=False))

    def normal(self, count: int) -> Tensor:
        if self._device.type != "cpu":
            return torch.randn(count, generator=self._noise, device=self._device)
        return torch.from_numpy(_box_muller(self._bits.random_raw(-(-count // 2)))[:count])

    def layers(self) -> AbstractContextManager[None]:
        return seeded_layers(self._seed, self._device)


class SecretRandomness(Randomness):
    """Draws from OpenSSL's cryptographic generator, keyed anew by the operating system's.

    PyTorch's generators will not do: the CPU's keeps 32 bits of a seed, and can be predicted from
    its output.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        ssl.RAND_add(os.urandom(32), 32)
        self.augmenting = np.random.default_rng(_secret_integer(32))

    def poisson_sample(self, count: int, rate: float) -> Ints:
        return np.flatnonzero((_secret_words(count) >> 11) + 2**52 < int(rate * 2**53))

    def normal(self, count: int) -> Tensor:
        """Return standard normal numbers in float64, whose gaps vanish in a float32 sum.

        Noise in float32 takes so few values that they can give the sum away (Mironov 2012).
        """
        uniform = torch.from_numpy(_secret_words(count) * _JUST_BELOW_ONE)
        uniform = uniform.to(self._device) if self._device.type == "cuda" else uniform
        return uniform.erfinv_().mul_(2**0.5)

    @contextmanager
    def layers(self) -> Iterator[None]:
        # With known dropout masks or augmentations, one more record would shift all the others'.
        with seeded_globals(0), seeded_layers(_secret_integer(32), self._device):
            state = torch.get_rng_state()
            state.view(torch.int64)[_TWISTER_WORDS] = torch.from_numpy(_secret_words(624) % 2**32)
            torch.set_rng_state(state)
            np.random.seed(_secret_words(8) % 2**32)  # noqa: NPY002
            random.seed(_secret_integer(32))
            yield


def _box_muller(words: Array) -> Floats:
    """Return two standard normal numbers in float32 for each 64 random bits.

    The noise is the largest part of a small model's private step. PyTorch uses the same method, but
    takes half as long again, since it draws its bits one number at a time.
    """
    radii, angles = pairs = words.view(np.int32).astype(np.float32).reshape(2, -1)
    np.abs(radii, out=radii)
    radii += 0.5
    radii *= 2.0**-31
    np.log(radii, out=radii)
    radii *= -2
    np.sqrt(radii, out=radii)
    angles *= np.pi * 2.0**-31
    sines = np.sin(angles)
    np.cos(angles, out=angles)
    angles *= radii
    radii *= sines
    return pairs.ravel()


def _secret_words(count: int) -> Ints:
    """Return integers that are uniform over all of int64."""
    most = 2**24
    parts = (ssl.RAND_bytes(8 * min(most, count - at)) for at in range(0, count, most))
    return np.frombuffer(b"".join(parts), np.int64)


def _secret_integer(size: int) -> int:
    return int.from_bytes(os.urandom(size))
