"""Jobs' outputs in the cache: written whole, checked before use, and read array by array."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fedaudit.jobs.cache import FOLDER_VARIABLE
from fedaudit.jobs.failure import RunError
from fedaudit.jobs.job import Job, Output
from fedaudit.support.arrays import Array
from fedaudit.support.files import replacing

_SUFFIX = ".npy"
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Shelf:
    """The folder of outputs, one NPZ file for each job's key."""

    folder: Path

    def holds(self, key: str) -> bool:
        """A file that a crash or a bad disk has damaged counts as absent, and is made again."""
        try:
            with zipfile.ZipFile(self._path(key)) as archive:
                return archive.testzip() is None
        except _DAMAGE:
            return False

    def read(self, key: str) -> Output:
        return _StoredOutput(self._path(key))

    def write(self, key: str, output: Output) -> None:
        try:
            with (
                replacing(self._path(key), private=True) as file,
                zipfile.ZipFile(file, "w") as archive,
            ):
                for name, array in output.items():
                    with archive.open(name + _SUFFIX, "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
        except OSError as error:
            raise RunError(
                f"A result cannot be written to the cache in {self.folder}: {error.strerror}",
                f"Free some space, or set {FOLDER_VARIABLE} to another folder",
            ) from None

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.npz"


class StoredOutputs(Mapping[Job, Output]):
    """Holds no array itself, so that an audit's memory does not grow with its jobs."""

    def __init__(self, shelf: Shelf, jobs: Iterable[Job]) -> None:
        self._shelf = shelf
        self._jobs = dict.fromkeys(jobs)

    def __getitem__(self, job: Job) -> Output:
        if job not in self._jobs:
            raise KeyError(f"This {type(job).__name__} was not among the jobs that were run")
        return self._shelf.read(job.key)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def __len__(self) -> int:
        return len(self._jobs)


class _StoredOutput(Mapping[str, Array]):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrays: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            if name not in self:
                raise KeyError(name)
            with self._opened() as archive, archive.open(name + _SUFFIX) as member:
                self._arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @cached_property
    def _names(self) -> dict[str, None]:
        with self._opened() as archive:
            return dict.fromkeys(name.removesuffix(_SUFFIX) for name in archive.namelist())

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except _DAMAGE:
            cause = f"A result in {self._path.parent} was deleted or damaged during the run"
            raise RunError(cause, "Run the audit again") from None
