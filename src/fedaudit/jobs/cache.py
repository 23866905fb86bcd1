"""Finished jobs and decoded data, kept on disk for the user's eyes only.

A job's output is one NPZ file, named by the job's key and put in place whole. Two runs that write
it at once write the same arrays, so no lock is needed. Listing and clearing import nothing heavy.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedaudit.support.errors import InputError
from fedaudit.support.files import OWNER_ONLY_FOLDER

FOLDER_VARIABLE = "FEDAUDIT_CACHE"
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


def _default_folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen)
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or "~/AppData/Local", "fedaudit", "cache")
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual, "fedaudit")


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
