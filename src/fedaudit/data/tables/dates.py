"""Dates as days and times as hours, with no silent guess at the order of day and month."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from dateutil.parser import parse

from fedaudit.data.settings import DateOrder

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY, _YEAR = r"\d{1,2}(?:st|nd|rd|th)?", r"(?:1[89]|2[012])\d\d"
_CLOCK = r"(?P<clock>,?[ T:]+\d{1,2}:\d\d.*)?"
_IN_DIGITS = re.compile(
    r"(?P<date>\d{1,2}([./-]) ?\d{1,2}\2 ?(?:\d{4}|\d\d)|\d{4}([./-])\d{1,2}\3\d{1,2})" + _CLOCK
)
_UNMISTAKABLE = re.compile(
    rf"(?P<date>(?:{_DAY}\W*{_MONTH}\W*|{_MONTH}\W*{_DAY}\W+)\d{{4}}|\d{{4}}\W*{_MONTH}\W*{_DAY}"
    rf"|{_MONTH}\W+{_YEAR}|{_YEAR}[/-](?:0?[1-9]|1[0-2])|(?:0[1-9]|1[0-2])[/-]{_YEAR})" + _CLOCK,
    re.IGNORECASE,
)
_SHORT_NAMED = re.compile(rf"(?P<date>\d{{1,2}}[ -]?{_MONTH}[ -]?\d\d)" + _CLOCK, re.IGNORECASE)
_TIME = re.compile(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]\.?m\.?)?", re.IGNORECASE)
_FORMATS: dict[DateOrder, str] = {"dmy": "%d %m %Y", "mdy": "%m %d %Y", "ymd": "%Y %m %d"}
_DOUBTFUL_YEARS = range(2036, 2069)
"""A year of two digits that is read as one of these may well be a birth's, a century before."""
_EPOCH = datetime(1970, 1, 1)
_SECONDS_A_DAY = 86_400


class DateError(ValueError):
    """Dates that cannot be read, with the cause, in which `{}` stands for them, and the remedy."""

    def __init__(self, texts: Collection[str], cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.texts, self.cause, self.remedy = texts, cause, remedy


def looks_like_date(text: str) -> bool:
    """Tell whether a cell has the shape of a date, whether or not there is such a day."""
    return any(form.fullmatch(text) for form in (_IN_DIGITS, _UNMISTAKABLE, _SHORT_NAMED))


def hours_of(text: str) -> float | None:
    """Return a time of day or a duration, such as `8:30 pm` or `36:15`, in hours."""
    if not (match := _TIME.fullmatch(text)):
        return None
    hours = int(match[1])
    if match[4]:
        hours = hours % 12 + (12 if match[4][0] in "pP" else 0)
    return hours + int(match[2]) / 60 + float(match[3] or 0) / 3600


def days_of(texts: Collection[str], order: DateOrder | None) -> dict[str, float]:
    """Return each date as days since 1970.

    Args:
        texts: The cells of one column that look like dates.
        order: That of day, month and year. By default, the only one that makes a date of each.

    Raises:
        DateError: If a cell is no date, or if the cells allow two readings.
    """
    orders = [order] if order else list(_FORMATS)
    tried = [{text: _days(text, own) for text in texts} for own in orders]
    unread = min(({text for text in texts if days[text] is None} for days in tried), key=len)
    if unread:
        cause = "{} is no date, in the order that the rest of the column has"
        raise DateError(unread, cause, "Mend the cell. A year takes four digits, as in 2024-02-01")
    whole = [days for days in tried if None not in days.values()]
    if doubtful := {text for text in texts if len({days[text] for days in whole}) > 1}:
        cause = "{} may be either of two dates, and no other cell of the column settles which"
        remedy = 'Set data.date_order to "dmy", "mdy" or "ymd", or write dates as 2024-02-01'
        raise DateError(doubtful, cause, remedy)
    return {text: days for text, days in whole[0].items() if days is not None}


def possible_orders(texts: Collection[str]) -> list[DateOrder]:
    """Return the orders of day, month and year under which each of these dates is one."""
    dates = [text for text in texts if looks_like_date(text)]
    return [order for order in _FORMATS if all(_days(text, order) is not None for text in dates)]


def _days(text: str, order: DateOrder) -> float | None:
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_A_DAY
    match = (
        _UNMISTAKABLE.fullmatch(text) or _IN_DIGITS.fullmatch(text) or _SHORT_NAMED.fullmatch(text)
    )
    with suppress(ValueError, OverflowError):
        if match and (day := _day(match["date"], order)):
            return (day - _EPOCH).days + _part_of_day(match["clock"] or "")
    return None


@lru_cache(maxsize=1 << 16)
def _day(date: str, order: DateOrder) -> datetime | None:
    if _UNMISTAKABLE.fullmatch(date):
        named: datetime = parse(date, default=_EPOCH)
        return named
    parts = re.findall(r"\d+|[^\W\d]+", date)
    if len(parts[0]) == 4:
        return datetime(int(parts[0]), int(parts[1]), int(parts[2]))
    # dateutil would swap day and month in silence wherever the given order makes no date.
    form = "%d %b %Y" if parts[1].isalpha() else _FORMATS[order]
    written = " ".join(part[:3] if part.isalpha() else part for part in parts)
    if len(parts[2]) == 4:
        return datetime.strptime(written, form)
    day = datetime.strptime(written, form.replace("%Y", "%y"))
    return None if day.year in _DOUBTFUL_YEARS else day


@lru_cache(maxsize=1 << 16)
def _part_of_day(clock: str) -> float:
    moment: datetime = parse(clock.lstrip(", T:"), default=_EPOCH) if clock else _EPOCH
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_A_DAY
