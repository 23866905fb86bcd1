"""Numbers that come with a bound or a unit, such as `<0.01`, `90+` and `72.4 kg`."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from fedaudit.data.naming import tidy
from fedaudit.data.tables.numbers import readings

_UNIT = r"[°µμ]?[^\W\d_][^\W\d_]*[²³23]?(?:/[\w.²³]{1,8}){0,2}|/\w{1,8}|[x×]?10[\^*e]?\d+/\w{1,3}"
_QUANTITY = re.compile(
    r"(?P<bound>[<>]=?|=[<>]|[≤≥~])? ?(?P<digits>[-+−]?[\d.,'’]*(?: \d{3})*[\d.,]*\d%?)"
    rf"(?P<plus>\+)?(?: ?(?P<unit>{_UNIT})\.?)?"
)
# Ordinals and codes end in letters too.
_NO_QUANTITY = re.compile(r"\d+(st|nd|rd|th)|\d{4,}[A-Z]|\d+[xX]\d*")
_LONGEST = 40
# Pint takes these for coulombs, farads and the like.
_CLINICAL_UNITS = {
    **dict.fromkeys(("c", "°c"), "degC"),
    **dict.fromkeys(("f", "°f"), "degF"),
    **dict.fromkeys(("y", "yo", "yrs"), "year"),
    **dict.fromkeys(("mo", "mos", "mths"), "month"),
    **dict.fromkeys(("w", "wk", "wks"), "week"),
    **dict.fromkeys(("bpm", "/min"), "1/minute"),
    "mmhg": "mmHg",
    "kpa": "kPa",
    "st": "stone",
}


@dataclass(frozen=True)
class Quantity:
    digits: str
    """The number as it is written, whose decimal mark is for its column to settle."""
    unit: str
    """In lower case, and empty if there is none."""
    is_bound: bool


def split_quantity(text: str) -> Quantity | None:
    """Return the parts of a cell such as `> 89` or `72,4 kg`, or None if it is no such cell."""
    text = tidy(text)
    if len(text) > _LONGEST or _NO_QUANTITY.fullmatch(text):
        return None
    if not (match := _QUANTITY.fullmatch(text)) or not readings(match["digits"]):
        return None
    unit = (match["unit"] or "").lower()
    return Quantity(match["digits"], unit, bool(match["bound"] or match["plus"]))


@cache
def conversion(unit: str, wanted: str) -> tuple[float, float] | None:
    """Return the factor and the offset that turn one unit into another, or None if none does."""
    if unit == wanted:
        return 1.0, 0.0
    own, target = (_CLINICAL_UNITS.get(name, name) for name in (unit, wanted))
    units = _units()
    try:
        zero, one = (units.Quantity(value, own).m_as(target) for value in (0.0, 1.0))
    except Exception:  # Pint's parser raises errors of many types on what is no unit.
        return None
    return (one - zero, zero) if unit and wanted else None


@cache
def _units() -> Any:
    import pint

    return pint.UnitRegistry()
