"""Flower's strategies as the aggregators that fedaudit simulates and audits."""

from typing import Any

from flwr.serverapp import strategy as flower

from fedaudit.federation.settings import FederationSettings
from fedaudit.support.errors import InputError

_KNOWN = "FedAvg, FedProx, FedAvgM, FedOpt, FedAdam, FedYogi or FedMedian"


def aggregator_settings(strategy: flower.Strategy) -> FederationSettings:
    """The rule by which a strategy aggregates. One whose rule is unknown has no audited twin."""
    keys = _keys(strategy) if type(strategy).start is flower.Strategy.start else None
    if keys is None:
        raise InputError.at(
            "strategy",
            f"{type(strategy).__name__} has its own aggregate_train or start, and the defence "
            "has to do the aggregation itself",
            f"Wrap {_KNOWN}, and put a Recorder outermost",
        )
    return FederationSettings(**keys)


def _keys(strategy: Any) -> dict[str, Any] | None:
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
