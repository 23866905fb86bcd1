"""Cells that list several labels, as `Edema|Mass` does, or as a program saved a collection."""

import re
from collections.abc import Iterable

from fedaudit.data.naming import GAPS, TRUTH, fold

_NO_TAG = GAPS | {"no finding", "no findings", "none"}
_CALL = r"(?:c|list|tuple|set|frozenset|dict_keys|array|character)?"
_COLLECTION = re.compile(rf"\[(.*)\]|\{{(.*)\}}|{_CALL}\((.*?)(?:, dtype=.*)?\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ENTRY = re.compile(rf"({_QUOTED}|[^\s,:][^,:]*)(?:\s*:\s*({_QUOTED}|[^,]*))?")
_ITEM = re.compile(rf"{_QUOTED}|[^\s,][^,]*")


def is_collection(text: str) -> bool:
    """Tell whether a cell is a list, tuple, set or dict as Python, R, JSON or SQL writes one."""
    return bool(_COLLECTION.fullmatch(text))


def split_tags(cells: Iterable[str]) -> dict[str, list[str]]:
    """Return the labels that each cell of one column lists.

    In a dict the labels are the keys. Where all the column's values say yes or no, a key with no
    is absent. Among other numbers, as in PTB-XL's likelihoods, 0 is a value like any other.
    """
    entries = {text: _entries(text) for text in cells}
    values = {value for own in entries.values() for _, value in own} - _NO_TAG
    absent = {"none", "null", "false"}
    if values <= TRUTH.keys():
        absent |= {word for word, is_true in TRUTH.items() if not is_true}
    return {
        text: [tag for tag, value in own if fold(tag) not in _NO_TAG and value not in absent]
        for text, own in entries.items()
    }


def _entries(text: str) -> list[tuple[str, str]]:
    """Return a cell's labels, each with its value in a dict, or else with the empty text."""
    if not is_collection(text):
        # A bar outranks the other separators, which may then be part of a label.
        separator = r"\|" if "|" in text else " " if re.fullmatch(r"[0-9 ]+", text) else "[;,]"
        return [(part.strip(), "") for part in re.split(separator, text)]
    inner = "" if text == "character(0)" else _NUMPY_SCALAR.sub(r"\1", text)
    while match := _COLLECTION.fullmatch(inner):
        is_dict = match[2] is not None and re.match(rf"\s*({_QUOTED}|\d+)\s*:", match[2])
        inner = match[match.lastindex or 0].strip()
        if is_dict:
            pairs = _ENTRY.findall(inner)
            return [(_bare(key), fold(_bare(value)).removesuffix(".0")) for key, value in pairs]
    is_spaced = text.startswith("[") and not re.search("[,'\"]", inner)  # As NumPy prints numbers.
    return [(_bare(part), "") for part in (inner.split() if is_spaced else _ITEM.findall(inner))]


def _bare(text: str) -> str:
    """Return an item without its quotation marks and their escapes."""
    text = text.strip()
    return re.sub(r"\\(['\"\\])", r"\1", text[1:-1]) if re.fullmatch(_QUOTED, text) else text
