"""A source's labels, groups, sites and split, which are known before any record is decoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedaudit.data.naming import Named, fold
from fedaudit.data.store import Store
from fedaudit.support.arrays import Array, Bools, Ints

TRAINING, VALIDATION, TEST = range(3)
TRAINING_PARTS = ("train", "training")
VALIDATION_PARTS = ("val", "valid", "validation", "dev")
TEST_PARTS = ("test", "testing", "t10k", "holdout")
PARTS = (*TRAINING_PARTS, *VALIDATION_PARTS, *TEST_PARTS)
FEATURE_KEYS = ("x", "images", "image", "img", "imgs", "data", "features", "inputs", "input")
LABEL_KEYS = ("y", "labels", "label", "targets", "target")


class Features(Protocol):
    """The inputs of a source's records, decoded on demand."""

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
    parts: Ints | None = None
    """The source's own split, if it has one: `TRAINING`, `VALIDATION` or `TEST` for each record."""
    notes: tuple[str, ...] = ()
    used_keys: frozenset[str] = frozenset()
    """The keys of `[data]` that it reads, beside those of its features."""

    def __len__(self) -> int:
        return len(self.labels.indices)

    @property
    def is_test(self) -> Bools | None:
        """The source's test part, or else its validation part. None if it has only one part."""
        if self.parts is None or self.parts.min() == self.parts.max():
            return None
        is_last: Bools = self.parts == self.parts.max()
        return is_last

    @property
    def is_validation(self) -> Bools | None:
        """The source's validation part, where it has a test part too."""
        if self.parts is None or not np.isin([VALIDATION, TEST], self.parts).all():
            return None
        is_middle: Bools = self.parts == VALIDATION
        return is_middle


def parts_named(names: Sequence[str]) -> Ints:
    """The part that each name, such as `Train` or `val`, stands for."""
    kinds = dict.fromkeys(VALIDATION_PARTS, VALIDATION) | dict.fromkeys(TEST_PARTS, TEST)
    found = {name: kinds.get(fold(name), TRAINING) for name in set(names)}
    return np.array([found[name] for name in names])
