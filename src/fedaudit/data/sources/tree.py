"""A folder or a ZIP archive as named files. An archive is read in place and never unpacked."""

import hashlib
import os
import posixpath
import re
import unicodedata
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from fedaudit.data.limits import MAX_FILE_BYTES, MAX_UNPACKED_BYTES, check_bytes
from fedaudit.data.naming import fold, natural_key
from fedaudit.data.text import unreadable
from fedaudit.support.errors import Fault, InputError, raise_faults

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"}
_ENCRYPTED = 0x1
_UTF8_NAME = 0x800


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Report a missing, forbidden or damaged file as bad input."""
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        MemoryError,
        NotImplementedError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise unreadable(place, error) from None


def is_clutter(part: str) -> bool:
    """Tell whether a file or folder is one that a system or a program leaves behind."""
    return part.startswith((".", "~$")) or part.casefold() in _CLUTTER


class Tree(ABC):
    """The files of a folder or an archive, by relative names with forward slashes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def names(self) -> list[str]:
        """Every file but clutter, in an order that is the same on every system."""
        return sorted(
            self._walk(), key=lambda name: (natural_key(unicodedata.normalize("NFC", name)), name)
        )

    @abstractmethod
    def find(self, name: str) -> str | None:
        """Return the file of this name, in other letter case if need be, as Windows would."""

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def _walk(self) -> Iterator[str]: ...

    def place(self, name: str) -> str:
        return os.path.join(self.path, name)  # noqa: PTH118 - a Path for each image is slow

    def read(self, name: str) -> bytes:
        with reading(self.place(name)):
            check_bytes(self.place(name), size := self.size(name), MAX_FILE_BYTES)
            with self.open(name) as file:
                return file.read(size + 1)

    def digest(self, name: str) -> str:
        digest = hashlib.sha256()
        with reading(self.place(name)), self.open(name) as file:
            while block := file.read(1 << 16):
                digest.update(block)
        return digest.hexdigest()


class Folder(Tree):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str) -> str | None:
        if os.path.isfile(self.place(name)):  # noqa: PTH113
            return name
        found = Path()
        for part in Path(name).parts:
            matches = self._listing(self.path / found).get(fold(part), [])
            found /= matches[0] if len(matches) == 1 else part
        return found.as_posix() if os.path.isfile(self.path / found) else None  # noqa: PTH113

    def open(self, name: str) -> IO[bytes]:
        return open(self.place(name), "rb")  # noqa: PTH123

    def size(self, name: str) -> int:
        return os.stat(self.place(name)).st_size  # noqa: PTH116

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            entries = self._listings.setdefault(folder, {})
            try:
                for entry in folder.iterdir():
                    entries.setdefault(fold(entry.name), []).append(entry.name)
            except (OSError, ValueError):
                pass  # The file is then reported as not found.
        return self._listings[folder]

    def _walk(self) -> Iterator[str]:
        pending: list[tuple[str, tuple[Path, ...]]] = [("", ())]
        while pending:
            prefix, above = pending.pop()
            folder = (self.path / prefix).resolve()
            if folder in above:
                continue  # A link back to a folder above, whose files are listed already.
            with reading(self.path / prefix), os.scandir(folder) as entries:
                for entry in entries:
                    if is_clutter(entry.name):
                        continue
                    if entry.is_dir():
                        pending.append((f"{prefix}{entry.name}/", (*above, folder)))
                    elif entry.is_file() or not Path(entry.path).exists():
                        yield prefix + entry.name  # A broken link is reported when it is read.


class Archive(Tree):
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        super().__init__(path)
        self._archive = archive
        self._entries: dict[str, zipfile.ZipInfo] = {}
        check_bytes(path, sum(entry.file_size for entry in archive.infolist()), MAX_UNPACKED_BYTES)
        faults = []
        for entry in archive.infolist():
            name = _entry_name(entry)
            if cause := self._objection(name, entry):
                faults.append(Fault(str(path), cause, "Make a plain ZIP of the folder"))
            elif not name.endswith("/"):
                self._entries[posixpath.normpath(name)] = entry
        raise_faults(faults[:20])

    def _objection(self, name: str, entry: zipfile.ZipInfo) -> str | None:
        if re.match(r"/|[A-Za-z]:", name) or ".." in name.split("/"):
            return f"its entry {name!r} points outside the archive"
        if posixpath.normpath(name) in self._entries:
            return f"it has two entries named {name!r}"
        if entry.flag_bits & _ENCRYPTED:
            return "it is encrypted"
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return "it is compressed by a method other than Deflate"
        return None

    @cached_property
    def _by_folded_name(self) -> dict[str, str | None]:
        names: dict[str, str | None] = {}
        for name in self._entries:
            names[fold(name)] = None if fold(name) in names else name
        return names

    def find(self, name: str) -> str | None:
        return name if name in self._entries else self._by_folded_name.get(fold(name))

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(self._entries[name])

    def size(self, name: str) -> int:
        return self._entries[name].file_size

    def whole_digest(self) -> str:
        file: Any = self._archive.fp
        with reading(self.path):
            file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _walk(self) -> Iterator[str]:
        return (name for name in self._entries if not any(map(is_clutter, name.split("/"))))


def _entry_name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if not entry.flag_bits & _UTF8_NAME:
        try:  # macOS and Linux write UTF-8 without saying so.
            name = name.encode("cp437").decode()
        except UnicodeError:
            name = entry.filename
    return name.replace("\\", "/")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with reading(path):
        archive = zipfile.ZipFile(path)
    with archive:
        yield Archive(path, archive)
