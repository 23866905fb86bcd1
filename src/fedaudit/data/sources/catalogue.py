"""What a source knows about its records before any of them is decoded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from fedaudit.arrays import Array, Bools, Ints
from fedaudit.data.naming import Named, fold
from fedaudit.data.store import Store

TRAINING_PARTS = ("train", "training")
VALIDATION_PARTS = ("val", "valid", "validation", "dev")
TEST_PARTS = ("test", "testing", "t10k", "holdout")
PARTS = (*TRAINING_PARTS, *VALIDATION_PARTS, *TEST_PARTS)
FEATURE_KEYS = ("x", "images", "image", "img", "imgs", "data", "features", "inputs", "input")
LABEL_KEYS = ("y", "labels", "label", "targets", "target")


class Features(Protocol):
    @property
    def used_keys(self) -> frozenset[str]:
        """The keys of `[data]` that shape these features."""

    def key(self, records: Ints) -> str | None:
        """A digest of the bytes that these records come from, or None to decode every time."""

    def decode(
        self, records: Ints, is_test: Bools, store: Store, notes: list[str]
    ) -> Iterator[Array]:
        """These records in order, in blocks of one type. Only test records may be fitted on."""


@dataclass(frozen=True, eq=False)
class Catalogue:
    layout: str
    """The kind of source, in words."""
    features: Features
    labels: Named
    groups: Ints | None = None
    sites: Named | None = None
    is_test: Bools | None = None
    """The source's own split, if it has one."""
    notes: tuple[str, ...] = ()
    used_keys: frozenset[str] = frozenset()
    """The keys of `[data]` that it reads, beside those of its features."""

    def __len__(self) -> int:
        return len(self.labels.indices)


def held_out_parts(parts: set[str], notes: list[str]) -> set[str]:
    """Which of a source's parts are its test records: the validation part, failing a test part."""
    test = {part for part in parts if fold(part) in TEST_PARTS}
    validation = {part for part in parts if fold(part) in VALIDATION_PARTS}
    if test and validation:
        notes.append("The source's validation records are counted among its training records.")
    return test or validation
