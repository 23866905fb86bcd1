"""Everything that is sent beside the model, by name and size. No value is ever kept."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from torch import Tensor

from fedaudit.data.naming import listing, plural
from fedaudit.federation.recording.format import Extra, ExtraKind

FEW_NUMBERS = 16
"""One message may hold this many numbers beside the model, and still count as metrics."""
_FEW_FROM_THE_SERVER = 64
_BYTES_OF_A_NUMBER = 8
_MOST_NAMES = 32
_NAMES_SHOWN = 4
_OTHER_NAMES = "(other names)"
_PLAIN_NAME = re.compile(r"[^\W\d][\w .:/@-]{0,59}")


@dataclass(frozen=True)
class Size:
    """The size of one value of one message."""

    kind: ExtraKind
    numbers: int
    bytes: int

    @classmethod
    def of(cls, value: object) -> "Size":
        """Measure a number, text, an array or any nesting of them."""
        if isinstance(value, Size):
            return value
        if value is None:
            return cls("numbers", 0, 0)
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return _size_of_array(value)
        if isinstance(value, int | float):
            count = ceil(max(value.bit_length(), 1) / 64) if isinstance(value, int) else 1
            return cls("numbers", count, count * _BYTES_OF_A_NUMBER)
        if isinstance(value, str):
            return cls.of_bytes(len(value.encode(errors="replace")))
        if isinstance(value, bytes | bytearray | memoryview):
            return cls.of_bytes(memoryview(value).nbytes)
        if isinstance(value, Mapping):
            return _total(_named_size(name, each)[1] for name, each in value.items())
        if isinstance(value, list | tuple | set | frozenset):
            return _total(map(cls.of, value))
        return UNSEEN

    @classmethod
    def of_bytes(cls, count: int) -> "Size":
        """Return the size of text or bytes, as the numbers that would fit in them."""
        return cls("text", ceil(count / _BYTES_OF_A_NUMBER), count)

    @classmethod
    def of_error(cls, text: str) -> "Size":
        """Measure an error's text, which may quote the record that caused it."""
        return replace(cls.of(text), kind="error")


UNSEEN = Size("unseen", 0, 0)
"""Something that was sent and that the recorder could not measure."""
WEIGHT = Size("weight", 1, _BYTES_OF_A_NUMBER)
"""The count that a framework needs in order to average an evaluation."""


def _size_of_array(array: "Tensor | np.ndarray | np.generic") -> Size:
    if not isinstance(array, Tensor) and array.dtype.kind in "OSUV":
        return Size.of(array.tolist())
    count = array.numel() if isinstance(array, Tensor) else array.size
    return Size("array" if count > 1 else "numbers", count, count * array.itemsize)


def _total(sizes: Iterable[Size]) -> Size:
    parts = list(sizes)
    kinds = {part.kind for part in parts}
    gravest: tuple[ExtraKind, ...] = ("unseen", "array", "text")
    kind = next((kind for kind in gravest if kind in kinds), None)
    return Size(kind or "numbers", sum(p.numbers for p in parts), sum(p.bytes for p in parts))


def _named_size(name: object, value: object) -> tuple[str, Size]:
    """Return a value's name and size. A name that may itself be data is measured, and not kept."""
    size = Size.of(value)
    if _PLAIN_NAME.fullmatch(str(name)):
        return str(name), size
    return _OTHER_NAMES, _total([size, Size.of(name)])


def could_hold_records(values: Mapping[str, object]) -> dict[str, Size]:
    """Return the values of a server's message that are too large to be settings."""
    sizes = {name: Size.of(value) for name, value in values.items()}
    return {
        name: size
        for name, size in sizes.items()
        if size.numbers > (FEW_NUMBERS if size.kind == "array" else _FEW_FROM_THE_SERVER)
    }


class ExtrasTally:
    """Adds up what each sender sent, message by message."""

    def __init__(self, earlier: Iterable[Extra] = ()) -> None:
        self._tasks: dict[tuple[str | None, str], dict[tuple[str, ExtraKind], Extra]] = {}
        self.merge(earlier)

    @property
    def items(self) -> tuple[Extra, ...]:
        return tuple(extra for named in self._tasks.values() for extra in named.values())

    def add(self, sender: str | None, task: str, values: Mapping[str, object]) -> bool:
        """Count one message, and return whether it held anything new or larger than before."""
        task = task if _PLAIN_NAME.fullmatch(task) else _OTHER_NAMES
        known = self._tasks.get((sender, task), {})
        names, sizes = {name for name, _ in known}, dict[str, list[Size]]()
        for name, size in (_named_size(*named) for named in values.items()):
            if size.numbers or size.kind == "unseen":
                name = name if name in names or len(names) < _MOST_NAMES else _OTHER_NAMES
                names.add(name)
                sizes.setdefault(name, []).append(size)
        totals = {name: own[0] if len(own) == 1 else _total(own) for name, own in sizes.items()}
        return self.merge(
            Extra(
                sender=sender, task=task, name=name, kind=s.kind, largest=s.numbers, bytes=s.bytes
            )
            for name, s in totals.items()
        )

    def merge(self, extras: Iterable[Extra]) -> bool:
        """Add counts from elsewhere, and return whether any is new or larger than before."""
        has_grown = False
        for extra in extras:
            named = self._tasks.setdefault((extra.sender, extra.task), {})
            earlier = named.get((extra.name, extra.kind))
            has_grown |= earlier is None or extra.largest > earlier.largest
            sums = {}
            if earlier is not None:
                sums = {
                    "messages": earlier.messages + extra.messages,
                    "largest": max(earlier.largest, extra.largest),
                    "bytes": earlier.bytes + extra.bytes,
                }
            named[extra.name, extra.kind] = extra.model_copy(update=sums)
        return has_grown

    def rename(self, sender: str, name: str) -> bool:
        """Move what was counted under one sender's name to another, and return whether any was."""
        keys = [key for key in self._tasks if key[0] == sender]
        for key in keys:
            moved = self._tasks.pop(key).values()
            self.merge(extra.model_copy(update={"sender": name}) for extra in moved)
        return bool(keys)


@dataclass(frozen=True)
class Extras:
    """What one site, or the server, sent beside the model in a whole run."""

    items: tuple[Extra, ...] = ()
    is_known: bool = True
    """False for a recording of version 1 or 2, which does not say."""

    @property
    def bulk(self) -> tuple[Extra, ...]:
        """The items of each kind of message that held more than a few numbers."""
        return tuple(
            extra
            for extras in _by_task(self.items)
            if _is_bulk(extras)
            for extra in sorted(extras, key=lambda extra: -extra.largest)
            if extra.kind != "weight"
        )

    def unlisted(self, released: Collection[str]) -> tuple[Extra, ...]:
        """Return the items that `released` does not name, apart from an evaluation's weight."""
        return tuple(
            extra
            for extra in self.items
            if extra.kind != "weight" and _spellings(extra).isdisjoint(released)
        )


def _spellings(extra: Extra) -> set[str]:
    """Return the names under which a spec may list it. Flower's legacy `loss` has no other name."""
    names = {extra.name, f"{extra.task}.{extra.name}"}
    return names | {f"eval_{extra.name}"} if extra.task == "evaluate" else names


def _by_task(extras: Iterable[Extra]) -> Iterator[list[Extra]]:
    grouped: dict[tuple[str | None, str], list[Extra]] = {}
    for extra in extras:
        grouped.setdefault((extra.sender, extra.task), []).append(extra)
    return iter(grouped.values())


def _is_bulk(extras: Sequence[Extra]) -> bool:
    # An error comes in place of a reply's values, and never with them.
    errors = sum(extra.largest for extra in extras if extra.kind == "error")
    values = sum(extra.largest for extra in extras if extra.kind not in ("error", "weight"))
    return max(errors, values) > FEW_NUMBERS or any(extra.kind == "unseen" for extra in extras)


def describe(extras: Iterable[Extra]) -> str:
    """Return a short phrase that names the items. Many names may be data, and are only counted."""
    phrases: list[str] = []
    for own in _by_task(extras):
        if len(own) > FEW_NUMBERS:
            numbers = plural(sum(extra.largest for extra in own), "number")
            phrases.append(f"{numbers} under many names ({own[0].task})")
        else:
            phrases += map(str, own)
    return listing(phrases, _NAMES_SHOWN)
