"""Reading TOML as people save and type it."""

import re
import tomllib
from pathlib import Path
from typing import Any

from fedaudit.data.text import read_text
from fedaudit.support.documents import plain_document
from fedaudit.support.errors import InputError
from fedaudit.support.files import MAX_SOURCE_BYTES

_PATH_SETTING = re.compile(
    r"""((?:^|[.{,])[ \t"']*(?:source|weights|name|extra_attacks)[ \t"']*=)(.*)$""", re.MULTILINE
)
_QUOTED = re.compile(r"""'[^'\n]*'|"[^"\n]*"|#.*""")
_DELIBERATE_ESCAPE = re.compile(r'\\\\|\\"|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}')
_FLAG = re.compile(
    r"^([ \t]*[\w.-]+[ \t]*=[ \t]*)(true|yes|false|no)(?=[ \t]*(?:#.*)?$)",
    re.MULTILINE | re.IGNORECASE,
)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_SOURCE_BYTES)
    text = _PATH_SETTING.sub(lambda m: m[1] + _QUOTED.sub(_windows_path, m[2]), text)
    text = _FLAG.sub(lambda m: m[1] + str(m[2].lower() in ("true", "yes")).lower(), text)
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, ValueError, RecursionError) as error:
        raise _unreadable(path, text, str(error)) from None
    return plain_document(tables)


def _windows_path(quoted: re.Match[str]) -> str:
    """In "data\\train", TOML would read a tab. Nobody means that in a path."""
    text = quoted[0]
    is_raw = text.startswith('"') and "\\" in _DELIBERATE_ESCAPE.sub("", text)
    return text.replace("\\", "\\\\") if is_raw else text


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
    elif "overwrite" in cause or "twice" in cause:
        remedy = "Give each key and table once"
    else:
        remedy = "Write `key = value`, with text in quotes and lists in square brackets"
    place = f"{path}, line {number[1]}"
    return InputError.at(place, f"{line[:80]!r} is not valid TOML: {cause.lower()}", remedy)
