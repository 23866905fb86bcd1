"""Text files in the encodings and line endings that people's programs write."""

import codecs
from pathlib import Path

from fedaudit.data.limits import MAX_FILE_BYTES, check_bytes
from fedaudit.support.errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_DOS_END_OF_FILE = "\x1a"


def read_text(path: Path) -> str:
    """The file's text, with no byte order mark and with `\\n` at the end of each line."""
    return decode_text(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise InputError.at(path, "it is a folder", "Give the path of a file")
        check_bytes(path, path.stat().st_size, MAX_FILE_BYTES)
        return path.read_bytes()
    except (OSError, UnicodeError) as error:
        raise unreadable(path, error) from None


def unreadable(place: object, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError.at(place, "there is no such file", "Check the path")
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if isinstance(error, PermissionError):
        return InputError.at(place, f"it cannot be read: {reason}", "Check its permissions")
    return InputError.at(place, f"it cannot be read: {reason}", "Save or copy it again")


def decode_text(content: bytes, place: str) -> str:
    for encoding in _encodings(content):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            text = text.lstrip("\ufeff").rstrip(_DOS_END_OF_FILE)
            return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    cause = "it is not text in UTF-8, UTF-16 or Windows-1252"
    raise InputError.at(place, cause, "Save it as UTF-8 text")


def _encodings(content: bytes) -> tuple[str, ...]:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return (encoding,)
    # With no mark, UTF-16 shows in the zero byte beside each Latin letter.
    start = content[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4:
        return ("utf-16-be" if even > odd else "utf-16-le",)
    return ("utf-8", "cp1252")
