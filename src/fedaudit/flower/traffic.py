"""Following all that passes between a server and its nodes, beside the rounds' own updates."""

import inspect
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from flwr.app import Error, Message, MessageType
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes
from flwr.common.constant import MessageTypeLegacy
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid

from fedaudit.federation.recording.extras import UNSEEN, WEIGHT, could_hold_records
from fedaudit.federation.recording.writer import RecordingWriter
from fedaudit.flower.contents import as_error, error_text, status_text, values_in
from fedaudit.flower.messages import (
    LEGACY_WEIGHT_KEY,
    Reply,
    Request,
    SiteNames,
    Snapshot,
    disclosed_by,
)
from fedaudit.flower.signing import is_query, queries_answered, signature_of, task_of

_LISTENER = "_fedaudit_traffic"
_UNKNOWN_NODE = "unknown"
_LEGACY_MODEL = "fitres.parameters"


class Traffic:
    """Gives a writer the requests and replies of a run. It changes none, and raises nothing."""

    def __init__(
        self, writer: RecordingWriter, names: SiteNames, record_key: str, weight_key: str
    ) -> None:
        self.global_model = Snapshot({})
        self._lock = threading.RLock()  # A legacy server has a thread for each client.
        self._writer, self._names = writer, names
        self._record_key, self._weight_key = record_key, weight_key
        self._training: set[str] = set()
        self._awaited: dict[str, dict[str, object]] = {}
        """What each node's reply to training held, until the round takes it as an update."""
        self._arrived: dict[str, Reply] = {}
        """Each of those replies as it came, since a loop may change it before the round does."""
        self._seen: WeakValueDictionary[int, Message] = WeakValueDictionary()
        self._queries = Counter[str]()
        self._is_listening = False

    def listen_to(self, grid: Any) -> None:
        """Follow a grid's messages from now on, also those that no strategy sends."""
        if not hasattr(grid, "send_and_receive") or not hasattr(grid, "__dict__"):
            return
        if _LISTENER not in vars(grid):
            for name in ("send_and_receive", "push_messages", "pull_messages"):
                if hasattr(grid, name):
                    setattr(grid, name, _relayed(grid, name))
        setattr(grid, _LISTENER, self)
        self._is_listening = True

    def listen_to_callers_grid(self) -> None:
        """Follow the grid of the ServerApp in which this is called, if there is one."""
        grids = (names.get("grid") for names in callers_variables())
        self.listen_to(next((grid for grid in grids if isinstance(grid, Grid)), None))

    def expect_updates(self, nodes: Iterable[object]) -> None:
        """Leave these nodes' next replies to the round, and note any that the last one dropped."""
        with self._recording():
            self._training, dropped, self._awaited = set(map(str, nodes)), self._awaited, {}
            self._arrived = {}
            for node, values in dropped.items():
                self._add(node, MessageType.TRAIN, values)

    def as_update(self, reply: Reply) -> Reply:
        """Return a reply for the round as it came, whatever the strategy was shown of it."""
        values = self._awaited.pop(reply.node, {})
        if values.pop(_LEGACY_MODEL, None) is None:
            return self._arrived.pop(reply.node, reply)
        if values.get(LEGACY_WEIGHT_KEY) == reply.weight:
            del values[LEGACY_WEIGHT_KEY]
        return replace(reply, extras=values)

    def note_requests(self, messages: Iterable[Message]) -> None:
        with self._recording():
            new = (message for message in self._unseen(messages) if message.has_content())
            self._send_out(
                (task_of(message), str(message.metadata.dst_node_id), Request.of_message(message))
                for message in new
            )

    def note_replies(self, replies: Iterable[Message]) -> None:
        with self._recording():
            for reply in self._unseen(replies):
                self._receive(reply)

    def note_instructions(
        self, task: str, instructions: Sequence[tuple[ClientProxy, FitIns | EvaluateIns]]
    ) -> None:
        """Follow a legacy strategy's clients through their grid, or else note what they get."""
        with self._recording():
            for client, _ in instructions:
                self.listen_to(getattr(client, "grid", None))
            if not self._is_listening:
                self._send_out((task, c.cid, Request.of_instruction(i)) for c, i in instructions)

    def note_results(
        self, task: str, results: Iterable[tuple[ClientProxy, FitRes | EvaluateRes] | BaseException]
    ) -> None:
        """Note a legacy strategy's evaluations and failures, unless a grid has shown them."""
        with self._recording():
            for result in () if self._is_listening else results:
                if isinstance(result, BaseException):
                    error = next((arg for arg in result.args if isinstance(arg, Error)), None)
                    self._add(_UNKNOWN_NODE, task, error_text(error or as_error(result)))
                    continue
                client, answer = result
                values = {**answer.metrics, **status_text(answer.status.message)}
                if isinstance(answer, EvaluateRes):
                    values = {"loss": [answer.loss, values.pop("loss", None)], **values}
                    values.setdefault("num_examples", WEIGHT)
                else:
                    values["parameters"] = answer.parameters.tensors
                self._add(client.cid, task, values)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:  # Whatever it is, it must not end the training.
                self._writer.lose_message(error)
            self._writer.save()

    def _unseen(self, messages: Iterable[Message]) -> Iterator[Message]:
        for message in messages:
            if id(message) not in self._seen:
                self._seen[id(message)] = message
                yield message

    def _receive(self, reply: Message) -> None:
        node, task = str(reply.metadata.src_node_id), task_of(reply)
        signature = signature_of(reply)
        self._queries[node] += is_query(reply)
        if queries_answered(reply) > self._queries[node]:
            self._queries[node] = queries_answered(reply)
            self._add(node, MessageType.QUERY, {"unrecorded replies": UNSEEN}, signature)
        if task == MessageType.TRAIN and node in self._training and reply.has_content():
            # Secure aggregation takes several replies to deliver one update.
            if RECORD_KEY_CONFIGS not in reply.content:
                self._training.remove(node)
            self._awaited.setdefault(node, {}).update(values_in(reply.content))
            keys = self._record_key, self._weight_key
            self._arrived[node] = Reply.of_message(reply, self.global_model, *keys)
        elif task == MessageTypeLegacy.GET_PARAMETERS and reply.has_content():
            sent = Request.of_message(reply)
            if sent.model:
                self._writer.add_site_model(self._sender(node, signature), task, sent.model)
            self._add(node, task, values_in(reply.content, [sent.key]), signature)
        else:
            self._add(node, task, disclosed_by(reply, self._weight_key), signature)

    def _add(
        self, node: str, task: str, values: Mapping[str, object], signature: str | None = None
    ) -> None:
        self._writer.add_extras(self._sender(node, signature), task, values)

    def _sender(self, node: str, signature: str | None) -> str:
        name = self._names.of_node(node, signature)
        if name != (unsigned := SiteNames.unsigned(node)):
            self._writer.rename_sender(unsigned, name)
        return name

    def _send_out(self, requests: Iterable[tuple[str, str, Request]]) -> None:
        recipients: dict[tuple[str, tuple[tuple[str, bytes], ...]], list[str]] = defaultdict(list)
        for task, node, request in requests:
            self._writer.add_extras(None, task, could_hold_records(request.others))
            if not request.model.is_part_of(self.global_model):
                model = tuple(request.model.serialised.items())
                recipients[task, model].append(self._names.of_node(node, None))
        for (task, model), sites in recipients.items():
            self._writer.add_sent_out(task, Snapshot(dict(model)), sites)


def _relayed(grid: Any, name: str) -> Callable[..., Any]:
    """Return a grid's method, which now also shows its messages to the grid's listener."""
    method = getattr(grid, name)

    def relay(*args: Any, **options: Any) -> Any:
        traffic: Traffic = getattr(grid, _LISTENER)
        if name != "pull_messages":
            messages = list(args[0] if args else options.pop("messages"))
            traffic.note_requests(messages)
            args = (messages, *args[1:])
        result = method(*args, **options)
        if name != "push_messages":
            result = list(result)
            traffic.note_replies(result)
        return result

    return relay


def callers_variables() -> Iterator[Mapping[str, Any]]:
    """Yield the local variables of each function that is under way, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_locals
