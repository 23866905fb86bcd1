"""A source's labels, groups, sites and split, which are known before any record is decoded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.naming import Named, fold
from fedaudit.data.store import Store
from fedaudit.data.targets import Targets
from fedaudit.support.arrays import Array, Bools, Ints

TRAINING, VALIDATION, TEST = range(3)
TRAINING_PARTS = ("train", "training")
VALIDATION_PARTS = ("val", "valid", "validation", "dev")
TEST_PARTS = ("test", "testing", "t10k", "holdout")
PARTS = (*TRAINING_PARTS, *VALIDATION_PARTS, *TEST_PARTS)
FEATURE_KEYS = ("x", "images", "image", "img", "imgs", "data", "features", "inputs", "input")
LABEL_KEYS = ("y", "labels", "label", "targets", "target")
MASK_NAMES = ("mask", "masks", "seg", "segmentation", *LABEL_KEYS)


class Features(Protocol):
    """The inputs of a source's records, decoded on demand."""

    @property
    def used_keys(self) -> frozenset[str]:
        """The keys of `[data]` that shape these features."""

    def key(self, records: Ints, is_test: Bools) -> str | None:
        """Return a digest of the bytes of these records, or None to decode every time."""

    def decode(
        self, records: Ints, is_test: Bools, store: Store, notes: list[str]
    ) -> Iterator[Array]:
        """Yield these records in order, in blocks of one type, fitted on test records only."""


class Masks(Protocol):
    """The masks of a source's records, decoded on demand."""

    @property
    def titles(self) -> Mapping[int, str]:
        """The names that the source gives to the masks' values."""

    def key(self, records: Ints) -> str | None:
        """Return a digest of the bytes of these masks, or None to decode every time."""

    def decode(self, records: Ints, size: tuple[int, ...], notes: list[str]) -> Iterator[Array]:
        """Yield these records' masks in blocks of whole numbers, at the size of their images."""


@dataclass(frozen=True, eq=False)
class Catalogue:
    layout: str
    """The kind of source, in words."""
    features: Features
    labels: Named
    """The classes or, beside `targets`, the strata."""
    groups: Ints | None = None
    sites: Named | None = None
    parts: Ints | None = None
    """The source's own split, if it has one: `TRAINING`, `VALIDATION` or `TEST` for each record."""
    notes: tuple[str, ...] = ()
    used_keys: frozenset[str] = frozenset()
    """The keys of `[data]` that it reads, beside those of its features."""
    targets: Targets | None = None
    masks: Masks | None = None
    extra_features: tuple[Features, ...] = ()
    """Further inputs of the model, such as the columns beside an image."""
    encoding_check: Callable[[Ints, Bools, Array], list[str]] | None = None
    """Given the records, which of them are for testing and their decoded features, says what
    training records decided about the encoding, with the remedy. Any such sentence voids an ε."""
    target_scale: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """As `Dataset.target_scale`."""
    has_listed_classes: bool = False
    """Whether the spec or its inputs file gives the classes, so that no record decides them."""
    ids: Sequence[str] = ()
    """What the user calls each record. Like the next two, it is read only to list the exposed."""
    group_names: Named | None = None
    rows: Ints | None = None
    """Each record's place in its table or among its files."""
    with_item_form: Callable[[Dataset, Ints, Store], Dataset] | None = None
    """Given the data set of these records, adds the form that a PyTorch dataset's items have."""
    parted_people: str = ""
    """As `Dataset.parted_people`."""
    other_task: str = ""
    """As `Dataset.other_task`."""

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


def unlabelled(count: int) -> Named:
    """Return one stratum, for records that have masks and no class."""
    return Named(np.zeros(count, dtype=np.int64), ("all",))


def parts_named(names: Sequence[str]) -> Ints:
    """Return the part that each name, such as `Train` or `val`, stands for."""
    kinds = dict.fromkeys(VALIDATION_PARTS, VALIDATION) | dict.fromkeys(TEST_PARTS, TEST)
    found = {name: kinds.get(fold(name), TRAINING) for name in set(names)}
    return np.array([found[name] for name in names])
