"""Finished jobs and decoded data, kept on disk where only their owner can read them.

A job's output is one NPZ file, named by the job's key and put in place whole. Two runs that write
it at once write the same arrays, so no lock is needed. When a run ends, the least recently used
files are dropped until the cache is within its limit.
"""

import io
import math
import os
import secrets
import sys
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, cast

from filelock import FileLock
from numpy.lib.npyio import NpzFile
from platformdirs import user_cache_dir
from pydantic import ByteSize, TypeAdapter

from fedaudit.support.arrays import Array, write_npz
from fedaudit.support.errors import InputError, RunError
from fedaudit.support.files import OWNER_ONLY_FOLDER, is_stored, mark_used, replacing

FOLDER_VARIABLE = "FEDAUDIT_CACHE"
LIMIT_VARIABLE = "FEDAUDIT_CACHE_LIMIT"
DEFAULT_LIMIT = "20GB"
_CLOCK_SLACK_SECONDS = 2
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile)
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A fedaudit cache: backups can skip it.\n"


@dataclass(frozen=True)
class Usage:
    files: int
    bytes: int


class Cache:
    """The cache's folder, in which nothing is created until something is to be stored."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or _default_folder()).expanduser().absolute()
        self._jobs = self.folder / "fedaudit-jobs-1"
        self._data = self.folder / "fedaudit-data-1"
        self._runs = self.folder / "fedaudit-runs-1"
        self.limit = _limit()

    @property
    def data_folder(self) -> Path:
        """Where `load_dataset` stores decoded records."""
        return self._prepared(self._data)

    @property
    def jobs_folder(self) -> Path:
        return self._prepared(self._jobs)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep every run from dropping the files that are used while this block lasts."""
        name = f"{int(time.time())}-{secrets.token_hex(6)}"
        lock = FileLock(self._prepared(self._runs) / name, thread_local=False)
        with suppress(OSError, NotImplementedError):  # A disk that is full, or has no locks.
            lock.acquire()
        try:
            yield
        except BaseException:
            self._shrink()  # Under the lock, so that the next try finds this one's finished jobs.
            raise
        finally:
            lock.release()
            (self._runs / name).unlink(missing_ok=True)
        self._shrink()

    def require_outside(self, out: Path) -> None:
        """Refuse a report's folder that holds the cache, which is as sensitive as the data."""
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

    def _shrink(self) -> None:
        files = sorted(_stats(self._jobs, self._data), key=lambda file: file[1].st_mtime_ns)
        excess = sum(status.st_size for _, status in files) - self.limit
        if excess <= 0:
            return
        needed_since = min(self._starts_of_live_runs(), default=math.inf) - _CLOCK_SLACK_SECONDS
        for path, status in files:
            with suppress(OSError):
                # Its time is read again, in case a run has just taken it up.
                if excess > 0 and path.stat().st_mtime < needed_since:
                    path.unlink()
                    excess -= status.st_size

    def _starts_of_live_runs(self) -> Iterator[int]:
        """Yield the time at which each running audit began. Only those hold their lock."""
        for path in self._runs.glob("[0-9]*-" + "[0-9a-f]" * 12):
            try:
                with FileLock(path, timeout=0):
                    pass
                path.unlink(missing_ok=True)
            except (OSError, NotImplementedError):
                yield int(path.name.partition("-")[0])

    def _prepared(self, part: Path) -> Path:
        try:
            if not (part / "CACHEDIR.TAG").is_file():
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
        """Tell whether the job's output is stored. A damaged file counts as absent."""
        mark_used(path := self._path(key))
        with suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
        return False

    def read(self, key: str) -> Mapping[str, Array]:
        return _LazyArrays(self._path(key))

    def write(self, key: str, output: Mapping[str, Array]) -> None:
        try:
            with replacing(self._path(key), private=True) as file:
                write_npz(file, output)
        except OSError as error:
            raise RunError(
                f"A result cannot be written to the cache in {self.folder}: {error.strerror}",
                f"Free some space, or set {FOLDER_VARIABLE} to another folder",
            ) from None

    def discard(self, key: str) -> None:
        with suppress(OSError):
            self._path(key).unlink()

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.npz"


class _Reopened(io.RawIOBase):
    """A file that is open only while it is read, as a job can have more inputs than may be open."""

    def __init__(self, path: Path) -> None:
        self._path, self._position, self._size = path, 0, path.stat().st_size

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._position)
            content = file.read(size)
        self._position += len(content)
        return content


class _LazyArrays(Mapping[str, Array]):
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

    @cached_property
    def _npz(self) -> NpzFile:
        """The open NPZ file, which is kept since its list of arrays takes long to read."""
        return NpzFile(cast(BinaryIO, _Reopened(self._path)), allow_pickle=False)

    @contextmanager
    def _opened(self) -> Iterator[NpzFile]:
        try:
            yield self._npz
        except _DAMAGE:
            cause = f"A result in {self._path.parent} was deleted or damaged during the run"
            raise RunError(cause, "Run the audit again") from None


def _default_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or user_cache_dir("fedaudit", appauthor=False))


def _limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        cause = f"'{text}' is not a size"
        raise InputError.at(LIMIT_VARIABLE, cause, "Give one such as 500MB or 50GB") from None


def _holds_home(folder: Path) -> bool:
    """Tell whether the folder holds the user's home, which nobody passes on with a report."""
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
    return filter(is_stored, folder.rglob("*"))


def _stats(*folders: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for folder in folders:
        for path in _files(folder):
            with suppress(FileNotFoundError):  # A run's draft, which has just taken its place.
                yield path, path.stat()


def _usage(folder: Path) -> Usage:
    sizes = [status.st_size for _, status in _stats(folder)]
    return Usage(len(sizes), sum(sizes))
