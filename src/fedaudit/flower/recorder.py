"""A strategy that records the strategy inside it."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.common import FitIns, Parameters, Scalar
from flwr.server import ClientManager, LegacyContext, Server
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.flower.claims import claim_of, clip_norm_of
from fedaudit.flower.defenses import CentralDP
from fedaudit.flower.messages import (
    LegacyFailures,
    LegacyResults,
    Reply,
    Request,
    SiteNames,
    Snapshot,
    is_secure_sum,
)
from fedaudit.flower.strategies import DEFAULT_WEIGHT_KEY, AnyStrategy, Wrapper, layers, setting_of
from fedaudit.flower.traffic import Traffic, callers_variables
from fedaudit.support.errors import InputError

_LOG = logging.getLogger("flwr")


@dataclass
class _OpenRound:
    """What is known of a round before its aggregation."""

    before: Snapshot = field(default_factory=lambda: Snapshot({}))
    asked: int = 0
    updates: list[Update] = field(default_factory=list)
    clip_norm: float | None = None
    is_secure: bool = False
    error: Exception | None = None


class Recorder(Wrapper):
    """Writes a recording of any strategy's rounds, and leaves its results as they are.

    It takes a strategy from `flwr.serverapp.strategy` or from the legacy `flwr.server.strategy`.
    Put it outermost, so that it sees the updates before any clipping and the model after any
    noise. From when it is made, it also notes the name and size of all else that the nodes send
    to the ServerApp. What cannot be written is logged as an error, and training goes on, except
    that a `CentralDP` releases no round which the recording cannot count.

    Args:
        strategy: The strategy to record.
        directory: A new or empty folder on the server, or that of an interrupted run. A `CentralDP`
            counts that run's rounds, whichever model this one starts from.
        every: Keep every nth round only.
        global_only: Keep no site's update.
    """

    def __init__(
        self,
        strategy: AnyStrategy,
        directory: str | os.PathLike[str],
        *,
        every: int = 1,
        global_only: bool = False,
    ) -> None:
        super().__init__(strategy)
        self._writer = RecordingWriter(
            directory, every=every, global_only=global_only, source="flower", alarm=_LOG.error
        )
        self._accounted = [layer for layer in layers(strategy) if isinstance(layer, CentralDP)]
        for defense in self._accounted:
            defense.continue_after(self._writer.earlier)
        self._configure: Any = getattr(strategy, "configure_train", None)
        self._aggregate: Any = getattr(strategy, "aggregate_train", None)
        self._names = SiteNames()
        self._weight_key = setting_of(strategy, "weighted_by_key", DEFAULT_WEIGHT_KEY)
        self._record_key = setting_of(strategy, "arrayrecord_key", "arrays")
        self._traffic = Traffic(self._writer, self._names, self._record_key, self._weight_key)
        self._traffic.listen_to_callers_grid()
        self._requests: dict[int, str] = {}
        self._number = 0
        self._round = _OpenRound()
        self._idle_rounds: list[int] = []
        self._last_round: int | None = None

    def __getattr__(self, name: str) -> Any:
        """Return the strategy's attribute, which a server of the user's own may read."""
        if name.startswith("_") or name == "strategy":
            raise AttributeError(name)
        return getattr(self.strategy, name)

    @property
    def lost_rounds(self) -> tuple[int, ...]:
        """The rounds that could not be written, as on a full disk."""
        return tuple(self._writer.lost)

    def mark_unlearning(self, site: str, server_round: int | None = None) -> None:
        """Say that a round, by default the next, carries out this site's request to forget."""
        self._requests[self._number + 1 if server_round is None else server_round] = site

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the wrapped strategy's own `start`. A second call goes on with the recording."""
        self._require_start()
        given = dict(zip(("grid", "initial_arrays"), args, strict=False)) | kwargs
        self._traffic.listen_to(given.get("grid"))
        if isinstance(arrays := given.get("initial_arrays"), ArrayRecord):
            self._writer.start_from(Snapshot.of_record(arrays))
        with self._listening():
            result: Result = self.strategy.start(*args, **kwargs)
        self.close()
        return result

    def close(self) -> None:
        """Mark the run as finished. Only a training loop of the user's own needs to call it."""
        self._writer.close()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._traffic.listen_to(grid)
        self._traffic.global_model = before = Snapshot.of_record(arrays)
        self._writer.start_from(before)
        messages = list(self._configure(server_round, arrays, config, grid))
        self._open(before, [Request.of_message(message).model for message in messages])
        self._traffic.expect_updates(message.metadata.dst_node_id for message in messages)
        self._traffic.note_requests(messages)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        self._traffic.note_replies(replies)
        self._take(
            Reply.of_message(reply, self._round.before, self._record_key, self._weight_key)
            for reply in replies
            if reply.has_content()
        )
        arrays, metrics = self._aggregate(server_round, replies)
        self._write(server_round, lambda: None if arrays is None else Snapshot.of_record(arrays))
        return arrays, metrics

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        for client in client_manager.all().values() if client_manager is not None else ():
            self._traffic.listen_to(getattr(client, "grid", None))
        return super().initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._traffic.global_model = before = Snapshot.of_parameters(parameters)
        self._writer.start_from(before)
        self._round = _OpenRound(before)
        self._last_round = _planned_rounds()
        if self._last_round is None and not self._number:
            _LOG.warning("Call the Recorder's close() after the last round, or no audit can pass.")
        instructions: list[tuple[ClientProxy, FitIns]]
        instructions = self.strategy.configure_fit(server_round, parameters, client_manager)
        if instructions:
            for idle in self._idle_rounds:  # Written only now, since the run may end in them.
                self._write(idle, lambda: None)
            self._idle_rounds = []
            self._open(before, [Request.of_instruction(sent).model for _, sent in instructions])
            self._traffic.expect_updates(client.cid for client, _ in instructions)
            self._traffic.note_instructions(MessageType.TRAIN, instructions)
        else:  # Flower then skips the aggregation.
            self._idle_rounds.append(server_round)
            self._close_after(server_round)
        return list(instructions)

    def aggregate_fit(
        self, server_round: int, results: LegacyResults, failures: LegacyFailures
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        if is_secure_sum(results, self._round.before):
            self._round.is_secure = True
            self._writer.keep_no_updates()
        self._traffic.note_results(MessageType.TRAIN, failures)
        self._take(Reply.of_result(client, result) for client, result in results)
        released, metrics = self.strategy.aggregate_fit(server_round, results, failures)
        self._write(server_round, lambda: Snapshot.of_parameters(released) if released else None)
        self._close_after(server_round)
        return released, metrics

    def configure_evaluate(self, *args: Any, **by_name: Any) -> Any:
        requests = list(super().configure_evaluate(*args, **by_name))
        if self._is_current:
            self._traffic.note_requests(requests)
        else:
            self._traffic.note_instructions(MessageType.EVALUATE, requests)
        return requests

    def aggregate_evaluate(  # type: ignore[override]
        self, server_round: int, replies: Any = None, *failures: Any, **by_name: Any
    ) -> Any:
        if self._is_current:
            replies = list(replies)
            self._traffic.note_replies(replies)
        else:
            lists = (replies or (), *failures, *by_name.values())
            self._traffic.note_results(MessageType.EVALUATE, chain.from_iterable(lists))
        return super().aggregate_evaluate(server_round, replies, *failures, **by_name)

    def _open(self, global_model: Snapshot, sent: Sequence[Snapshot]) -> None:
        """Start a round from the model that the sites get, which a strategy may have altered."""
        is_common = all(model.serialised == sent[0].serialised for model in sent)
        if sent and is_common and sent[0].keys() == global_model.keys():
            self._traffic.global_model = global_model = sent[0]
        self._round = _OpenRound(global_model, len(sent))

    def _take(self, replies: Iterable[Reply]) -> None:
        """Keep the replies before the aggregation, since strategies change them in place."""
        try:
            taken = [self._traffic.as_update(reply) for reply in replies]
            named = zip(self._names.of(taken), taken, strict=True)
            updates = []
            for name, reply in named:
                self._writer.rename_sender(SiteNames.unsigned(reply.node), name)
                updates.append(reply.as_update(name))
            self._round.updates = sorted(updates, key=lambda update: update.site)
            self._round.clip_norm = clip_norm_of(self.strategy)
        except Exception as error:  # Whatever it is, it must not end the training.
            self._round.error = error

    def _write(self, server_round: int, released: Callable[[], Snapshot | None]) -> None:
        """Write the open round. `released` gives the new global model, or None for the old one."""
        self._traffic.expect_updates(())
        self._number, current = max(self._number + 1, server_round), self._round
        try:
            claim, notes = claim_of(self.strategy, current.clip_norm)
            self._writer.claim = claim or self._writer.claim
            if current.error is not None:
                raise current.error
            self._traffic.global_model = after = released() or current.before
            self._writer.add_round(
                self._number,
                current.before,
                after,
                current.updates,
                failed=max(0, current.asked - len(current.updates)),
                notes=notes,
                unlearning=self._requests.get(self._number),
                secure_aggregation=current.is_secure,
            )
        except Exception as error:  # As above.
            self._writer.lose_round(self._number, error)
        self._round = _OpenRound(current.before)
        self._writer.save()
        if not self._writer.counts_every_round and any(own.spent for own in self._accounted):
            cause = f"round {self._number} is not released, since a restart would not count its ε"
            raise InputError.at("Recorder", cause, "Make room for the recording, and restart")

    def _close_after(self, server_round: int) -> None:
        if server_round == self._last_round:
            self.close()

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """Route the strategy's calls to itself through here, as it may have a loop of its own."""
        hooks = {"configure_train": self.configure_train, "aggregate_train": self.aggregate_train}
        attributes = vars(self.strategy)
        shadowed = {name: attributes[name] for name in hooks.keys() & attributes.keys()}
        attributes.update(hooks)
        try:
            yield
        finally:
            for name in hooks:
                del attributes[name]
            attributes.update(shadowed)


def _planned_rounds() -> int | None:
    """Return how many rounds the calling server or workflow will run.

    The legacy interface tells a strategy neither that nor when the run ends, so this looks at the
    callers' arguments: `Server.fit(num_rounds)`, or a workflow's `LegacyContext`.
    """
    for names in callers_variables():
        if isinstance(names.get("self"), Server) and isinstance(names.get("num_rounds"), int):
            return int(names["num_rounds"])
        if isinstance(context := names.get("context"), LegacyContext):
            return context.config.num_rounds
    return None
