"""A first look at someone's data: its layout, its likely columns, and who and what is in it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedaudit.data.dataset import TargetKind
from fedaudit.data.images.files import ImageFiles
from fedaudit.data.naming import Named
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.arrays import ArrayFeatures
from fedaudit.data.sources.catalogue import Catalogue
from fedaudit.data.sources.feature_table import SeveralTablesError
from fedaudit.data.sources.image_guesses import SEGMENTATION, folder_guesses, manifest_guesses
from fedaudit.data.sources.manifest import file_header
from fedaudit.data.sources.npz import further_arrays
from fedaudit.data.sources.opening import DIGITS, open_contents, open_source
from fedaudit.data.sources.tree import Archive
from fedaudit.data.store import Store
from fedaudit.data.tables.guessing import SITE_WORDS, Choices, Guess, guess_columns
from fedaudit.data.tables.headers import FEW_VALUES, GROUP_WORDS, header_words
from fedaudit.data.targets import Targets
from fedaudit.support.errors import InputError
from fedaudit.support.usercode import is_code_reference

_READING_KEYS = ("label", "text", "table", "sheet", "columns", "encoding", "missing")
_ONE_CLASS = Guess("task", "classification", "each record has one class")


@dataclass(frozen=True)
class SourceSummary:
    layout: str
    classes: dict[str, int]
    """The number of records in each, or in each stratum where there are `targets`."""
    targets: tuple[str, ...]
    sites: dict[str, int]
    groups: int | None
    has_test_split: bool
    image_size: tuple[int, ...] | None
    """The sides of the first image or volume, or None for other records."""
    slices: int
    """The fewest in a sample of the image files, which is 1 unless all of them are volumes."""
    has_masks: bool
    is_raw_rows: bool
    """Whether the records are rows of an array, which are not standardised unless the spec asks."""

    @property
    def records(self) -> int:
        return sum(self.classes.values())

    @property
    def imbalance(self) -> float:
        """How many times larger the largest class is than the smallest."""
        return max(self.classes.values()) / min(self.classes.values())


def guess_keys(source: str, base: Path, named: Choices, store: Path) -> list[Guess]:
    """Guess the task and the keys of `[data]`, beyond those that the user `named`.

    A kind of source that shows its task by its layout returns a guess with the key `task`.
    For the others, the task is told from the targets.
    """
    given = {key: named[key] for key in _READING_KEYS if named.get(key)}
    settings = DataSettings.model_validate({"source": source, **given})
    try:
        guesses = _source_guesses(settings, base, named)
    except SeveralTablesError as error:
        if error.main is None:
            raise
        table = Guess("table", error.main, "the others are far smaller")
        return [table, *guess_keys(source, base, {**named, "table": error.main}, store)]
    if "task" not in named and all(guess.key != "task" for guess in guesses):
        guesses += _target_guesses(settings, base, store)
    return [guess for guess in guesses if guess.key not in named]


def survey(
    settings: DataSettings, base: Path, store: Path, reads: TargetKind = "class"
) -> SourceSummary:
    """Count the whole source, and decode only its first record."""
    with open_source(settings, base, Store(store), reads) as catalogue:
        shape, features = _first_record(catalogue, Store(store)), catalogue.features
        is_files = isinstance(features, ImageFiles)
        slices = features.fewest_slices() if isinstance(features, ImageFiles) else 1
    return SourceSummary(
        layout=catalogue.layout,
        classes=_counts(catalogue.labels),
        targets=catalogue.targets.names if catalogue.targets else (),
        sites=_counts(catalogue.sites) if catalogue.sites else {},
        groups=None if catalogue.groups is None else len(np.unique(catalogue.groups)),
        has_test_split=catalogue.is_test is not None,
        image_size=shape[1:] if len(shape) == 3 or is_files or catalogue.masks else None,
        slices=slices,
        has_masks=catalogue.masks is not None,
        is_raw_rows=isinstance(features, ArrayFeatures) and features.is_rows,
    )


def _source_guesses(settings: DataSettings, base: Path, named: Choices) -> list[Guess]:
    if settings.source == DIGITS or is_code_reference(settings.source):
        return []
    with open_contents(settings, base) as contents:
        if contents.table is not None:
            if paths := file_header(contents.table, settings, contents.images):
                return manifest_guesses(contents, contents.table, paths, settings, named)
            return guess_columns(contents.table, None, named)
        if contents.npz:
            return _array_guesses(contents.npz)
        return folder_guesses(contents, settings, named) if contents.images else []


def _target_guesses(settings: DataSettings, base: Path, store: Path) -> list[Guess]:
    """Guess the task from the labels. A source whose labels are no numbers has classes."""
    with suppress(InputError), open_source(settings, base, Store(store), "numbers") as catalogue:
        if catalogue.targets:
            return _guesses_from_numbers(catalogue.targets)
    with suppress(InputError), open_source(settings, base, Store(store), "mask") as catalogue:
        if isinstance(catalogue.features, ArrayFeatures):
            return [Guess("task", SEGMENTATION, "each image has a mask")]
    return [_ONE_CLASS]


def _guesses_from_numbers(targets: Targets) -> list[Guess]:
    values, has_several = targets.values, len(targets.names) > 1
    distinct = set(np.unique(values).tolist())
    several = Guess("task", "multi-label", "a record has any number of the labels")
    if targets.are_flags:
        return [several if has_several and (values.sum(axis=1) != 1).any() else _ONE_CLASS]
    if has_several and distinct <= {-1, 0, 1}:
        meaning = "unknown" if 0 in distinct else "no"
        return [several, Guess("uncertain_labels", meaning, "the labels have -1")]
    if has_several or (values % 1).any() or len(distinct) > max(FEW_VALUES, len(values) / 4):
        return [Guess("task", "regression", "the labels are measurements")]
    if len(distinct) > FEW_VALUES:
        reason = f"{_ONE_CLASS.reason}; if the numbers are amounts, give --task regression"
        return [replace(_ONE_CLASS, reason=reason)]
    return [_ONE_CLASS]


def _array_guesses(archive: Archive) -> list[Guess]:
    names = further_arrays(archive)
    found = {
        key: [name for name in names if "".join(header_words(name)[:1]).rstrip("s") in words]
        for key, words in (("group", GROUP_WORDS), ("site", SITE_WORDS))
    }
    return [Guess(key, names[0], "by its name") for key, names in found.items() if names]


def _first_record(catalogue: Catalogue, store: Store) -> tuple[int, ...]:
    """Return the first record's shape, or none if it has a fault, which loading reports."""
    records = np.arange(1)
    with suppress(InputError):
        (first,) = catalogue.features.decode(records, records == 0, store, [])
        return tuple(first.shape[1:]) if first.dtype.kind != "i" else ()
    return ()


def _counts(named: Named) -> dict[str, int]:
    return dict(
        zip(
            named.names,
            np.bincount(named.indices, minlength=len(named.names)).tolist(),
            strict=True,
        )
    )
