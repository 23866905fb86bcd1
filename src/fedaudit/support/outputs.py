"""The one rule for output paths: never replace or delete an input, or somebody else's file.

A path may be written if nothing is there, or if it holds a file of the same kind, just as fedaudit
wrote it. Where its format has room, a file proves that by a seal: a digest of the rest of it.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedaudit.support.errors import InputError
from fedaudit.support.files import MAX_RESULT_BYTES, read_limited, write_file

_BLANK = "0" * 64
_REMEDY = "Move or delete it, or give another path"
_SECONDS_TO_COPY = 60


@dataclass(frozen=True)
class FileKind:
    """A kind of file that fedaudit writes to a path that the user names.

    Call `check` before the long work, and `write` or `remove` after it.
    """

    name: str
    """What messages call it, such as "site result"."""
    recognises: Callable[[Path], bool] = lambda path: False
    """Tells whether fedaudit wrote a file that has no seal. It may raise on a foreign file."""
    private: bool = False
    """Whether only the file's owner may read it."""

    @property
    def seal(self) -> str:
        """The text to put in a comment or a field near the end. `sealed` fills in its digest."""
        return f"fedaudit {self.name} sha256:{_BLANK}"

    def sealed(self, content: bytes) -> bytes:
        """Return the content with its seal filled in, if it has a blank one."""
        before, seal, after = content.rpartition(self.seal.encode())
        return before + seal.replace(_BLANK.encode(), content_digest(content).encode()) + after

    def check(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        """Raise `InputError` unless a file of this kind may be written there. Change nothing.

        Args:
            path: Where the file is to go.
            inputs: The files that the command reads, which stay even if fedaudit wrote them.
        """
        check_writable(path.parent)
        try:
            if objection := self._objection(path, inputs):
                raise InputError.at(path, objection, _REMEDY)
        except OSError as error:
            raise InputError.at(path, f"it cannot be checked: {error.strerror}", _REMEDY) from None

    def write(self, path: Path, content: bytes) -> None:
        """Write the whole file, sealed, or raise `InputError` and change nothing."""
        self.check(path)
        write_file(path, self.sealed(content), private=self.private)

    def remove(self, path: Path) -> None:
        """Delete the file if it is there, or raise `InputError` if it is not fedaudit's."""
        self.check(path)
        path.unlink(missing_ok=True)

    def _objection(self, path: Path, inputs: Iterable[Path]) -> str | None:
        if path.is_symlink():
            return "it is a link, which fedaudit neither follows nor replaces"
        if not path.exists():
            return None
        if not path.is_file():
            return "it is a folder" if path.is_dir() else "it is not an ordinary file"
        if any(os.path.exists(each) and path.samefile(each) for each in inputs):  # noqa: PTH110
            return "it is an input of this command, and would be lost"
        if not self._is_as_written(path):
            return f"it is not a {self.name} as fedaudit wrote it, and would be lost"
        return None

    def _is_as_written(self, path: Path) -> bool:
        pattern = re.escape(self.seal.removesuffix(_BLANK).encode()) + rb"([0-9a-f]{64})"
        with suppress(InputError):  # Too large to have a seal.
            content = read_limited(path, MAX_RESULT_BYTES)
            if seals := list(re.finditer(pattern, content)):
                start, end = seals[-1].span(1)
                blank = content[:start] + _BLANK.encode() + content[end:]
                return seals[-1][1].decode() == content_digest(blank)
        with suppress(Exception):  # Parsers raise errors of many types on a foreign file.
            return self.recognises(path)
        return False


def content_digest(content: bytes) -> str:
    """Return a SHA-256 that stays the same when git or Windows changes the line ends."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def is_edited_after(path: Path, others: Iterable[Path]) -> bool:
    """Tell whether a file is much newer than one of the files that were written with it."""
    times = [other.stat().st_mtime for other in others if other.is_file()]
    return any(path.stat().st_mtime > time + _SECONDS_TO_COPY for time in times)


def check_writable(folder: Path) -> None:
    """Raise `InputError` unless files can be made in this folder, which need not exist yet."""
    remedy = "Give a path in a folder that you may write to"
    try:
        nearest = next(
            path for path in (folder, *folder.parents) if path.exists() or path.is_symlink()
        )
        if not nearest.is_dir():
            raise InputError.at(folder, f"{nearest} is not a folder", remedy)
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError.at(folder, f"it cannot be written to: {error.strerror}", remedy) from None
