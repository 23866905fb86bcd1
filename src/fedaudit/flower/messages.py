"""Reading what Flower's clients send, under either interface: the model, its weight, the site."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from math import inf
from typing import Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import FitRes, Parameters, bytes_to_ndarray
from flwr.server.client_proxy import ClientProxy

from fedaudit.federation.recording.format import LONGEST_NAME, tidy_name
from fedaudit.federation.recording.writer import Update
from fedaudit.support.arrays import Array

LegacyResults = list[tuple[ClientProxy, FitRes]]
LegacyFailures = list[tuple[ClientProxy, FitRes] | BaseException]

_RECORD = "fedaudit"
_KEY = "site"
_LEGACY_STATUS = "fitres.status"
_SIGNATURE = "\nfedaudit site: "
_ROOM_FOR_NUMBER = 10
_LARGEST_WEIGHT = 2**40


class Snapshot(Mapping[str, Array]):
    """Arrays as they are now, whatever a strategy or a client later does to their record.

    Flower holds an array as immutable bytes, so nothing is copied until an array is asked for.
    """

    def __init__(self, serialised: Mapping[str, bytes]) -> None:
        self.serialised = dict(serialised)

    @classmethod
    def of_record(cls, record: ArrayRecord) -> Self:
        # A legacy message with no parameters holds one array with no data.
        return cls({name: array.data for name, array in record.items() if array.data})

    @classmethod
    def of_parameters(cls, parameters: Parameters) -> Self:
        """A legacy list of arrays, named by position as Flower names them in a message."""
        return cls({str(place): data for place, data in enumerate(parameters.tensors)})

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(map(len, self.serialised.values()))

    def __getitem__(self, name: str) -> Array:
        return bytes_to_ndarray(self.serialised[name])

    def __contains__(self, name: object) -> bool:
        return name in self.serialised

    def __iter__(self) -> Iterator[str]:
        return iter(self.serialised)

    def __len__(self) -> int:
        return len(self.serialised)


@dataclass(frozen=True, eq=False)
class Reply:
    """A client's answer to a request to train, the same under both interfaces."""

    node: str
    signature: str | None
    """The site's name, if `site_name_mod` signed the reply."""
    model: Snapshot
    weight: float | None
    """None if it is missing or out of range."""
    further_arrays: int = 0

    @classmethod
    def of_message(
        cls, reply: Message, sent_out: Snapshot, record_key: str, weight_key: str
    ) -> Self:
        """Read a reply that has content.

        Args:
            sent_out: The model that the client received, which tells its record from others.
            record_key: The key under which that model was sent.
            weight_key: The metric that holds the weight.
        """
        content = reply.content
        model = _model_in(content, sent_out, record_key)
        arrays = sum(len(Snapshot.of_record(record)) for record in content.array_records.values())
        weights = (_weight(metrics.get(weight_key)) for metrics in content.metric_records.values())
        name = content.config_records.get(_RECORD, ConfigRecord()).get(_KEY)
        return cls(
            node=str(reply.metadata.src_node_id),
            signature=name if isinstance(name, str) else None,
            model=model,
            weight=next((weight for weight in weights if weight is not None), None),
            further_arrays=arrays - len(model),
        )

    @classmethod
    def of_result(cls, client: ClientProxy, result: FitRes) -> Self:
        _, is_signed, name = result.status.message.partition(_SIGNATURE)
        model = Snapshot.of_parameters(result.parameters)
        return cls(client.cid, name if is_signed else None, model, _weight(result.num_examples))

    @property
    def site(self) -> str:
        """The name that it claims, or else its node's."""
        return f"node {self.node}" if self.signature is None else tidy_name(self.signature)

    def as_update(self, site: str) -> Update:
        return Update(site, self.model, self.weight or 0, further_arrays=self.further_arrays)


def is_secure_sum(results: LegacyResults, sent_out: Snapshot) -> bool:
    """Secure aggregation hands a strategy one object, the mean, as every client's model."""
    models = [result.parameters for _, result in results]
    is_one = len(models) > 1 and all(model is models[0] for model in models)
    return is_one and Snapshot.of_parameters(models[0]).serialised != sent_out.serialised


def _weight(value: object) -> float | None:
    if isinstance(value, int | float | np.integer | np.floating) and 0 <= value < _LARGEST_WEIGHT:
        return float(value)
    return None


def _model_in(content: RecordDict, sent_out: Snapshot, record_key: str) -> Snapshot:
    """The model among a reply's array records, joined from several if it was split among them.

    Control variates have the model's names and shapes. The model is then the record under the
    key that it was sent with, or else the one nearest to what was sent.
    """
    records = {key: Snapshot.of_record(record) for key, record in content.array_records.items()}
    if len(records) < 2:
        return next(iter(records.values()), Snapshot({}))

    def rank(key: str) -> tuple[bool, bool, float]:
        is_unrelated = records[key].keys().isdisjoint(sent_out)
        is_decided = is_unrelated or key == record_key
        return is_unrelated, not is_decided, 0 if is_decided else _distance(records[key], sent_out)

    first, *others = (records[key] for key in sorted(records, key=rank))
    arrays = dict(first.serialised)
    for other in others:
        if other.keys() <= sent_out.keys() - arrays.keys():
            arrays |= other.serialised
    return Snapshot(arrays)


def _distance(arrays: Snapshot, model: Snapshot) -> float:
    """The mean, over the arrays that both have, of the mean absolute difference."""
    try:
        pairs = [(arrays[name], model[name]) for name in arrays if name in model]
        means = [np.abs(a.reshape(b.shape) - b.astype(float)).mean() for a, b in pairs]
    except (TypeError, ValueError, EOFError):
        return inf
    return float(np.nan_to_num(np.mean(means), nan=inf))


def site_name(context: Context) -> str | None:
    """The `site` of the SuperNode's `--node-config`, or else a simulation's `partition-id`."""
    config = context.node_config
    if _KEY in config:
        return str(config[_KEY])
    return f"client {config['partition-id']}" if "partition-id" in config else None


def site_name_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A client mod that signs each reply with the `site` of the SuperNode's `--node-config`.

    Without that key it takes `partition-id`, which Flower's simulation sets.
    """
    reply, name = call_next(message, context), site_name(context)
    if reply.has_content() and name is not None:
        # A legacy strategy never sees a record of ours, and might try to average a metric.
        if (status := reply.content.config_records.get(_LEGACY_STATUS)) is not None:
            status["message"] = f"{status['message']!s}{_SIGNATURE}{name}"
        else:
            reply.content[_RECORD] = ConfigRecord({_KEY: name})
    return reply


class SiteNames:
    """The name of each node that replies. A node keeps the first that it is given."""

    def __init__(self) -> None:
        self._of_node: dict[str, str] = {}

    def of(self, replies: Sequence[Reply]) -> list[str]:
        """Distinct names. A node may take over the name of a silent one, as after a restart."""
        nodes = [reply.node for reply in replies]
        taken: dict[str, int] = {}
        # Known nodes first, so that a newcomer cannot displace one by claiming its name.
        for row in sorted(range(len(nodes)), key=lambda row: nodes[row] not in self._of_node):
            node = nodes[row]
            claimed = self._of_node.get(node) or replies[row].site
            numbered = (f"{claimed[: LONGEST_NAME - _ROOM_FOR_NUMBER]} ({n})" for n in count(2))
            name = next(name for name in chain([claimed], numbered) if name not in taken)
            taken[name] = row
            self._of_node.setdefault(node, name)
        return sorted(taken, key=taken.__getitem__)
