"""Reading a TOML file, with a remedy for each common slip."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedaudit.data.text import read_text
from fedaudit.support.documents import plain_document
from fedaudit.support.errors import Fault, InputError, raise_faults
from fedaudit.support.files import MAX_SOURCE_BYTES
from fedaudit.support.paths import PATH_KEYS

_BACKSLASHES = "Write the path with forward slashes, or in 'single quotes'"


def read_toml(path: Path) -> dict[str, Any]:
    """Return the file's tables, or raise `InputError` with the line that is wrong."""
    text = read_text(path, MAX_SOURCE_BYTES)
    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise _unreadable(path, text, str(error)) from None
    document = plain_document(tables)
    raise_faults(_escaped_paths(document, ""))
    return document


def _escaped_paths(value: object, key: str) -> Iterator[Fault]:
    """Yield a fault for each path in which TOML has read a backslash and a letter as a control."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _escaped_paths(item, f"{key}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from _escaped_paths(item, key)
    elif key.rpartition(".")[2] in PATH_KEYS and re.search("[\b\t\n\f\r]", str(value)):
        yield Fault(key[1:], "TOML reads a backslash in double quotes as an escape", _BACKSLASHES)


def _unreadable(path: Path, text: str, message: str) -> InputError:
    cause, _, position = message.partition(" (at ")
    number = re.match(r"line (\d+)", position)
    if not number:
        return InputError.at(path, f"it is not valid TOML: {cause}", "Close what is left open")
    line = text.split("\n")[int(number[1]) - 1].strip()
    if re.search("[“”‘’„]", line):
        remedy = 'Replace the curly quotes by straight ones, "like these"'
    elif re.search("[\u00a0\u2007\u202f\u200b]", line):
        remedy = "Type the line again: it holds a space that is not an ordinary one"
    elif re.search(r"=\s*-?\d+,\d", line):
        remedy = "Write numbers with a decimal point, and with no thousands separator"
    elif "\\" in line:
        remedy = _BACKSLASHES
    elif re.search(r"=\s*(true|false|yes|no)\b", line, re.IGNORECASE) and cause == "Invalid value":
        remedy = "Write true or false, in small letters"
    elif "overwrite" in cause or "twice" in cause:
        remedy = "Give each key and table once"
    else:
        remedy = "Write `key = value`, with text in quotes and lists in square brackets"
    place = f"{path}, line {number[1]}"
    return InputError.at(place, f"{line[:80]!r} is not valid TOML: {cause.lower()}", remedy)
