"""A table's data set, kept in the store so that a later command need not parse the table again."""

import hashlib
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedaudit.data.coded_rows import CodedRows
from fedaudit.data.dataset import Dataset
from fedaudit.data.images.files import IMAGE_SUFFIXES
from fedaudit.data.limits import MAX_TABLES
from fedaudit.data.settings import DataSettings, path_of
from fedaudit.data.sources.manifest import images_near
from fedaudit.data.sources.opening import DIGITS
from fedaudit.data.sources.tree import Folder
from fedaudit.data.store import Store, digest_of, mapped_file
from fedaudit.data.tables.encoding import TableEncoding
from fedaudit.support.errors import InputError
from fedaudit.support.installation import software_digest
from fedaudit.support.settings import InMemory


def remembered(
    settings: DataSettings, base: Path, store: Store, how: object, load: Callable[[], Dataset]
) -> Dataset:
    """Return what `load` gives, or gave before from the same table, settings and code.

    Args:
        settings: The `[data]` table.
        base: The folder that its paths are relative to.
        store: Where the arrays and the receipt are kept.
        how: Plain values for all else that decides the result, such as the seed.
        load: Reads the source. Only a table of features is remembered.
    """
    if (contents := _contents(settings, base)) is None:
        return load()
    key = digest_of(contents, settings.model_dump(mode="json"), how, software_digest())
    if known := store.recall(key):
        values, arrays = known
        restored = {name: _restored(value, arrays) for name, value in values.items()}
        return Dataset(**restored, store=store.folder)
    dataset = load()
    if dataset.encoding and _contents(settings, base) == contents:
        digests: list[str] = []
        names = [field.name for field in fields(dataset) if field.name != "store"]
        values = {name: _plain(getattr(dataset, name), store, digests) for name in names}
        store.remember(key, values, digests)
    return dataset


def _contents(settings: DataSettings, base: Path) -> list[object] | None:
    """Return digests of all that is read, or None for a source that may be no table."""
    if isinstance(settings.source, InMemory) or settings.source == DIGITS or settings.file:
        return None
    path = path_of(settings.source, base)
    with suppress(OSError, InputError, ValueError, zipfile.BadZipFile):
        if path.is_dir():
            names = [file.name for file in islice(path.rglob("*"), MAX_TABLES + 1)]
        elif path.suffix.lower() in (".zip", ".npz"):
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
        else:
            names = [path.name]
        is_other = (name.lower().endswith((*IMAGE_SUFFIXES, ".npy")) for name in names)
        if not path.exists() or len(names) > MAX_TABLES or any(is_other):
            return None
        if path.is_dir():
            folder = Folder(path)
            found: list[object] = [[name, folder.digest(name)] for name in folder.names]
        else:
            # Images that arrive beside a table may make a manifest of it.
            found = [_file_digest(path), sorted(images_near(path.parent))]
        return [*found, settings.inputs and _file_digest(path_of(settings.inputs, base))]
    return None  # Loading says what is wrong.


def _file_digest(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _plain(value: Any, store: Store, digests: list[str]) -> Any:
    if isinstance(value, np.ndarray):
        file = mapped_file(value)
        digests.append(file.stem if file else store.put(value).digest)
        return {"array": digests[-1]}
    if isinstance(value, CodedRows):
        return {"coded": _plain((value.places, value.values, value.width), store, digests)}
    if isinstance(value, TableEncoding):
        return {"encoding": value.model_dump(mode="json", exclude_defaults=True)}
    return [_plain(own, store, digests) for own in value] if isinstance(value, tuple) else value


def _restored(value: Any, arrays: dict[str, Any]) -> Any:
    match value:
        case {"array": digest}:
            return arrays[digest]
        case {"coded": parts}:
            return CodedRows(*_restored(parts, arrays))
        case {"encoding": encoding}:
            return TableEncoding.model_validate(encoding)
        case list():
            return tuple(_restored(own, arrays) for own in value)
    return value
