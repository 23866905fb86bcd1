"""Recognising a source's layout, and handing it to its reader."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.catalogue import Catalogue
from fedaudit.data.sources.digits import read_digits
from fedaudit.data.sources.idx import read_idx
from fedaudit.data.sources.npz import read_npz
from fedaudit.data.sources.tree import Folder, open_archive
from fedaudit.data.store import Store
from fedaudit.errors import InputError


@contextmanager
def open_source(settings: DataSettings, base: Path, store: Store) -> Iterator[Catalogue]:
    path = base / settings.source
    if settings.source == "digits":
        yield read_digits(settings)
    elif path.is_dir():
        yield read_idx(Folder(path), Folder(path).names, settings)
    elif path.is_file():
        with open_archive(path) as archive:
            yield read_npz(archive, settings)
    else:
        raise InputError.at(
            "data.source", f"there is no {path}", "Give a path relative to the spec"
        )
