"""A first look at someone's data: its layout, its likely columns, and who and what is in it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedaudit.data.naming import Named
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.arrays import ArrayFeatures
from fedaudit.data.sources.catalogue import Catalogue
from fedaudit.data.sources.class_folders import GROUP_BY_FOLDER, read_class_folders
from fedaudit.data.sources.manifest import file_header
from fedaudit.data.sources.npz import further_arrays
from fedaudit.data.sources.opening import DIGITS, Contents, open_contents, open_source
from fedaudit.data.sources.tree import Archive
from fedaudit.data.store import Store
from fedaudit.data.tables.guessing import SITE_WORDS, Guess, guess_columns
from fedaudit.data.tables.roles import GROUP_WORDS, header_words
from fedaudit.support.errors import InputError
from fedaudit.support.usercode import is_code_reference

_LEAST_GROUP_FOLDERS = 10


@dataclass(frozen=True)
class Survey:
    layout: str
    classes: dict[str, int]
    """The number of records in each."""
    sites: dict[str, int]
    groups: int | None
    has_test_split: bool
    image_size: tuple[int, int] | None
    """The height and width of the first image, or None for a table."""
    is_raw_rows: bool
    """Whether the records are rows of an array, which are not standardised unless the spec asks."""

    @property
    def records(self) -> int:
        return sum(self.classes.values())

    @property
    def imbalance(self) -> float:
        """How many times larger the largest class is than the smallest."""
        return max(self.classes.values()) / min(self.classes.values())


def guess_keys(source: str, base: Path, named: Mapping[str, str]) -> list[Guess]:
    """Values for the keys of `[data]` beyond those `named`, where "" means that there is none."""
    if source == DIGITS or is_code_reference(source):
        return []
    settings = DataSettings.model_validate({"source": source, "label": named.get("label") or None})
    with open_contents(settings, base) as contents:
        if contents.table is not None:
            paths = file_header(contents.table, settings, contents.images)
            return guess_columns(contents.table, paths, named)
        guesses = (
            _array_guesses(contents.npz) if contents.npz else _folder_guesses(contents, settings)
        )
    return [guess for guess in guesses if guess.key not in named]


def survey(settings: DataSettings, base: Path, store: Path) -> Survey:
    """Count the whole source, and decode only its first record."""
    with open_source(settings, base, Store(store)) as catalogue:
        image_size = _image_size(catalogue, Store(store))
    return Survey(
        layout=catalogue.layout,
        classes=_counts(catalogue.labels),
        sites=_counts(catalogue.sites) if catalogue.sites else {},
        groups=None if catalogue.groups is None else len(np.unique(catalogue.groups)),
        has_test_split=catalogue.is_test is not None,
        image_size=image_size,
        is_raw_rows=isinstance(catalogue.features, ArrayFeatures)
        and not catalogue.features.is_images,
    )


def _array_guesses(archive: Archive) -> list[Guess]:
    names = further_arrays(archive)
    found = {
        key: [name for name in names if "".join(header_words(name)[:1]).rstrip("s") in words]
        for key, words in (("group", GROUP_WORDS), ("site", SITE_WORDS))
    }
    return [Guess(key, names[0], "by its name") for key, names in found.items() if names]


def _folder_guesses(contents: Contents, settings: DataSettings) -> list[Guess]:
    if contents.images:
        by_folder = settings.model_copy(update={"group": GROUP_BY_FOLDER})
        with suppress(InputError):
            groups = read_class_folders(contents.tree, list(contents.images), by_folder, []).groups
            if groups is not None and _LEAST_GROUP_FOLDERS <= groups.max() + 1 < len(groups):
                return [Guess("group", GROUP_BY_FOLDER, "from the folders inside the classes")]
    return []


def _image_size(catalogue: Catalogue, store: Store) -> tuple[int, int] | None:
    records = np.arange(1)
    try:
        (first,) = catalogue.features.decode(records, records == 0, store, [])
    except InputError:
        return None  # Loading reports it, with all the other faults.
    return (first.shape[2], first.shape[3]) if first.ndim == 4 else None


def _counts(named: Named) -> dict[str, int]:
    return dict(zip(named.names, np.bincount(named.indices).tolist(), strict=True))
