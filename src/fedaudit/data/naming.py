"""Names of classes, sites and groups as indices, whatever their spacing and letter case."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.support.arrays import Array, Ints

_YES = ("1", "true", "yes", "y", "t", "ja", "oui", "si", "sí", "wahr", "vrai", "verdadero")
_NO = ("0", "false", "no", "n", "f", "nein", "non", "falsch", "faux", "falso")
TRUTH = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
GAPS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
"""Ways to write a missing value that are hardly ever the name of a category."""

_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]+|,0{1,2})?")
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,14})(\.0+|,0{1,2})?")
_WHOLE_AS_FLOAT = re.compile(r"^([0-9]+)[.,]0$")
_ID_PADDING = re.compile(r"(?<![0-9])0+(?=[0-9])|(?<![0-9])[\W_]|[\W_](?![0-9])")
_NO_ID = ("", "nan", "<na>", "none", "null", "unknown", "missing", "-", "--", ".")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\u00ad"))
# East Asian keyboards type ASCII's characters in full width. NFKC would also turn 10² into 102.
_HALF_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


@dataclass(frozen=True)
class Named:
    """A value for each record, as an index into `names`."""

    indices: Ints
    names: tuple[str, ...]


def tidy(text: str) -> str:
    # A file's name may hold bytes that are not text, which no report could hold.
    text = text.encode(errors="backslashreplace").decode()
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def fold(text: str) -> str:
    """The form in which two spellings of one name are equal."""
    if text.isascii():
        return " ".join(text.lower().split())
    return tidy(text).translate(_HALF_WIDTH).casefold()


def natural_key(text: str) -> tuple[str | int, ...]:
    """Sorts `site 2` before `site 10`."""
    parts = re.split(r"([0-9]{1,18})", text.casefold())
    return tuple(int(part) if position % 2 else part for position, part in enumerate(parts))


def category_keys(
    spellings: Iterable[str], evidence: Iterable[str] | None = None
) -> dict[str, float | str]:
    """Each spelling's meaning in its column, as the `evidence` or else all the spellings show it.

    Among whole numbers `1.0` is `1`, and among truth values `yes` is `TRUE`. In any other column a
    code is its text: the diagnoses 250.1 and 250.10 differ, and so do 038 and 38.
    """
    folded = {text: fold(text) for text in spellings}
    shown = set(folded.values() if evidence is None else map(fold, evidence))
    # Single letters may be grades or stages: N and F are then two classes, and not both "no".
    letters = {word for word in shown if len(word) == 1 and word.isalpha()}
    is_truth = (letters <= {"y", "n"} or letters == {"t", "f"}) and all(
        _value(word) in (0, 1) for word in shown
    )
    is_whole = all(map(_WHOLE.fullmatch, shown - {""}))
    return {
        text: _value(word) if is_truth or (is_whole and _WHOLE.fullmatch(word)) else word
        for text, word in folded.items()
    }


def name_categories(values: Sequence[str], evidence: Iterable[str] | None = None) -> Named:
    """Indices in the natural order of the names, each under its commonest spelling.

    `evidence` is as in `category_keys`.
    """
    counts = Counter(values)
    keys = category_keys(counts, evidence)
    names: dict[float | str, str] = {}
    for text, _ in counts.most_common():
        names.setdefault(keys[text], tidy(text))
    order = sorted(names, key=_order)
    index = {key: position for position, key in enumerate(order)}
    indices = np.array([index[keys[text]] for text in values], dtype=np.int64)
    return Named(indices, tuple(names[key] for key in order))


def listed_places(spellings: Iterable[str], listed: Sequence[str]) -> dict[str, int]:
    """The place in a spec's list of each spelling that it has, as such or by its value.

    Each spelling is matched by itself, so no record changes what another means.
    """
    places = {fold(name): place for place, name in enumerate(listed)}
    is_truth = set(category_keys(places).values()) <= {0, 1}

    def meaning(word: str) -> float | str:
        return _value(word) if is_truth or _NUMBER.fullmatch(word) else word

    counts = Counter(map(meaning, places))
    by_value = {meaning(word): at for word, at in places.items() if counts[meaning(word)] == 1}
    found = {text: places.get(fold(text), by_value.get(meaning(fold(text)))) for text in spellings}
    return {text: place for text, place in found.items() if place is not None}


def _value(word: str) -> float | str:
    if _NUMBER.fullmatch(word):
        return float(word.replace(",", "."))
    return float(TRUTH[word]) if word in TRUTH else word


def _order(key: float | str) -> tuple[object, ...]:
    """Numbers by their value, and then words."""
    if isinstance(key, str) and not _NUMBER.fullmatch(key):
        return (1, natural_key(key), key)
    return (0, _value(key) if isinstance(key, str) else key, str(key))


def look_alikes(names: Iterable[str]) -> list[list[str]]:
    """Sets of names that differ only in how their words are joined or ended, or in zeros."""
    by_letters: dict[float | str, list[str]] = defaultdict(list)
    for name in names:
        word = re.sub(r"[.,](?!\d)|[ _']|(?<=\w)-(?=\w)", "", fold(name))
        by_letters[_value(word) if _NUMBER.fullmatch(word) else word].append(name)
    return [alike for alike in by_letters.values() if len(alike) > 1]


def name_values(values: Array) -> Named:
    """The same, for an array of numbers, booleans or text."""
    distinct, indices = np.unique(values, return_inverse=True)
    named = name_categories([as_text(value) for value in distinct.tolist()])
    return Named(named.indices[indices], named.names)


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return "" if value is None else str(value)


def number_ids(ids: Iterable[str], notes: list[str]) -> Named:
    """Indices by first appearance. Ids are text, so `007` is not `7`.

    But `7.0` is, as that is how pandas writes the ids of a column that once had a gap.
    """
    index: dict[str, int] = {}
    spellings = list(ids)
    distinct = dict.fromkeys(spellings)
    folded = {text: fold(text) for text in distinct}
    numbers = {
        text: index.setdefault(_WHOLE_AS_FLOAT.sub(r"\1", word), len(index))
        for text, word in folded.items()
    }
    if merged := len({tidy(text) for text in distinct}) - len(set(folded.values())):
        notes.append(f"Group ids that differ only in letter case were joined ({merged:,} of them).")
    if alike := len(index) - len({_ID_PADDING.sub("", word) for word in index}):
        notes.append(
            "Group ids that differ only in leading zeros, spaces or punctuation were kept apart "
            f"({alike:,} of them). If they are one person's, spell them alike."
        )
    if unknown := sum(folded[text] in _NO_ID for text in spellings):
        notes.append(
            f"{plural(unknown, 'record')} with a group id such as 'unknown': taken for one "
            "person's. Give them their own ids, or remove them."
        )
    first = {number: text for text, number in reversed(numbers.items())}
    indices = np.array([numbers[text] for text in spellings], dtype=np.int64)
    return Named(indices, tuple(first[number] for number in range(len(index))))


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def listing(items: Sequence[object], shown: int = 8) -> str:
    listed = ", ".join(map(str, items[:shown]))
    return listed if len(items) <= shown else f"{listed} and {len(items) - shown:,} more"
