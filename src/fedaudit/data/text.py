"""Reading a file's bytes, and turning them into text."""

import codecs
import re
from pathlib import Path

from bs4.dammit import UnicodeDammit

from fedaudit.data.limits import MAX_FILE_BYTES
from fedaudit.support.errors import InputError
from fedaudit.support.files import read_limited

_USUAL_ENCODINGS = ["utf-8", "windows-1252"]


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    """Return a file's text, as `decode_text` gives it."""
    return decode_text(read_bytes(path, most_bytes), str(path))[0]


def decode_text(content: bytes, place: str, encoding: str | None = None) -> tuple[str, str]:
    """Return the text, with `\\n` line ends and no byte order mark, and its encoding."""
    encodings = [codecs.lookup(encoding).name] if encoding else _USUAL_ENCODINGS
    decoded = UnicodeDammit(content or b"\n", user_encodings=encodings)
    text, taken = decoded.unicode_markup or "", decoded.original_encoding or ""
    if "\0" in text or taken not in (*encodings, decoded.detector.sniffed_encoding):
        cause = f"it is not text in {encoding or 'Unicode or Windows-1252'}"
        remedy = 'Save it as UTF-8, or for a table set data.encoding, as "cp1251" or "utf-16-le"'
        raise InputError.at(place, cause, remedy)
    # Old Windows programs end a file with Ctrl-Z, and joined files keep each one's mark.
    text = re.sub(r"\r\r\n|\r\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    return text.replace("\n\ufeff", "\n"), taken


def read_bytes(path: Path, most_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Return a file's bytes, or raise `InputError` with the reason why they cannot be read."""
    try:
        if path.is_dir():
            raise InputError.at(path, "it is a folder", "Give the path of a file")
        return read_limited(path, most_bytes)
    except (OSError, UnicodeError) as error:
        raise unreadable(path, error) from None


def unreadable(place: object, error: Exception) -> InputError:
    """Return the error to show for a file that could not be read."""
    if isinstance(error, FileNotFoundError):
        return InputError.at(place, "there is no such file", "Check the path")
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    remedy = "Check its permissions" if isinstance(error, PermissionError) else None
    return InputError.at(place, f"it cannot be read: {reason}", remedy or "Save or copy it again")
