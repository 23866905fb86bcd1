"""A clip norm that follows a quantile of the updates' norms (Andrew et al. 2021)."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

ZEROING_COST = math.sqrt(15 / 16 + 4 / 16)
"""An update of zeros turns −1/2 into +1/2, which is twice what the count's 1/16 pays for."""

_NORM_RANGE = (1e-12, 1e12)


@dataclass(frozen=True)
class AdaptiveClipping:
    """Each client also adds ±1/2 to a noisy count, by whether its update was left unclipped.

    The count and the updates share one budget, so the pair has the ε of `noise_multiplier`.
    """

    quantile: float
    learning_rate: float
    noise_multiplier: float
    clients: float
    """The number expected in a round, which is public."""

    @property
    def count_noise(self) -> float:
        """The authors' clients / 20, or more where that would use over 1/16 of the budget."""
        return max(self.clients / 20, 2 * self.noise_multiplier) if self.noise_multiplier else 0.0

    @property
    def update_noise(self) -> float:
        """The updates' own multiplier, a little larger, which pays for the count."""
        if not self.noise_multiplier:
            return 0.0
        count_share = (self.noise_multiplier / (2 * self.count_noise)) ** 2
        return self.noise_multiplier / math.sqrt(1 - count_share)

    def next_norm(self, clip_norm: float, norms: Tensor, rng: np.random.Generator) -> float:
        count = int((norms <= clip_norm).sum()) - len(norms) / 2
        share = 0.5 + rng.normal(count, self.count_noise) / self.clients
        factor = math.exp(-self.learning_rate * (np.clip(share, 0, 1) - self.quantile))
        return float(np.clip(clip_norm * factor, *_NORM_RANGE))
