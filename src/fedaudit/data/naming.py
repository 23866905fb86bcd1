"""Names of classes, sites and groups as indices, whatever their spacing and letter case."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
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
_GRADE = re.compile(r"[+-]?([0-9]{1,2}(\.[0-9]*|,[0-9]{1,2})?|\.[0-9]+)")
_MOST_GRADES = 20
_JOINTS = re.compile(
    r"""^['"]|['".,]$|(?<=[^\W\d_])(\.?[ _]+|-|['’])(?=[^\W_])|(?<=\d)[ _]+(?=[^\W\d_])"""
)
_GENOTYPE = re.compile(r"([a-z])\1")
_SYNONYMS = {"true": "yes", "false": "no"}
_ID_AS_FLOAT = re.compile(r"^([0-9]+)(\.0+|,00?)$")
_SPACED_DIGITS = re.compile(r"[0-9]{1,3}([,.'’][0-9]{3})+|[0-9 ]+|[0-9]{3}-[0-9]{2,3}-[0-9]{4}")
_ID_PADDING = re.compile(r"(?<![0-9])(0+(?=[0-9])|-)|-(?![0-9])")
_ID_JOINT = re.compile(r"[\W_]+")
NO_ID = ("", "nan", "<na>", "none", "null", "unknown", "missing", "-", "--", ".")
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
    """Return the form in which two spellings of one name are equal."""
    if text.isascii():
        return " ".join(text.lower().split())
    return tidy(text).translate(_HALF_WIDTH).casefold()


def natural_key(text: str) -> tuple[str | int, ...]:
    """Sort `site 2` before `site 10`."""
    parts = re.split(r"([0-9]{1,18})", text.casefold())
    return tuple(int(part) if position % 2 else part for position, part in enumerate(parts))


def category_keys(
    spellings: Iterable[str], evidence: Iterable[str] | None = None
) -> dict[str, float | str]:
    """Return a key for each spelling, which is equal for the spellings of one value.

    Among whole numbers `1.0` is `1`, among a few grades `.5` is `0.50`, and among truth values `Y`
    is `TRUE`. In any other column a code is its digits: the diagnoses 250.1 and 250.10 differ, and
    so do 038 and 38. Words are one however they are joined, as `very mild` and `Very_Mild` are.
    Only among genotypes such as `AA` and `Aa` does letter case count.

    Args:
        spellings: The texts of one column.
        evidence: The texts that show which kind of column it is. By default, all of them.
    """
    folded = {text: fold(text) for text in spellings}
    written = list(folded if evidence is None else evidence)
    shown = set(folded.values() if evidence is None else map(fold, written))
    if all(map(_GENOTYPE.fullmatch, shown - GAPS)) and any(map(_is_heterozygous, written)):
        return {text: word if word in GAPS else tidy(text) for text, word in folded.items()}
    # Single letters may be grades or stages: N and F are then two classes, and not both "no".
    letters = {word for word in shown if len(word) == 1 and word.isalpha()}
    is_truth = (letters <= {"y", "n"} or letters == {"t", "f"}) and all(
        _value(word) in (0, 1) for word in shown
    )
    is_whole, is_graded = all(map(_WHOLE.fullmatch, shown - {""})), _are_grades(shown)

    def key(word: str) -> float | str:
        if is_graded and _GRADE.fullmatch(word):
            return float(word.replace(",", "."))
        if (is_truth and word in TRUTH) or ((is_truth or is_whole) and _WHOLE.fullmatch(word)):
            return _value(word)
        return _joined(word)

    return {text: key(word) for text, word in folded.items()}


def name_categories(values: Sequence[str]) -> Named:
    """Assign numbers to the values, in the natural order of their commonest spellings."""
    counts = Counter(values)
    keys = category_keys(counts)
    names: dict[float | str, str] = {}
    for text, _ in counts.most_common():
        names.setdefault(keys[text], tidy(text))
    order = sorted(names, key=lambda key: _order(key if isinstance(key, float) else names[key]))
    index = {key: position for position, key in enumerate(order)}
    indices = np.array([index[keys[text]] for text in values], dtype=np.int64)
    return Named(indices, tuple(names[key] for key in order))


def listed_places(spellings: Iterable[str], listed: Sequence[str]) -> dict[str, int]:
    """Return the place in a spec's list of each spelling that it has, as such or by its value.

    Each spelling is matched by itself, so no record changes what another means.
    """
    places = {fold(name): place for place, name in enumerate(listed)}
    is_truth = set(category_keys(places).values()) <= {0, 1}

    def meaning(word: str) -> float | str:
        is_value = _NUMBER.fullmatch(word) or (is_truth and word in TRUTH)
        return _value(word) if is_value else _joined(word)

    counts = Counter(map(meaning, places))
    by_value = {meaning(word): at for word, at in places.items() if counts[meaning(word)] == 1}
    found = {text: places.get(fold(text), by_value.get(meaning(fold(text)))) for text in spellings}
    if any(map(_is_heterozygous, listed)):
        found |= {text: listed.index(text) for text in found if text in listed}
    return {text: place for text, place in found.items() if place is not None}


def _is_heterozygous(text: str) -> bool:
    return bool(_GENOTYPE.fullmatch(fold(text))) and len(set(tidy(text))) == 2


def _value(word: str) -> float | str:
    if _NUMBER.fullmatch(word):
        return float(word.replace(",", "."))
    return float(TRUTH[word]) if word in TRUTH else word


def _joined(word: str) -> str:
    """Return a folded name without the marks that only join, end or quote its words."""
    return _SYNONYMS.get(word) or _JOINTS.sub("", word) or word


def _are_grades(words: Collection[str]) -> bool:
    """Tell whether these are a few short numbers, perhaps beside words, and so no codes."""
    numbers = [word for word in words if _NUMBER.fullmatch(word)]
    is_numbered = any(word.endswith(".10") and f"{word[:-2]}9" in words for word in numbers)
    return len(words) <= _MOST_GRADES and all(map(_GRADE.fullmatch, numbers)) and not is_numbered


def _order(key: float | str) -> tuple[object, ...]:
    """Sort numbers by their value, and then words."""
    if isinstance(key, float):
        return (0, key, str(key))
    word = fold(key)
    return (0, _value(word), word) if _NUMBER.fullmatch(word) else (1, natural_key(word), key)


def count_look_alikes(names: Iterable[str]) -> int:
    """Count the names that are one number in other digits, as the codes 038 and 38 are."""
    values = Counter(_value(word) for word in map(fold, names) if _NUMBER.fullmatch(word))
    return sum(count for count in values.values() if count > 1)


def name_values(values: Array) -> Named:
    """Assign numbers to an array of numbers, booleans or text, as `name_categories` does."""
    distinct, indices = np.unique(values, return_inverse=True)
    named = name_categories([as_text(value) for value in distinct.tolist()])
    return Named(named.indices[indices], named.names)


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return "" if value is None else str(value)


def id_key(text: str) -> str:
    """Return the form in which the spellings of one id are equal, as `007` and `7.0` are.

    Spellings so alike are far more often one person's than two people's.
    """
    if text.isdecimal() and text.isascii():  # Most ids are, and a table may have millions.
        return text.lstrip("0") or "0"
    if (word := fold(text)).startswith("-") and word[1:2].isdecimal():
        return "-" + id_key(word[1:])  # A sign is no punctuation: -7 and 7 are two people.
    word = _ID_AS_FLOAT.sub(r"\1", word)
    word = _ID_JOINT.sub("", word) if _SPACED_DIGITS.fullmatch(word) else word
    return _ID_PADDING.sub("", _ID_JOINT.sub("-", word))


def number_ids(ids: Iterable[str], notes: list[str]) -> Named:
    """Assign numbers to ids by their `id_key`, in the order of their first appearance."""
    index: dict[str, int] = {}
    spellings = list(ids)
    folded = {text: fold(text) for text in dict.fromkeys(spellings)}
    numbers = {text: index.setdefault(id_key(text), len(index)) for text in folded}
    if merged := len(set(map(tidy, folded))) - len(index):
        notes.append(
            "Group ids that differ only in letter case, zeros, spaces or punctuation were joined "
            f"({merged:,} of them). If they are different people's, give them other ids."
        )
    if unknown := sum(folded[text] in NO_ID for text in spellings):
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
