"""Guessing from names and values what a table's columns are for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fedaudit.data.naming import category_keys, name_categories
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.columns import UnusableColumnError, id_headers, read_column
from fedaudit.data.tables.numbers import NumberReader
from fedaudit.data.tables.roles import (
    FEW_VALUES,
    header_words,
    likely_group,
    named_like,
    split_header,
)
from fedaudit.data.tables.table import Table
from fedaudit.support.errors import InputError

SITE_WORDS = (
    *("site", "hospital", "centre", "center", "clinic", "institution", "institute", "facility"),
    *("bank", "branch", "silo", "client", "node"),
)
_CLEAR_LABEL_WORDS = ("label", "target", "class", "diagnosis", "outcome", "dx")
_LABEL_WORDS = (*_CLEAR_LABEL_WORDS, "y", "labels", "category", "finding", "result")
_MOST_SITES = 200


@dataclass(frozen=True)
class Guess:
    """A value for a key of `[data]`, and the reason for it."""

    key: str
    value: str | list[str]
    reason: str


def guess_columns(table: Table, file_header: str | None, named: Mapping[str, str]) -> list[Guess]:
    """`file_header` is a manifest's column of paths, and `named` the roles that need no guess."""
    roles = {key: header for key, name in named.items() if name and (header := table.find(name))}
    taken = {header for header in (file_header, split_header(table), *roles.values()) if header}
    guesses: list[Guess] = []

    def take(key: str, headers: list[str], fits: Callable[[int], bool], reason: str) -> None:
        if key in roles or key in named:
            return
        for header in headers:
            if header not in taken and fits(_distinct(table, header)):
                guesses.append(Guess(key, header, reason))
                roles[key] = header
                taken.add(header)
                return

    def is_class(distinct: int) -> bool:
        return 2 <= distinct <= max(FEW_VALUES, len(table) / 4)

    def is_site(distinct: int) -> bool:
        return 2 <= distinct <= min(_MOST_SITES, len(table) / 4)

    def recurs(distinct: int) -> bool:
        return FEW_VALUES < distinct < len(table)

    take("label", named_like(table, _LABEL_WORDS), is_class, "by its name")
    take("site", named_like(table, SITE_WORDS), is_site, "by its name")
    if group := likely_group(table, taken):
        take("group", [group], lambda _: True, "by its name, and since its values recur")
    take("label", _mentioning(table, _CLEAR_LABEL_WORDS), is_class, "by a word in its name")
    ids = id_headers(table)
    take("group", ids, recurs, "as an id whose values recur")
    take("id", ids, lambda distinct: distinct == len(table), "as an id that never recurs")
    last_first = list(reversed(table.headers))
    take("label", last_first, lambda n: 2 <= n <= FEW_VALUES, "as the last column with few values")
    if file_header is None:
        copies = [
            header
            for key in ("label", "site")
            if key in roles
            for header in _copies(table, roles[key], taken)
        ]
        guesses += _feature_guesses(table, taken, [*ids, *copies])
    return guesses


def _distinct(table: Table, header: str) -> int:
    return len(set(category_keys(set(table[header].tolist())).values()))


def _mentioning(table: Table, words: tuple[str, ...]) -> list[str]:
    return [header for word in words for header in table.headers if word in header_words(header)]


def _copies(table: Table, original: str, taken: set[str]) -> list[str]:
    """Columns that say the same in other words. Given the label, a model has nothing to learn."""
    values = name_categories(table[original].tolist()).indices.tolist()
    distinct = len(set(values))
    return [
        header
        for header in table.headers
        if header not in taken
        and len(set(cells := table[header].tolist())) == distinct
        and len(set(zip(cells, values, strict=True))) == distinct
    ]


def _feature_guesses(table: Table, taken: set[str], unfit: list[str]) -> list[Guess]:
    settings, numbers = DataSettings(source=table.place), NumberReader(table)
    ignored, categorical = [], []
    for header in table.headers:
        if header in taken:
            continue
        if header in unfit:
            ignored.append(header)
            continue
        try:
            read_column(table, header, numbers, settings, is_category=False)
        except UnusableColumnError:
            ignored.append(header)
        except InputError:
            # Among many values, a stray word is a mistake, which loading reports with its row.
            if _distinct(table, header) <= min(FEW_VALUES, len(table) / 4):
                categorical.append(header)
    guesses = [
        Guess(
            "ignore", ignored, "as ids, free text, unclear dates, or copies of the label or site"
        ),
        Guess("categorical", categorical, "as a few values that are not all numbers"),
    ]
    return [guess for guess in guesses if guess.value]
