"""Writing one request and its reply to a site's own recording."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from flwr.app import ConfigRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import MessageTypeLegacy
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, RECORD_KEY_STATE

from fedaudit.federation.recording.extras import could_hold_records
from fedaudit.federation.recording.site_writer import Masking, SiteWriter, site_folder
from fedaudit.flower.contents import as_error, error_text, values_in
from fedaudit.flower.messages import (
    LEGACY_WEIGHT_KEY,
    Reply,
    Request,
    SiteNames,
    disclosed_by,
)
from fedaudit.flower.signing import site_name, task_of

_LOG = logging.getLogger("flwr")
_ROUNDS_KEY = "num-server-rounds"
_LOSSES_RECORD = "fedaudit.lost"


@dataclass(frozen=True)
class SiteExchange:
    """The work of a `SiteRecorder`, whose arguments these are."""

    directory: Path
    sites: int
    rounds: int | None
    weight_key: str

    def record(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        """Pass the message to the app, record it and the answer, and return the answer."""
        request, number = None, 0
        with self._counting_losses(context):  # Read first, since the client may empty the message.
            request, number = Request.of_message(message), _round_of(message)
        task, is_masked = task_of(message), RECORD_KEY_CONFIGS in message.content

        def write(reply: Message) -> None:
            with self._counting_losses(context):
                if request is not None:
                    self._write(task, number, request, reply, context, is_masked=is_masked)

        try:
            reply = call_next(message, context)
        except Exception as error:  # The SuperNode sends its text to the server.
            write(Message(as_error(error), reply_to=message))
            raise
        write(reply)
        return reply

    @contextmanager
    def _counting_losses(self, context: Context) -> Iterator[None]:
        """Count a failure in the node's state, from where a later message can still write it."""
        try:
            yield
        except Exception as error:  # Whatever it is, it must not end the training.
            where = self.directory
            _LOG.error("RECORDING FAILED: a message was not written to %s: %s", where, error)
            context.state[_LOSSES_RECORD] = ConfigRecord({"messages": _losses(context) + 1})
        if _losses(context):
            with suppress(Exception):
                self._writer(context).count_lost(_losses(context))

    def _write(
        self,
        task: str,
        number: int,
        request: Request,
        reply: Message,
        context: Context,
        *,
        is_masked: bool,
    ) -> None:
        writer = self._writer(context)
        writer.add_extras(task, could_hold_records(request.others), from_server=True)
        if task == MessageType.TRAIN and request.model:
            sent = None
            if reply.has_content():
                key = LEGACY_WEIGHT_KEY if request.key.startswith("fitins") else self.weight_key
                sent = Reply.of_message(reply, request.model, request.key, key)
            else:
                writer.add_extras(task, error_text(reply.error), from_server=False)
            masking = _masking(context, sent) if is_masked else None
            number = max(number, writer.rounds_run + 1)
            update = sent.as_update(_name(context)) if sent else None
            for loss in writer.add_training(number, request.model, update, masking):
                _LOG.error("RECORDING INCOMPLETE in round %d: %s", number, loss)
            return
        if task == MessageType.EVALUATE and request.model:
            writer.add_global_model(max(number, writer.rounds_run), request.model)
        values = disclosed_by(reply, self.weight_key)
        if reply.has_content() and (own := Request.of_message(reply)).model:
            if task == MessageTypeLegacy.GET_PARAMETERS:
                writer.add_own_model(task, own.model)
                values = values_in(reply.content, [own.key])
            elif task == MessageType.TRAIN:
                _LOG.error("RECORDING INCOMPLETE: an update, and the request held no ArrayRecord.")
        writer.add_extras(task, values, from_server=False)

    def _writer(self, context: Context) -> SiteWriter:
        site = _name(context)
        folder = site_folder(self.directory, site, str(context.run_id))
        planned = self.rounds or context.run_config.get(_ROUNDS_KEY)
        rounds = planned if isinstance(planned, int) else None
        return SiteWriter(folder, "flower", str(context.run_id), site, self.sites, rounds)


def _name(context: Context) -> str:
    return site_name(context) or SiteNames.unsigned(str(context.node_id))


def _losses(context: Context) -> int:
    losses = context.state.config_records.get(_LOSSES_RECORD, ConfigRecord())
    return cast(int, losses.get("messages", 0))


def _round_of(message: Message) -> int:
    """Return the round, from a strategy's configuration or a legacy server's group."""
    stated = [config.get("server-round") for config in message.content.config_records.values()]
    numbers = (str(number) for number in (*stated, message.metadata.group_id))
    return next((int(number) for number in numbers if re.fullmatch(r"[0-9]{1,9}", number)), 0)


def _masking(context: Context, sent: Reply | None) -> Masking | None:
    """Return the terms that `secaggplus_mod` agreed to. None if the site does not run that mod."""
    state = cast(dict[str, float] | None, context.state.config_records.get(RECORD_KEY_STATE))
    if not state or sent is None:
        return None
    if not sent.model:
        _LOG.error("List the SiteRecorder after secaggplus_mod, which masks updates.")
    # The mod scales the model by the site's share of the largest weight, then cuts and rounds it.
    limit = state["clipping_range"] * state["max_weight"] / (sent.weight or 1)
    return Masking(int(state["threshold"]), limit, 2 * limit / state["target_range"])
