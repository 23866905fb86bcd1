"""Reading Flower's replies: the model, its weight, and the name of the site that sent it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from flwr.clientapp.typing import ClientAppCallable

from fedaudit.federation.recording.format import LONGEST_NAME, tidy_name
from fedaudit.support.arrays import Array

_RECORD = "fedaudit"
_KEY = "site"
_ROOM_FOR_NUMBER = 10


class Snapshot(Mapping[str, Array]):
    """A record's arrays as they are now, whatever a strategy later does to the record.

    Flower holds an array as immutable bytes, so nothing is copied until an array is asked for.
    """

    def __init__(self, record: ArrayRecord) -> None:
        self._record = ArrayRecord.from_array_dict(dict(record))

    @classmethod
    def of_reply(cls, reply: Message) -> Self | None:
        """The model in a reply, if it holds exactly one, as Flower's strategies demand."""
        records = list(reply.content.array_records.values())
        return cls(records[0]) if len(records) == 1 else None

    def __getitem__(self, name: str) -> Array:
        return self._record[name].numpy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._record)

    def __len__(self) -> int:
        return len(self._record)


def record_count(reply: Message, key: str) -> float | None:
    """The aggregation weight in a reply, or None if it is missing or out of range."""
    for metrics in reply.content.metric_records.values():
        if isinstance(count := metrics.get(key), int | float) and 0 <= count < 2**40:
            return count
    return None


def site_name_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A client mod that signs each reply with the `site` of the SuperNode's `--node-config`.

    Without that key it takes `partition-id`, which Flower's simulation sets.
    """
    reply = call_next(message, context)
    config = context.node_config
    if reply.has_content() and (_KEY in config or "partition-id" in config):
        name = config[_KEY] if _KEY in config else f"client {config['partition-id']}"
        reply.content[_RECORD] = ConfigRecord({_KEY: str(name)})
    return reply


class SiteNames:
    """The name of each node that replies. A node keeps the first that it is given."""

    def __init__(self) -> None:
        self._of_node: dict[int, str] = {}

    def of(self, replies: Sequence[Message]) -> list[str]:
        """Distinct names. A node may take over the name of a silent one, as after a restart."""
        nodes = [reply.metadata.src_node_id for reply in replies]
        taken: dict[str, int] = {}
        # Known nodes first, so that a newcomer cannot displace one by claiming its name.
        for row in sorted(range(len(nodes)), key=lambda row: nodes[row] not in self._of_node):
            node = nodes[row]
            claimed = self._of_node.get(node) or claimed_name(replies[row])
            numbered = (f"{claimed[: LONGEST_NAME - _ROOM_FOR_NUMBER]} ({n})" for n in count(2))
            name = next(name for name in chain([claimed], numbered) if name not in taken)
            taken[name] = row
            self._of_node.setdefault(node, name)
        return sorted(taken, key=taken.__getitem__)


def claimed_name(reply: Message) -> str:
    record = reply.content.config_records.get(_RECORD)
    name = record.get(_KEY) if record else None
    return tidy_name(name) if isinstance(name, str) else f"node {reply.metadata.src_node_id}"
