"""The privacy claim of a strategy: that of our defences, or of Flower's own DP wrappers."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

from fedaudit.federation.guarantee import BEYOND_SERVER, Guarantee
from fedaudit.federation.recording.format import Claim
from fedaudit.flower.strategies import AnyStrategy, aggregation_rule, layers

# Both interfaces have a class of each name, with the same attributes.
_MECHANISMS = {
    "DifferentialPrivacyServerSideFixedClipping": "global-dp",
    "DifferentialPrivacyServerSideAdaptiveClipping": "global-dp-adaptive",
    "DifferentialPrivacyClientSideFixedClipping": "global-dp-client-side",
    "DifferentialPrivacyClientSideAdaptiveClipping": "global-dp-client-side-adaptive",
}
_ASSUMPTIONS = (
    "The server is trusted, and its noise stays secret. Flower draws it from NumPy's generator.",
    "Flower's accountant states this ε for adding or removing a client. The mean is over a fixed "
    "number of clients, so it is the ε for zeroing one, and replacing one costs more.",
)


@runtime_checkable
class Claimant(Protocol):
    @property
    def claim(self) -> Claim: ...

    @property
    def notes(self) -> Mapping[str, float]:
        """The figures of its last round."""


def clip_norm_of(strategy: AnyStrategy) -> float | None:
    """Return the norm to which one of Flower's wrappers will clip the round that is under way."""
    wrapper, _ = _flowers_wrapper(strategy)
    return None if wrapper is None else float(wrapper.clipping_norm)


def claim_of(
    strategy: AnyStrategy, clip_norm: float | None
) -> tuple[Claim | None, Mapping[str, float]]:
    """Return the claim as it stands after a round, and that round's notes.

    Args:
        clip_norm: What `clip_norm_of` gave before the round's aggregation. An adaptive wrapper
            clips to that, moves its norm, and then scales its noise to the new one.
    """
    for layer in layers(strategy):
        if isinstance(layer, Claimant):
            return layer.claim, layer.notes
    wrapper, mechanism = _flowers_wrapper(strategy)
    if wrapper is None or clip_norm is None:
        return None, {}
    sigma = wrapper.noise_multiplier * wrapper.clipping_norm / wrapper.num_sampled_clients
    is_adaptive = mechanism.endswith("adaptive")
    accountant = getattr(wrapper, "accountant", None)
    claim = Claim(
        mechanism=mechanism,
        clip_norm=None if is_adaptive else clip_norm,
        clipped_by="clients" if "client-side" in mechanism else "server",
        sigma=None if is_adaptive else sigma,
        # With an accountant, Flower aggregates only a full set of equally weighted replies.
        largest_weight=None if accountant is None else 1 / wrapper.num_sampled_clients,
        releases_mean=aggregation_rule(wrapper.strategy) == "fedavg",
        guarantee=None if accountant is None else _accounted(accountant),
    )
    return claim, {"clip_norm": clip_norm, "sigma": sigma} if is_adaptive else {}


def _flowers_wrapper(strategy: AnyStrategy) -> tuple[Any, str]:
    for layer in layers(strategy):
        for name, mechanism in _MECHANISMS.items():
            if isinstance(layer, (getattr(flower, name), getattr(legacy, name))):
                return layer, mechanism
    return None, ""


def _accounted(accountant: Any) -> Guarantee:
    spent = accountant.get_privacy_spent()
    return Guarantee(spent.epsilon, spent.delta, "client", "zero-out", BEYOND_SERVER, _ASSUMPTIONS)
