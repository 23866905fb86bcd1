"""Reading files up to a limit, and writing them so that a failure leaves nothing half done."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from fedaudit.support.errors import InputError

OWNER_ONLY_FILE = 0o600
OWNER_ONLY_FOLDER = 0o700
MIB = 1 << 20
MAX_SOURCE_BYTES = 16 * MIB
"""For what people type: a spec, or a Python file."""
MAX_RESULT_BYTES = 512 * MIB
"""For the JSON that fedaudit writes: a report, a site's result, a recording's manifest."""
MAX_MODEL_BYTES = 64 << 30
"""For weights and other arrays."""
_STORED = re.compile(r"[0-9a-f]{64}(\.\w+)+|\.[\w.]+\.part")


def check_size(path: Path, most_bytes: int) -> None:
    """Raise `InputError` if the file is larger, or `OSError` if it cannot be found."""
    if path.stat().st_size > most_bytes:
        raise _too_large(path, most_bytes)


def read_limited(path: Path, most_bytes: int) -> bytes:
    """Read the whole file. Raise `InputError` if it is larger, or `OSError` if unreadable."""
    check_size(path, most_bytes)
    with path.open("rb") as file:
        pieces = [file.read(os.fstat(file.fileno()).st_size)]
        # A pipe has no size until it is read.
        left = most_bytes - len(pieces[0])
        while left >= 0 and (piece := file.read(MIB)):
            pieces.append(piece)
            left -= len(piece)
    if left < 0:
        raise _too_large(path, most_bytes)
    return b"".join(pieces)


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a draft beside `path`, which takes its place only if the block finishes."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(6)}.part")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    try:
        with os.fdopen(os.open(draft, flags, OWNER_ONLY_FILE if private else 0o666), "wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_file(path: Path, content: bytes, *, private: bool = False) -> None:
    """Write the whole file, and any folder above it, or raise `InputError` and change nothing."""
    with _explaining(path), new_folder(path.parent), replacing(path, private=private) as file:
        file.write(content)


@contextmanager
def new_folder(path: Path) -> Iterator[None]:
    """Make the folder if need be. If the block fails, whatever was absent is absent again."""
    absent = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    try:
        with _explaining(path):
            path.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for folder in absent:
            with suppress(OSError):
                folder.rmdir()
        raise


@contextmanager
def filling_folder(path: Path) -> Iterator[None]:
    """Let a block fill a new or empty folder with a recording, and undo that if it fails."""
    with _explaining(path), new_folder(path):
        was_empty = not any(path.iterdir())
        try:
            yield
        except BaseException:
            # Another program may have put files there since. A folder that holds one stays.
            for entry in sorted(path.rglob("*"), reverse=True) if was_empty else ():
                with suppress(OSError):
                    if is_stored(entry) or entry == path / "recording.json":
                        entry.unlink()
                    elif entry.name in ("models", "rounds"):
                        entry.rmdir()
            raise


def is_stored(path: Path) -> bool:
    """Tell whether a file in the cache or a recording is fedaudit's: a digest names it.

    A draft that a killed run left behind counts too.
    """
    return bool(_STORED.fullmatch(path.name)) and path.is_file() and not path.is_symlink()


def mark_used(path: Path) -> None:
    """Touch a file, so that the cache keeps it longer. Many disks keep no time of access."""
    with suppress(OSError):
        os.utime(path)


class TolerantStream:
    """A standard stream that drops its text once it cannot be written, as after `| head`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        with self._tolerating():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._tolerating():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error
            # What is still buffered would fail again as Python exits.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"it cannot be written: {error.strerror or error}"
        raise InputError.at(path, cause, "Make room, or give another path") from None


def _too_large(path: Path, most_bytes: int) -> InputError:
    limit = f"{most_bytes >> 30} GiB" if most_bytes >> 30 else f"{most_bytes / MIB:g} MiB"
    cause = f"it is larger than {limit}, which is the limit for such a file"
    return InputError.at(path, cause, "Check that it is the file you meant")
