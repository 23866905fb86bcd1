"""Finished jobs and decoded data, kept on disk where only their owner can read them.

A job's output is one NPZ file, named by the job's key and put in place whole. Two runs that write
it at once write the same arrays, so no lock is needed.
"""

import os
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from platformdirs import user_cache_dir

from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError, RunError
from fedaudit.support.files import OWNER_ONLY_FOLDER, replacing

FOLDER_VARIABLE = "FEDAUDIT_CACHE"
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile)
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A fedaudit cache: backups can skip it.\n"


@dataclass(frozen=True)
class Usage:
    files: int
    bytes: int


class Cache:
    """Nothing is created until something is to be stored."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or _default_folder()).expanduser().absolute()
        self._jobs = self.folder / "fedaudit-jobs-1"
        self._data = self.folder / "fedaudit-data-1"

    @property
    def data_folder(self) -> Path:
        """Where `load_dataset` stores decoded records."""
        return self._prepared(self._data)

    @property
    def jobs_folder(self) -> Path:
        return self._prepared(self._jobs)

    def require_outside(self, out: Path) -> None:
        """Reports are passed on, and the cache is as sensitive as the data."""
        if self.folder.resolve().is_relative_to(out.resolve()) and not _holds_home(out):
            raise InputError.at(
                out,
                f"it would hold the cache ({self.folder}), which is as sensitive as the data",
                f"Give another --out, or set {FOLDER_VARIABLE} to a folder outside it",
            )

    def usage(self) -> dict[str, Usage]:
        return {"jobs": _usage(self._jobs), "data": _usage(self._data)}

    def clear(self) -> None:
        """Delete what fedaudit stored, and nothing else that the folder may hold."""
        for path in (*_files(self._jobs), *_files(self._data)):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                cause = f"it cannot be deleted: {error.strerror}"
                raise InputError.at(path, cause, "End any run that uses it, and retry") from None

    def _prepared(self, part: Path) -> Path:
        try:
            if not part.is_dir():
                self.folder.mkdir(mode=OWNER_ONLY_FOLDER, parents=True, exist_ok=True)
                part.mkdir(mode=OWNER_ONLY_FOLDER, exist_ok=True)
                (part / ".gitignore").write_text("*\n")
                (part / "CACHEDIR.TAG").write_text(_TAG)
            _keep_private(part)
        except OSError as error:
            raise _unusable(self.folder, error.strerror or str(error)) from None
        return part


@dataclass(frozen=True)
class OutputStore:
    """The folder of finished jobs, with one NPZ file for each job's key."""

    folder: Path

    def holds(self, key: str) -> bool:
        """A file that a crash or a bad disk has damaged counts as absent, and is made again."""
        with suppress(*_DAMAGE), zipfile.ZipFile(self._path(key)) as archive:
            return archive.testzip() is None
        return False

    def read(self, key: str) -> Mapping[str, Array]:
        return _LazyArrays(self._path(key))

    def write(self, key: str, output: Mapping[str, Array]) -> None:
        try:
            # `np.savez` would take an array named "file" for its own argument.
            with (
                replacing(self._path(key), private=True) as file,
                zipfile.ZipFile(file, "w") as npz,
            ):
                for name, array in output.items():
                    with npz.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
        except OSError as error:
            raise RunError(
                f"A result cannot be written to the cache in {self.folder}: {error.strerror}",
                f"Free some space, or set {FOLDER_VARIABLE} to another folder",
            ) from None

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.npz"


class _LazyArrays(Mapping[str, Array]):
    """An `NpzFile` keeps its file open, and a job can have more inputs than files may be open."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrays: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            with self._opened() as npz:
                self._arrays[name] = npz[name]
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @cached_property
    def _names(self) -> list[str]:
        with self._opened() as npz:
            return npz.files

    @contextmanager
    def _opened(self) -> Iterator[NpzFile]:
        try:
            with self._path.open("rb") as file, NpzFile(file, allow_pickle=False) as npz:
                yield npz
        except _DAMAGE:
            cause = f"A result in {self._path.parent} was deleted or damaged during the run"
            raise RunError(cause, "Run the audit again") from None


def _default_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or user_cache_dir("fedaudit", appauthor=False))


def _holds_home(folder: Path) -> bool:
    """Nobody passes on their home folder, so `--out .` may be run from there."""
    with suppress(RuntimeError):
        return Path.home().resolve().is_relative_to(folder.resolve())
    return False


def _keep_private(folder: Path) -> None:
    if sys.platform != "win32":
        status = folder.stat()
        if status.st_uid != os.geteuid():
            raise _unusable(folder, "it belongs to another user, who could read or alter results")
        if status.st_mode & 0o777 != OWNER_ONLY_FOLDER:
            folder.chmod(OWNER_ONLY_FOLDER)


def _unusable(folder: Path, why: str) -> InputError:
    remedy = f"Set {FOLDER_VARIABLE} to a folder of your own that you can write to"
    return InputError.at(folder, f"the cache cannot be kept here: {why}", remedy)


def _files(folder: Path) -> Iterator[Path]:
    markers = (".gitignore", "CACHEDIR.TAG")
    return (path for path in folder.rglob("*") if path.is_file() and path.name not in markers)


def _usage(folder: Path) -> Usage:
    sizes = []
    for path in _files(folder):
        with suppress(FileNotFoundError):  # A run's draft, which has just taken its place.
            sizes.append(path.stat().st_size)
    return Usage(len(sizes), sum(sizes))
