"""What a strategy says that it does to the updates, for a site to check."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg, Strategy

from fedaudit.federation.recording.format import Claim
from fedaudit.flower.wrapper import layers


@runtime_checkable
class Claimant(Protocol):
    @property
    def claim(self) -> Claim: ...

    @property
    def notes(self) -> Mapping[str, float]:
        """The figures of its last round."""


def claim_of(strategy: Strategy) -> tuple[Claim | None, Mapping[str, float]]:
    """The claim as it stands, and the notes of the last round."""
    for layer in layers(strategy):
        if isinstance(layer, Claimant):
            return layer.claim, layer.notes
        if isinstance(layer, DifferentialPrivacyServerSideFixedClipping):
            claim = Claim(
                mechanism="global-dp",
                clip_norm=layer.clipping_norm,
                sigma=layer.noise_multiplier * layer.clipping_norm / layer.num_sampled_clients,
                releases_mean=type(layer.strategy).aggregate_train is FedAvg.aggregate_train,
            )
            return claim, {}
    return None, {}
