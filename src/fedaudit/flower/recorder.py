"""A strategy that records the strategy inside it."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.flower.messages import SiteNames, Snapshot, record_count
from fedaudit.flower.strategies import Wrapper, claim_of, weight_key


class Recorder(Wrapper):
    """Writes a recording of any strategy's rounds, and leaves its results as they are.

    Put it outermost, so that it sees the updates before any clipping and the model after any
    noise. A round that cannot be written is logged as an error, and training goes on.

    Args:
        directory: A new or empty folder on the server.
        every: Keep every nth round only.
        global_only: Keep no site's update.
    """

    def __init__(
        self,
        strategy: Strategy,
        directory: str | os.PathLike[str],
        *,
        every: int = 1,
        global_only: bool = False,
    ) -> None:
        super().__init__(strategy)
        self._writer = RecordingWriter(
            directory,
            every=every,
            global_only=global_only,
            source="flower",
            alarm=logging.getLogger("flwr").error,
        )
        self._configure, self._aggregate = strategy.configure_train, strategy.aggregate_train
        self._names = SiteNames()
        self._requests: dict[int, str] = {}
        self._number = 0
        self._asked = 0
        self._before = Snapshot(ArrayRecord())

    @property
    def lost_rounds(self) -> tuple[int, ...]:
        """The rounds that could not be written, as on a full disk."""
        return tuple(self._writer.lost)

    def mark_unlearning(self, site: str, server_round: int | None = None) -> None:
        """Say that a round, by default the next, carries out this site's request to forget."""
        self._requests[self._number + 1 if server_round is None else server_round] = site

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the wrapped strategy's own `start`. A second call goes on with the recording."""
        with self._listening():
            result = self.strategy.start(*args, **kwargs)
        self.close()
        return result

    def close(self) -> None:
        """Mark the run as finished. Only a loop that does without `start` needs to call it."""
        self._writer.close()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._before = Snapshot(arrays)
        messages = list(self._configure(server_round, arrays, config, grid))
        self._asked = len(messages)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        # Strategies change the replies in place, so these are taken first.
        updates = self._updates([reply for reply in replies if reply.has_content()])
        arrays, metrics = self._aggregate(server_round, replies)
        self._number = max(self._number + 1, server_round)
        try:
            self._writer.claim, notes = claim_of(self.strategy)
            self._writer.add_round(
                self._number,
                self._before,
                self._before if arrays is None else Snapshot(arrays),
                updates,
                failed=max(0, self._asked - len(updates)),
                notes=notes,
                unlearning=self._requests.get(self._number),
            )
        except Exception as error:  # Whatever it is, it must not end the training.
            self._writer.lose_round(self._number, error)
        return arrays, metrics

    def _updates(self, replies: list[Message]) -> list[Update]:
        key = weight_key(self.strategy)
        counts = (record_count(reply, key) for reply in replies)
        updates = [
            Update(name, Snapshot.of_reply(reply), 0 if count is None else round(count))
            for name, reply, count in zip(self._names.of(replies), replies, counts, strict=True)
        ]
        return sorted(updates, key=lambda update: update.site)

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
