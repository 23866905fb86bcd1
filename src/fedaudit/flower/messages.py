"""Reading what Flower's clients send, under either interface: the model, its weight, the site."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from math import inf
from typing import Self

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.common import EvaluateIns, FitIns, FitRes, Parameters, bytes_to_ndarray
from flwr.server.client_proxy import ClientProxy

from fedaudit.federation.recording.extras import WEIGHT
from fedaudit.federation.recording.format import LONGEST_NAME, tidy_name
from fedaudit.federation.recording.updates import Update
from fedaudit.flower.contents import (
    error_text,
    status_text,
    values_in,
)
from fedaudit.flower.signing import SIGNATURE, signature_of, task_of
from fedaudit.support.arrays import Array

LegacyResults = list[tuple[ClientProxy, FitRes]]
LegacyFailures = list[tuple[ClientProxy, FitRes] | BaseException]

LEGACY_WEIGHT_KEY = "num_examples"
_MODEL_KEYS = ("arrays", "fitins.parameters", "evaluateins.parameters")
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
        """Name a legacy list of arrays by position, as Flower does in a message."""
        return cls({str(place): data for place, data in enumerate(parameters.tensors)})

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return sum(map(len, self.serialised.values()))

    def is_part_of(self, model: "Snapshot") -> bool:
        return self.serialised.items() <= model.serialised.items()

    def __getitem__(self, name: str) -> Array:
        return bytes_to_ndarray(self.serialised[name])

    def __contains__(self, name: object) -> bool:
        return name in self.serialised

    def __iter__(self) -> Iterator[str]:
        return iter(self.serialised)

    def __len__(self) -> int:
        return len(self.serialised)


@dataclass(frozen=True, eq=False)
class Request:
    """What a server sends a client, the same under both interfaces."""

    model: Snapshot
    others: Mapping[str, object]
    key: str = ""
    """The key of the model's record."""

    @classmethod
    def of_message(cls, message: Message) -> Self:
        """Read a message with content. Its model has the usual key, or else is the largest."""
        content = message.content
        records = {key: Snapshot.of_record(record) for key, record in content.array_records.items()}
        key = max(records, key=lambda key: (key in _MODEL_KEYS, records[key].size), default="")
        return cls(records.get(key, Snapshot({})), values_in(content, [key]), key)

    @classmethod
    def of_instruction(cls, instruction: FitIns | EvaluateIns) -> Self:
        return cls(Snapshot.of_parameters(instruction.parameters), instruction.config)


@dataclass(frozen=True, eq=False)
class Reply:
    """A client's answer to a request to train, the same under both interfaces."""

    node: str
    signature: str | None
    """The site's name, if `site_name_mod` signed the reply."""
    model: Snapshot
    weight: float | None
    """Its weight in the mean, or None if that is missing or out of range."""
    extras: Mapping[str, object] = field(default_factory=dict)
    """All else that it holds."""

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
        model, model_keys = _model_in(content, sent_out, record_key)
        weights = (_weight(metrics.get(weight_key)) for metrics in content.metric_records.values())
        weight = next((weight for weight in weights if weight is not None), None)
        extras = values_in(content, model_keys)
        if weight is not None and _weight(extras.get(weight_key)) == weight:
            del extras[weight_key]
        return cls(str(reply.metadata.src_node_id), signature_of(reply), model, weight, extras)

    @classmethod
    def of_result(cls, client: ClientProxy, result: FitRes) -> Self:
        _, is_signed, name = result.status.message.partition(SIGNATURE)
        return cls(
            client.cid,
            name if is_signed else None,
            Snapshot.of_parameters(result.parameters),
            _weight(result.num_examples),
            status_text(result.status.message) | dict(result.metrics),
        )

    @property
    def site(self) -> str:
        """The name that it claims, or else its node's."""
        return (
            SiteNames.unsigned(self.node) if self.signature is None else tidy_name(self.signature)
        )

    def as_update(self, site: str) -> Update:
        return Update(site, self.model, self.weight or 0, extras=self.extras)


def disclosed_by(reply: Message, weight_key: str) -> dict[str, object]:
    """Return all that a reply holds which is no round's update, by name."""
    if reply.has_error():
        return error_text(reply.error)
    values = values_in(reply.content)
    if task_of(reply) == MessageType.EVALUATE:
        key = LEGACY_WEIGHT_KEY if "evaluateres.status" in reply.content else weight_key
        if _weight(values.get(key)) is not None:
            values[key] = WEIGHT
    return values


def is_secure_sum(results: LegacyResults, sent_out: Snapshot) -> bool:
    """Return whether all results hold one object, the mean, as secure aggregation leaves them."""
    models = [result.parameters for _, result in results]
    is_one = len(models) > 1 and all(model is models[0] for model in models)
    return is_one and Snapshot.of_parameters(models[0]).serialised != sent_out.serialised


def _weight(value: object) -> float | None:
    if isinstance(value, int | float | np.integer | np.floating) and 0 <= value < _LARGEST_WEIGHT:
        return float(value)
    return None


def _model_in(
    content: RecordDict, sent_out: Snapshot, record_key: str
) -> tuple[Snapshot, list[str]]:
    """Return the model in a reply, and the keys of the one or more records that hold it.

    Control variates have the model's names and shapes. The model is then the record under the
    key that it was sent with, or else the one nearest to what was sent.
    """
    records = {key: Snapshot.of_record(record) for key, record in content.array_records.items()}
    if len(records) < 2:
        return next(iter(records.values()), Snapshot({})), list(records)

    def rank(key: str) -> tuple[bool, bool, float]:
        is_unrelated = records[key].keys().isdisjoint(sent_out)
        is_decided = is_unrelated or key == record_key
        return is_unrelated, not is_decided, 0 if is_decided else _distance(records[key], sent_out)

    first, *others = sorted(records, key=rank)
    arrays, keys = dict(records[first].serialised), [first]
    for key in others:
        if records[key].keys() <= sent_out.keys() - arrays.keys():
            arrays |= records[key].serialised
            keys.append(key)
    return Snapshot(arrays), keys


def _distance(arrays: Snapshot, model: Snapshot) -> float:
    """Return the mean, over the arrays that both have, of the mean absolute difference."""
    try:
        pairs = [(arrays[name], model[name]) for name in arrays if name in model]
        means = [np.abs(a.reshape(b.shape) - b.astype(float)).mean() for a, b in pairs]
    except (TypeError, ValueError, EOFError):
        return inf
    return float(np.nan_to_num(np.mean(means), nan=inf))


class SiteNames:
    """The name of each node that replies. A node keeps the first that it is given."""

    def __init__(self) -> None:
        self._of_node: dict[str, str] = {}

    @staticmethod
    def unsigned(node: str) -> str:
        return f"node {node}"

    def of_node(self, node: str, signature: str | None) -> str:
        """Return the name under which a node trains, or else the one that it claims."""
        return self._of_node.get(node) or tidy_name(signature or self.unsigned(node))

    def of(self, replies: Sequence[Reply]) -> list[str]:
        """Return distinct names. A node may take over that of a silent one, as after a restart."""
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
