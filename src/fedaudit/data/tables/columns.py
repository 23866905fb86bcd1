"""What a feature column holds: numbers, yes and no, dates, or categories."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from fedaudit.data.limits import MAX_CATEGORIES
from fedaudit.data.naming import GAPS, category_keys, fold, listed_places, name_categories
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.headers import FEW_VALUES
from fedaudit.data.tables.numbers import NumberReader
from fedaudit.data.tables.table import Table
from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.support.errors import InputError

_DATE = re.compile(r"\d{1,4}([./-])(\d{1,2}|[a-zA-Z]{3})\1\d{1,4}([ T].*)?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = r"\d{1,2}(st|nd|rd|th)?"
_DATE_WITH_NAME = re.compile(
    rf"(({_DAY}\W*{_MONTH}\W*|{_MONTH}\W*{_DAY}\W+)\d{{4}}|\d{{4}}\W*{_MONTH}\W*{_DAY})"
    r"(,? \d{1,2}:\d\d(:\d\d)?( ?[ap]m)?)?",
    re.IGNORECASE,
)
_SECONDS_A_DAY = 86_400


class UnusableColumnError(InputError):
    """A column that is no feature as it stands, although no cell of it is wrong."""


def read_column(
    table: Table, header: str, numbers: NumberReader, settings: DataSettings, *, is_category: bool
) -> Array:
    """Floats with NaN for a gap, or else the indices of categories."""
    if not is_category and (values := _numeric(table, header, numbers, settings)) is not None:
        return _checked(table, header, values, settings)
    column = table.coded(header)
    named = name_categories(with_one_gap(column.names, settings))
    most = MAX_CATEGORIES if is_category else min(MAX_CATEGORIES, max(FEW_VALUES, len(table) / 2))
    if len(named.names) > most:
        raise UnusableColumnError.at(
            f"{table.place}, column '{header}'",
            f"it holds {len(named.names):,} different texts, which are too many for categories",
            "List it in data.ignore, or name it as data.id or data.group",
        )
    return named.indices[column.indices]


def listed_column(
    table: Table, header: str, categories: list[str | int], settings: DataSettings
) -> Ints:
    """Each cell's place among the categories that the spec lists, or -1 for a gap."""
    cells: list[str] = table[header].tolist()
    # A listed name counts even where it could be a gap, as "NA" can.
    places = listed_places(set(cells), list(map(str, categories)))
    if unknown := present_texts(cells, settings) - places.keys():
        where = np.array([text in unknown for text in cells])
        remedy = "Mend the cell, or add it to data.categories"
        raise table.error(header, where, "{} is not among the column's categories", remedy)
    return np.array([places.get(text, -1) for text in cells])


def present_texts(cells: Collection[str], settings: DataSettings) -> set[str]:
    gaps = GAPS | {fold(text) for text in settings.missing}
    return {text for text in set(cells) if fold(text) not in gaps}


def with_one_gap(cells: Collection[str], settings: DataSettings) -> list[str]:
    """The cells, with every way to write a missing value as the empty text."""
    present = present_texts(cells, settings)
    return [text if text in present else "" for text in cells]


def _numeric(
    table: Table, header: str, numbers: NumberReader, settings: DataSettings
) -> Floats | None:
    """The column as numbers, truth values or days. None if it holds categories."""
    values, is_text = numbers.read(header)
    if not is_text.any():
        return values
    column = table.coded(header)
    present = present_texts(column.names, settings)
    if (meanings := _truths(present) or _days(table, header, present)) is not None:
        return np.array([meanings.get(text, np.nan) for text in column.names])[column.indices]
    if is_text.sum() <= np.count_nonzero(~np.isnan(values)):
        raise table.error(
            header,
            is_text,
            "{} is not a number, as the rest of the column is",
            "Mend the cell, or list it in data.missing, or the column in data.categorical",
        )
    return None


def _checked(table: Table, header: str, values: Floats, settings: DataSettings) -> Floats:
    if (is_vast := np.abs(values) > np.finfo(np.float32).max).any():
        raise table.error(header, is_vast, "{} is too large", "Mend the cell, or leave it empty")
    if settings.standardize is False and (is_gap := np.isnan(values)).any():
        remedy = "Fill it in, or remove data.standardize = false so that it is filled in for you"
        raise table.error(header, is_gap, "a value is missing", remedy)
    return values


def _truths(texts: Collection[str]) -> dict[str, float] | None:
    keys = category_keys(texts)
    truths = {text: float(key) for text, key in keys.items() if key in (0, 1)}
    return truths if len(truths) == len(keys) else None


def _days(table: Table, header: str, texts: set[str]) -> dict[str, float] | None:
    """Dates as days since 1970. 01/02/2024 is two dates, and so is 1-Feb-24: neither is read."""
    named = {text for text in texts if _DATE_WITH_NAME.fullmatch(text)}
    if sum(text in named or bool(_DATE.fullmatch(text)) for text in texts) * 2 <= len(texts):
        return None
    from dateutil.parser import parse

    days = {}
    for text in texts:
        with suppress(ValueError, OverflowError):
            moment = (
                parse(text) if text in named else datetime.fromisoformat(text.replace("/", "-"))
            )
            days[text] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_A_DAY
    if len(days) < len(texts):
        where = np.array([text in texts and text not in days for text in table[header].tolist()])
        cause = "{} is not a date written as year-month-day, or with the month's name and full year"
        remedy = "Write dates as 2024-02-01 or 1 Feb 2024, or list the column in data.ignore"
        raise UnusableColumnError(*table.error(header, where, cause, remedy).faults)
    return days
