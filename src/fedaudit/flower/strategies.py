"""Wrapping a strategy of either of Flower's interfaces, and reading its aggregation rule."""

from collections.abc import Iterator
from typing import Any, Final, cast

from flwr.common import Parameters, Scalar
from flwr.server import ClientManager
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

from fedaudit.federation.settings import FederationSettings
from fedaudit.support.errors import InputError

AnyStrategy = flower.Strategy | legacy.Strategy
DEFAULT_WEIGHT_KEY: Final = "num-examples"

_RULES = {
    "fedavg": (flower.FedAvg.aggregate_train, legacy.FedAvg.aggregate_fit),
    "fedmedian": (flower.FedMedian.aggregate_train, legacy.FedMedian.aggregate_fit),
    "fedavgm": (flower.FedAvgM.aggregate_train, legacy.FedAvgM.aggregate_fit),
    "fedadam": (flower.FedAdam.aggregate_train, legacy.FedAdam.aggregate_fit),
    "fedyogi": (flower.FedYogi.aggregate_train, legacy.FedYogi.aggregate_fit),
}
_KNOWN = "FedAvg, FedProx, FedAvgM, FedOpt, FedAdam, FedYogi or FedMedian"


class Wrapper(flower.Strategy, legacy.Strategy):
    """The base of strategies that add to another's training and leave the rest to it.

    It has both interfaces. Flower calls the one that the wrapped strategy has.
    """

    def __init__(self, strategy: AnyStrategy) -> None:
        if not isinstance(strategy, AnyStrategy):
            raise InputError.at(
                "strategy",
                f"{type(strategy).__name__} is not a strategy of Flower's",
                "Give an instance of a class from flwr.serverapp.strategy or flwr.server.strategy",
            )
        self.strategy: Any = strategy

    # Both interfaces have these two methods, and the legacy one gives them other arguments.
    def configure_evaluate(  # type: ignore[override]
        self,
        server_round: int,
        arrays: Any = None,
        config: Any = None,
        grid: Any = None,
        **by_name: Any,
    ) -> Any:
        given = [value for value in (arrays, config) if value is not None]
        if self._is_current:
            given.append(grid)
        return self.strategy.configure_evaluate(server_round, *given, **by_name)

    def aggregate_evaluate(  # type: ignore[override]
        self, server_round: int, replies: Any = None, *failures: Any, **by_name: Any
    ) -> Any:
        given = [] if replies is None else [replies]
        return self.strategy.aggregate_evaluate(server_round, *given, *failures, **by_name)

    def summary(self) -> None:
        self.strategy.summary()

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        parameters: Parameters | None = self.strategy.initialize_parameters(client_manager)
        return parameters

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        return cast(legacy.Strategy, self.strategy).evaluate(server_round, parameters)

    @property
    def _is_current(self) -> bool:
        return isinstance(list(layers(self))[-1], flower.Strategy)

    def _require_start(self) -> None:
        if not self._is_current:
            cause = "it is of Flower's legacy interface, which has no start"
            remedy = "Give the wrapper to ServerAppComponents, as you gave the strategy"
            raise InputError.at("strategy", cause, remedy)


def layers(strategy: AnyStrategy) -> Iterator[AnyStrategy]:
    """Yield a strategy and those inside it, which every wrapper keeps in `strategy`."""
    yield strategy
    if isinstance(inner := getattr(strategy, "strategy", None), AnyStrategy):
        yield from layers(inner)


def setting_of(strategy: AnyStrategy, name: str, default: str) -> str:
    """Return a text setting, such as `weighted_by_key`, from the outermost layer that has it."""
    values = (getattr(layer, name, None) for layer in layers(strategy))
    return next((value for value in values if isinstance(value, str)), default)


def aggregation_rule(strategy: Any) -> str | None:
    """Return the spec's name for a strategy's rule, or None if it has a rule of its own."""
    is_current = isinstance(strategy, flower.Strategy)
    method = getattr(type(strategy), "aggregate_train" if is_current else "aggregate_fit")
    rule = next((name for name, methods in _RULES.items() if method in methods), None)
    return "fedavg" if rule == "fedavgm" and not strategy.server_opt else rule


def aggregator_settings(strategy: Any) -> FederationSettings:
    """Return the spec's settings for a strategy's aggregation rule. An unknown rule is refused."""
    rule, start = aggregation_rule(strategy), flower.Strategy.start
    if rule is None or getattr(type(strategy), "start", start) is not start:
        raise InputError.at(
            "strategy",
            f"{type(strategy).__name__} has its own aggregation or start, and the defence has to "
            "do the aggregation itself",
            f"Wrap {_KNOWN}, and put a Recorder outermost",
        )
    keys: dict[str, Any] = {"aggregator": rule}
    if rule == "fedavgm":
        keys["server_learning_rate"] = strategy.server_learning_rate
        keys["server_momentum"] = strategy.server_momentum
    elif rule in ("fedadam", "fedyogi"):
        keys["server_learning_rate"] = strategy.eta
        keys |= {name: getattr(strategy, name) for name in ("beta_1", "beta_2", "tau")}
    return FederationSettings(**keys)
