"""Flower's `ArrayRecord` as named NumPy arrays."""

from collections.abc import Iterator, Mapping
from typing import Self

from flwr.app import ArrayRecord, Message

from fedaudit.support.arrays import Array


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
    """The weight that a reply asks for, if it is a sound one."""
    for metrics in reply.content.metric_records.values():
        if isinstance(count := metrics.get(key), int | float) and 0 <= count < 2**40:
            return count
    return None
