"""A strategy whose aggregation is the simulator's own, with a defence's hook in it."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import FitIns, Parameters, Scalar, ndarrays_to_parameters
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from torch import Tensor, nn

from fedaudit.data.naming import listing, plural
from fedaudit.federation.aggregation import AggregationHook, Aggregator, Updates, finite_rows
from fedaudit.federation.layout import Layout
from fedaudit.flower import array_roles
from fedaudit.flower.messages import LegacyFailures, LegacyResults, Reply, Snapshot, is_secure_sum
from fedaudit.flower.strategies import AnyStrategy, Wrapper, aggregator_settings
from fedaudit.support.errors import InputError

_LOG = logging.getLogger("flwr")
_NAMES_SHOWN = 3
# Rounds in a row with no usable reply that end a run: before any was usable, and afterwards.
_EMPTY_ROUNDS_AT_FIRST = 2
_EMPTY_ROUNDS_LATER = 3


@dataclass(frozen=True, eq=False)
class Release:
    """The outcome of one aggregation."""

    arrays: dict[str, Tensor]
    accepted: list[int]
    """The positions of the replies that went into it."""
    figures: dict[str, float]


class Defended(Wrapper):
    """A strategy that aggregates by the simulator's code, while the wrapped one instructs clients.

    A reply that holds a NaN, or not the model's arrays, is left out and logged. If that is every
    reply, round after round, the run stops with the cause.
    """

    takes_parts: ClassVar[bool] = False
    """Whether an array that a reply omits counts as unchanged. If not, the reply is left out."""

    def __init__(
        self, strategy: AnyStrategy, hook: AggregationHook, model: nn.Module | None
    ) -> None:
        super().__init__(strategy)
        self.notes: Mapping[str, float] = {}
        """The hook's figures of the last round, such as `sigma`."""
        self._federation, self._model = aggregator_settings(strategy), model
        self._aggregator = Aggregator(self._federation, [hook])
        self._rounds = 0
        self._sent_out = Snapshot({})
        self._names: dict[str, str] = {}
        """For each array that is sent, a name whose ending tells running statistics apart."""
        self._frozen: frozenset[str] = frozenset()
        self._empty_rounds = 0
        self._causes: Counter[str] = Counter()
        """Why replies were left out, since the last round that had a usable one."""

    def start(self, *args: Any, **kwargs: Any) -> Result:
        self._require_start()
        result = super().start(*args, **kwargs)
        if self._rounds and self._empty_rounds == self._rounds:
            raise self._no_replies()
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._send_out(Snapshot.of_record(arrays))
        return list(self.strategy.configure_train(server_round, arrays, config, grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies, strategy = list(replies), self.strategy
        answers, key = [reply for reply in replies if reply.has_content()], strategy.weighted_by_key
        read = [Reply.of_message(a, self._sent_out, strategy.arrayrecord_key, key) for a in answers]
        failures = [str(reply.error.reason) for reply in replies if reply.has_error()]
        release = self._release(server_round, read, failures)
        contents = [
            answers[row].content
            for row in release.accepted
            if read[row].weight and len(answers[row].content.metric_records) == 1
        ]
        metrics = strategy.train_metrics_aggr_fn(contents, key) if contents else MetricRecord()
        metrics.update(release.figures)
        return ArrayRecord({n: Array(a.numpy()) for n, a in release.arrays.items()}), metrics

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._send_out(Snapshot.of_parameters(parameters))
        return list(self.strategy.configure_fit(server_round, parameters, client_manager))

    def aggregate_fit(
        self, server_round: int, results: LegacyResults, failures: LegacyFailures
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        if is_secure_sum(results, self._sent_out):
            cause = "the defence clips each update, and secure aggregation shows only their sum"
            remedy = "Clip at the clients, with DifferentialPrivacyClientSideFixedClipping"
            raise InputError.at("strategy", cause, remedy)
        read = [Reply.of_result(client, result) for client, result in results]
        reasons = [f[1].status.message if isinstance(f, tuple) else str(f) for f in failures]
        release = self._release(server_round, read, reasons)
        accepted = [results[row][1] for row in release.accepted if read[row].weight]
        combine, metrics = self.strategy.fit_metrics_aggregation_fn, {}
        if combine and accepted:
            metrics = combine([(result.num_examples, result.metrics) for result in accepted])
        parameters = ndarrays_to_parameters([array.numpy() for array in release.arrays.values()])
        return parameters, {**metrics, **release.figures}

    def _send_out(self, model: Snapshot) -> None:
        if not model:
            cause = "it is empty, so there is nothing to measure an update from"
            raise InputError.at("initial_arrays", cause, "Give the model's starting weights")
        self._sent_out = model
        if list(self._names) != list(model):
            if self._model is None:
                self._names = array_roles.guessed_names(_tensors(model))
            else:
                self._names = array_roles.names_in(self._model, _tensors(model))
                self._frozen = array_roles.frozen_in(self._model, self._names)

    def _release(self, number: int, replies: Sequence[Reply], failures: Sequence[str]) -> Release:
        """Aggregate a round. `failures` are the reasons of the clients that sent an error."""
        current, causes = _tensors(self._sent_out), [f"it failed: {why}" for why in failures]
        for cause in causes:
            _LOG.warning("A node is left out: %s", cause)
        models: dict[int, dict[str, Tensor]] = {}
        senders: dict[int, tuple[int, float]] = {}

        def leave_out(row: int, cause: object) -> None:
            _LOG.warning("Node %s is left out: %s", replies[row].node, cause)
            causes.append(str(cause))

        for row, reply in enumerate(replies):
            try:
                model, sender = _checked(reply, current), self._sender(reply, row)
                if any(
                    s[0] == sender[0] or replies[r].node == reply.node for r, s in senders.items()
                ):
                    raise ValueError("its site has answered already")
                models[row], senders[row] = model, sender
            except (TypeError, ValueError, EOFError) as error:
                leave_out(row, error)
        if self._model is None and not self._rounds:
            _warn_of_unchanged(current, list(models.values()))
        if self.takes_parts:
            models = {row: current | model for row, model in models.items()}
        moving = [name for name, array in current.items() if self._moves(name, array)]
        for row in list(models):
            if lacking := [name for name in moving if name not in models[row]]:
                leave_out(row, f"it lacks the model's {listing(lacking, _NAMES_SHOWN)}")
                del models[row], senders[row]
        self._count_round(bool(models), causes)
        released = self._aggregated(number, current, moving, models, senders)
        self._rounds += 1
        return Release(
            current | released, list(models), self._figures() | {"left-out": len(causes)}
        )

    def _aggregated(
        self,
        number: int,
        current: Mapping[str, Tensor],
        moving: Sequence[str],
        models: Mapping[int, Mapping[str, Tensor]],
        senders: Mapping[int, tuple[int, float]],
    ) -> dict[str, Tensor]:
        def renamed(arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {self._names[name]: arrays[name] for name in moving}

        start = renamed(current)
        layout = Layout.of_arrays(start, [name for name in start if array_roles.is_statistic(name)])
        rows = torch.empty(len(models), layout.size)
        for row, model in zip(rows, models.values(), strict=True):
            row.copy_(layout.pack(renamed(model)))
        clients, counts = [own[0] for own in senders.values()], [own[1] for own in senders.values()]
        updates = Updates.by_count(number, layout, layout.pack(start), clients, rows, counts)
        released = layout.unpack(self._aggregator(updates))
        self.notes = updates.notes
        return {name: released[self._names[name]] for name in moving}

    def _moves(self, name: str, array: Tensor) -> bool:
        """Return whether an array is aggregated. Counters cannot carry noise, so they are not."""
        is_count = self._names[name].endswith("num_batches_tracked")
        return array.is_floating_point() and not is_count and name not in self._frozen

    def _count_round(self, has_replies: bool, causes: Sequence[str]) -> None:
        if has_replies:
            self._empty_rounds, self._causes = 0, Counter()
            return
        has_trained = self._rounds > self._empty_rounds
        self._empty_rounds += 1
        self._causes.update(causes)
        if self._empty_rounds >= (_EMPTY_ROUNDS_LATER if has_trained else _EMPTY_ROUNDS_AT_FIRST):
            raise self._no_replies()

    def _no_replies(self) -> InputError:
        cause = "No client answered"
        if self._causes:
            cause = f"The commonest cause: {self._causes.most_common(1)[0][0]}"
        return InputError.at(
            type(self).__name__,
            f"no reply could be used in the last {plural(self._empty_rounds, 'round')}, so the "
            f"model gets nothing but noise. {cause}",
            "Mend that at the clients, and run again",
        )

    def _sender(self, reply: Reply, row: int) -> tuple[int, float]:
        """Return the client's number for the hook and its weight. A `ValueError` leaves it out."""
        if not reply.weight:
            raise ValueError("its reply has no positive weight")
        return row, reply.weight

    def _figures(self) -> dict[str, float]:
        """Return what the round's metrics say of the defence."""
        return {name.replace("_", "-"): float(value) for name, value in self.notes.items()}


def _warn_of_unchanged(sent: Mapping[str, Tensor], replies: Sequence[Mapping[str, Tensor]]) -> None:
    """Log the arrays that no client trained. The replies are private, so they decide nothing."""
    unchanged = [
        name
        for name, array in sent.items()
        if array.is_floating_point()
        and all(name not in own or own[name].equal(array.to(own[name].dtype)) for own in replies)
    ]
    if replies and unchanged:
        names = listing(unchanged, _NAMES_SHOWN)
        _LOG.warning(
            "No client trained %s. Give model=, so that frozen arrays get no noise.", names
        )


def _tensors(arrays: Snapshot) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _checked(reply: Reply, current: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a reply's arrays, which may be a part of the model, or raise what is wrong."""
    arrays = _tensors(reply.model)
    if not arrays:
        raise ValueError("it holds no arrays")
    if odd := [n for n, a in arrays.items() if n not in current or a.shape != current[n].shape]:
        names = listing(list(map(repr, odd)), _NAMES_SHOWN)
        raise ValueError(f"the model has no array of the name and shape of its {names}")
    if not all(finite_rows(array.float().reshape(1, -1))[0] for array in arrays.values()):
        raise ValueError("its model holds a NaN or an infinity")
    return arrays
