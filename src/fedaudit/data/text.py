"""Reading a file's bytes, and turning them into text."""

import re
from contextlib import suppress
from pathlib import Path

from charset_normalizer import from_bytes

from fedaudit.data.limits import MAX_FILE_BYTES
from fedaudit.support.errors import InputError
from fedaudit.support.files import read_limited

# Given more to choose from, the library takes one 8-bit encoding for another.
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    return decode_text(read_bytes(path, most_bytes), str(path))[0]


def decode_text(content: bytes, place: str, encoding: str | None = None) -> tuple[str, str]:
    """The text, with `\\n` line ends and no byte order mark, and the encoding it was read in."""
    text, taken = None, encoding or "utf-8"
    with suppress(UnicodeError):  # Valid UTF-8 needs no guess: the library reads its − as âˆ’.
        text = content.decode(taken)
    if not encoding and (text is None or "\0" in text):
        match = from_bytes(content, cp_isolation=_ENCODINGS).best()
        text, taken = (str(match), match.encoding) if match else (None, taken)
    if text is None or "\0" in text:
        cause = f"it is not text in {encoding or 'Unicode, nor plainly in Windows-1252'}"
        remedy = 'Save it as UTF-8, or for a table set data.encoding, such as "cp1252" or "cp1251"'
        raise InputError.at(place, cause, remedy)
    # Old Windows programs end a file with Ctrl-Z.
    return re.sub(r"\r\r\n|\r\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a")), taken


def read_bytes(path: Path, most_bytes: int = MAX_FILE_BYTES) -> bytes:
    try:
        if path.is_dir():
            raise InputError.at(path, "it is a folder", "Give the path of a file")
        return read_limited(path, most_bytes)
    except (OSError, UnicodeError) as error:
        raise unreadable(path, error) from None


def unreadable(place: object, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError.at(place, "there is no such file", "Check the path")
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    remedy = "Check its permissions" if isinstance(error, PermissionError) else None
    return InputError.at(place, f"it cannot be read: {reason}", remedy or "Save or copy it again")
