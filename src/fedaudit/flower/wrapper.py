"""The base of strategies that add to another strategy's training."""

from collections.abc import Iterable, Iterator

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedaudit.support.errors import InputError


class Wrapper(Strategy):
    """Leaves evaluation to the wrapped strategy."""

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
