"""Wrapping a Flower strategy, and reading its aggregation rule and its privacy claim."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Strategy

from fedaudit.federation.recording.format import Claim
from fedaudit.federation.settings import FederationSettings
from fedaudit.support.errors import InputError

_KNOWN = "FedAvg, FedProx, FedAvgM, FedOpt, FedAdam, FedYogi or FedMedian"


class Wrapper(Strategy):
    """The base of strategies that add to another's training and leave evaluation to it."""

    def __init__(self, strategy: Strategy) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError.at(
                "strategy",
                f"{type(strategy).__name__} is not a strategy of Flower's Message API",
                "Give an instance of a class from flwr.serverapp.strategy",
            )
        self.strategy = strategy

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()


def layers(strategy: Strategy) -> Iterator[Strategy]:
    """A strategy and those inside it, which Flower's wrappers and ours keep in `strategy`."""
    yield strategy
    if isinstance(inner := getattr(strategy, "strategy", None), Strategy):
        yield from layers(inner)


def weight_key(strategy: Strategy) -> str:
    """The metric in which a reply gives its number of records."""
    keys = (getattr(layer, "weighted_by_key", None) for layer in layers(strategy))
    return next((key for key in keys if isinstance(key, str)), "num-examples")


def aggregator_settings(strategy: Strategy) -> FederationSettings:
    """The spec's settings for a strategy's aggregation rule. An unknown rule is refused."""
    keys = _aggregator_keys(strategy) if type(strategy).start is Strategy.start else None
    if keys is None:
        raise InputError.at(
            "strategy",
            f"{type(strategy).__name__} has its own aggregate_train or start, and the defence "
            "has to do the aggregation itself",
            f"Wrap {_KNOWN}, and put a Recorder outermost",
        )
    return FederationSettings(**keys)


def _aggregator_keys(strategy: Any) -> dict[str, Any] | None:
    rule = type(strategy).aggregate_train
    if rule is flower.FedAvg.aggregate_train:
        return {"aggregator": "fedavg"}
    if rule is flower.FedMedian.aggregate_train:
        return {"aggregator": "fedmedian"}
    if rule is flower.FedAvgM.aggregate_train:
        if not strategy.server_opt:
            return {"aggregator": "fedavg"}
        return {
            "aggregator": "fedavgm",
            "server_learning_rate": strategy.server_learning_rate,
            "server_momentum": strategy.server_momentum,
        }
    if rule in (flower.FedAdam.aggregate_train, flower.FedYogi.aggregate_train):
        return {
            "aggregator": "fedadam" if rule is flower.FedAdam.aggregate_train else "fedyogi",
            "server_learning_rate": strategy.eta,
            "beta_1": strategy.beta_1,
            "beta_2": strategy.beta_2,
            "tau": strategy.tau,
        }
    return None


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
        if isinstance(layer, flower.DifferentialPrivacyServerSideFixedClipping):
            claim = Claim(
                mechanism="global-dp",
                clip_norm=layer.clipping_norm,
                sigma=layer.noise_multiplier * layer.clipping_norm / layer.num_sampled_clients,
                releases_mean=type(layer.strategy).aggregate_train is flower.FedAvg.aggregate_train,
            )
            return claim, {}
    return None, {}
