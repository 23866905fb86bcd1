"""A client mod with which a site records itself."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr.app import Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS

from fedaudit.federation.recording.site_writer import SiteWriter
from fedaudit.flower.messages import Reply, Snapshot, site_name
from fedaudit.flower.strategies import DEFAULT_WEIGHT_KEY
from fedaudit.support.errors import InputError

_LOG = logging.getLogger("flwr")
_MODEL_KEYS = ("arrays", "fitins.parameters", "evaluateins.parameters")
_LEGACY_WEIGHT_KEY = "num_examples"
_ROUNDS_KEY = "num-server-rounds"
_LONGEST_FOLDER_NAME = 40


class SiteRecorder:
    """A client mod that keeps the models which this site receives and sends.

    `fedaudit site` then needs nothing from the server. It works under both of Flower's interfaces
    and changes no message. List it after `secaggplus_mod`, which masks the update, and before any
    mod that clips or adds noise. What cannot be written is logged as an error.

    Args:
        directory: A folder at the site. Each run gets a folder in it, named by site and run.
        sites: How many sites the federation has, which Flower does not tell a client.
        rounds: How many rounds are planned, by default the run's `num-server-rounds`. The
            recording is finished once the site has been sent the last round's model to evaluate.
        weight_key: The metric in which a reply gives its weight.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        sites: int,
        rounds: int | None = None,
        weight_key: str = DEFAULT_WEIGHT_KEY,
    ) -> None:
        for name, value, least in (("sites", sites, 2), ("rounds", rounds or 1, 1)):
            if not isinstance(value, int) or value < least:
                raise InputError.at(
                    name, f"it is {value!r}", f"Give a whole number from {least} up"
                )
        self._directory = Path(directory).expanduser()
        self._sites, self._rounds, self._weight_key = sites, rounds, weight_key

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        kind = message.metadata.message_type.partition(".")[0]
        if kind not in (MessageType.TRAIN, MessageType.EVALUATE) or not message.has_content():
            return call_next(message, context)
        request, reply = None, None
        with self._only_logging():  # Read first, since the client may empty the message.
            request = _Request(message, is_training=kind == MessageType.TRAIN)
        try:
            reply = call_next(message, context)
            return reply
        finally:
            if request is not None:
                with self._only_logging():
                    self._record(request, reply, context)

    @contextmanager
    def _only_logging(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever it is, it must not end the training.
            where = self._directory
            _LOG.error("RECORDING FAILED: a message was not written to %s: %s", where, error)

    def _record(self, request: "_Request", reply: Message | None, context: Context) -> None:
        site, sent = site_name(context) or f"node {context.node_id}", None
        if request.is_training and reply is not None and reply.has_content():
            key = _LEGACY_WEIGHT_KEY if request.key.startswith("fitins") else self._weight_key
            sent = Reply.of_message(reply, request.model, request.key, key)
        if not request.model:  # As in the stages of secure aggregation that exchange keys.
            if sent is not None and sent.model:
                raise ValueError("the site sent an update, and the request held no ArrayRecord")
            return
        writer = self._writer(site, context)
        if not request.is_training:
            writer.add_global_model(max(request.number, writer.rounds_run), request.model)
            return
        if request.is_masked and sent is not None and not sent.model:
            _LOG.error("List the SiteRecorder after secaggplus_mod, which masks updates.")
        number = max(request.number, writer.rounds_run + 1)
        update = None if sent is None else sent.as_update(site)
        for loss in writer.add_training(
            number, request.model, update, secure_aggregation=request.is_masked
        ):
            _LOG.error("RECORDING INCOMPLETE in round %d: %s", number, loss)

    def _writer(self, site: str, context: Context) -> SiteWriter:
        label = re.sub(r"\W+", "-", site)[:_LONGEST_FOLDER_NAME]
        folder = self._directory / f"{label}-run-{context.run_id}"
        planned = self._rounds or context.run_config.get(_ROUNDS_KEY)
        rounds = planned if isinstance(planned, int) else None
        return SiteWriter(folder, "flower", str(context.run_id), site, self._sites, rounds)


class _Request:
    """What the server's message says: the global model, the round, and whether to mask."""

    def __init__(self, message: Message, *, is_training: bool) -> None:
        self.is_training, content = is_training, message.content
        records = {key: Snapshot.of_record(record) for key, record in content.array_records.items()}
        self.key = max(records, key=lambda key: (key in _MODEL_KEYS, records[key].size), default="")
        self.model = records.get(self.key, Snapshot({}))
        self.is_masked = RECORD_KEY_CONFIGS in content.config_records
        # Flower's strategies put the round in the configuration, and legacy servers in the group.
        stated = [config.get("server-round") for config in content.config_records.values()]
        numbers = (str(number) for number in (*stated, message.metadata.group_id))
        self.number = next((int(n) for n in numbers if re.fullmatch(r"[0-9]{1,9}", n)), 0)
