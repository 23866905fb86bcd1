"""The `metric-privacy` defence as a Flower strategy."""

import logging
from typing import Any

from flwr.serverapp.strategy import Strategy

from fedaudit.defenses import metric_privacy
from fedaudit.federation.recording.format import Claim
from fedaudit.flower.defended import Defended
from fedaudit.flower.noise import SystemNoise
from fedaudit.support.documents import validated


class MetricPrivacy(Defended):
    """Clips each update to C, aggregates, and adds noise of σ = zC / (n·d).

    It has no formal guarantee: d depends on the private updates, and shows in the noise.

    Args:
        settings: The keys of `metric-privacy` in a spec, such as `clip_norm` and
            `noise_multiplier`.
    """

    def __init__(self, strategy: Strategy, **settings: Any) -> None:
        self.defense = validated(metric_privacy.MetricPrivacy, settings, "MetricPrivacy")
        super().__init__(strategy, self.defense.hook(SystemNoise()))

    @property
    def claim(self) -> Claim:
        return Claim(
            mechanism=self.defense.name,
            clip_norm=self.defense.clip_norm,
            releases_mean=self._federation.aggregator == "fedavg",
        )

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t├──> metric-privacy, with no guarantee: %s", self.defense)
        super().summary()
