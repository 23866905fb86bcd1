"""Running an audited aggregation hook on Flower's messages."""

import logging
from collections.abc import Iterable, Mapping
from typing import cast

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor

from fedaudit.federation.aggregation import AggregationHook, Aggregator, Updates, finite_rows
from fedaudit.federation.layout import Layout
from fedaudit.flower.aggregators import aggregator_settings
from fedaudit.flower.arrays import Snapshot, record_count
from fedaudit.flower.wrapper import Wrapper
from fedaudit.support.errors import InputError

_LOG = logging.getLogger("flwr")
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Defended(Wrapper):
    """The wrapped strategy samples and instructs the clients. The simulator's own code aggregates.

    A reply that holds a NaN, or not the model's arrays, is left out and logged.
    """

    def __init__(self, strategy: Strategy, hook: AggregationHook) -> None:
        super().__init__(strategy)
        self.notes: Mapping[str, float] = {}
        """The hook's figures of the last round, such as `sigma`."""
        self._federation = aggregator_settings(strategy)
        self._aggregator = Aggregator(self._federation, [hook])
        self._rounds = 0
        self._sent_out = Snapshot(ArrayRecord())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not arrays:
            cause = "it is empty, so there is nothing to measure an update from"
            raise InputError.at("initial_arrays", cause, "Give the model's starting weights")
        self._sent_out = Snapshot(arrays)
        return self.strategy.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        current = _tensors(self._sent_out)
        layout = Layout.of_arrays(current, [n for n in current if n.endswith(_RUNNING_STATISTICS)])
        replies = list(replies)
        models = torch.empty(len(replies), layout.size)
        accepted: list[Message] = []
        clients: list[int] = []
        counts: list[float] = []
        for reply in replies:
            try:
                models[len(accepted)] = _model(reply, layout)
                client, count = self._sender(reply)
                if client in clients:
                    raise ValueError("its site has answered already")
            except (TypeError, ValueError, EOFError) as error:
                _LOG.warning("Node %s is left out: %s", reply.metadata.src_node_id, error)
                continue
            accepted.append(reply)
            clients.append(client)
            counts.append(count)
        start, models = layout.pack(current), models[: len(accepted)]
        updates = Updates.by_count(server_round, layout, start, clients, models, counts)
        released = layout.unpack(self._aggregator(updates))
        self._rounds += 1
        self.notes = updates.notes
        arrays = ArrayRecord({name: Array(released[name].numpy()) for name in current})
        metrics = self._clients_metrics(accepted)
        metrics.update(self._figures(), **{"left-out": len(replies) - len(accepted)})
        return arrays, metrics

    def _sender(self, reply: Message) -> tuple[int, float]:
        """The client's number for the hook, and its weight. A `ValueError` leaves it out."""
        key = cast(FedAvg, self.strategy).weighted_by_key
        if not (count := record_count(reply, key)):
            raise ValueError(f"its reply has no positive '{key}'")
        return reply.metadata.src_node_id, count

    def _figures(self) -> dict[str, float]:
        """What the round's metrics say of the defence."""
        return {name.replace("_", "-"): float(value) for name, value in self.notes.items()}

    def _clients_metrics(self, replies: list[Message]) -> MetricRecord:
        strategy = cast(FedAvg, self.strategy)
        key = strategy.weighted_by_key
        contents = [
            reply.content
            for reply in replies
            if len(reply.content.metric_records) == 1 and record_count(reply, key)
        ]
        return strategy.train_metrics_aggr_fn(contents, key) if contents else MetricRecord()


def _tensors(arrays: Snapshot) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _model(reply: Message, layout: Layout) -> Tensor:
    if reply.has_error():
        raise ValueError(f"it failed: {reply.error.reason}")
    arrays = _tensors(Snapshot.of_reply(reply) or Snapshot(ArrayRecord()))
    if {name: array.shape for name, array in arrays.items()} != {
        slot.name: slot.shape for slot in layout.slots
    }:
        raise ValueError("its arrays are not those of the model")
    model = layout.pack(arrays)
    if not finite_rows(model[None])[0]:
        raise ValueError("its model holds a NaN or an infinity")
    return model
