"""What each feature column holds: numbers, yes and no, dates, or categories."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from fedaudit.data.limits import MAX_CATEGORIES
from fedaudit.data.naming import category_keys, fold, listing, name_categories
from fedaudit.data.settings import COLUMN_KEYS, DataSettings
from fedaudit.data.store import Store, check_decoded_size
from fedaudit.data.tables.encoding import one_hot, standardized
from fedaudit.data.tables.numbers import GAPS, NumberReader
from fedaudit.data.tables.roles import (
    FEW_VALUES,
    GROUP_WORDS,
    ID_ENDINGS,
    header_words,
    named_like,
    person_headers,
    role_headers,
)
from fedaudit.data.tables.table import Table
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

_DATE = re.compile(r"\d{1,4}([./-])(\d{1,2}|[a-zA-Z]{3})\1\d{1,4}([ T].*)?")
_SECONDS_A_DAY = 86_400


class UnusableColumnError(InputError):
    """A column that is no feature as it stands, although no cell of it is wrong."""


@dataclass(frozen=True, eq=False)
class TableFeatures:
    columns: dict[str, Array]
    """Floats for a numeric column, with NaN for a gap, and integers for categories."""
    listed: dict[str, int]
    """How many categories a column has, where the spec lists them."""
    standardize: bool
    used_keys = COLUMN_KEYS

    def key(self, records: Ints) -> None:
        return None

    def decode(
        self, records: Ints, is_test: Bools, store: Store, notes: list[str]
    ) -> Iterator[Array]:
        inputs: list[Array] = []
        blurred: list[str] = []
        row_bytes = 0
        for header, column in self.columns.items():
            values = column[records]
            if header in self.listed:
                inputs.append(one_hot(values, np.arange(self.listed[header])))
            elif values.dtype.kind != "f":
                inputs.append(one_hot(values, known := np.unique(values[is_test])))
                # One category that the test records lack still has a code of its own: all zeros.
                blurred += [header] if len(np.unique(values)) > len(known) + 1 else []
            elif self.standardize:
                inputs.append(standardized(values, is_test))
            else:
                inputs.append(values[:, None].astype(np.float32))
            row_bytes += inputs[-1][0].nbytes
            check_decoded_size(len(records), row_bytes)
        if blurred:
            notes.append(
                f"Some categories of {listing(blurred)} are in no test record, so the model cannot "
                "tell them apart, and may leak less about rare values than yours would. List the "
                "categories in data.categories."
            )
        yield np.hstack(inputs)


def read_features(table: Table, settings: DataSettings, notes: list[str]) -> TableFeatures:
    faults: list[Fault] = []
    chosen = {
        key: _headers(table, getattr(settings, key) or [], key, faults)
        for key in ("features", "ignore", "categorical", "categories")
    }
    listed = {table.find(name): values for name, values in settings.categories.items()}
    roles = role_headers(table, settings)
    faults += [
        Fault("data.features", f"'{header}' has another role, and is never a feature", "Remove it")
        for header in chosen["features"]
        if header in roles
    ]
    headers = [
        header
        for header in chosen["features"] or table.headers
        if header not in roles and header not in chosen["ignore"]
    ]
    declared = {*chosen["features"], *chosen["categorical"], *chosen["categories"]}
    if ids := [header for header in id_headers(table) if header in set(headers) - declared]:
        headers = [header for header in headers if header not in ids]
        notes.append(
            f"Columns that look like ids are not given to the model: {listing(ids)}. "
            "List a column in data.features to use it."
        )
    numbers = NumberReader(table, settings.decimal, settings.missing)
    columns, sizes = {}, {}
    for header in headers:
        with collect_into(faults):
            if header in listed:
                columns[header] = _listed_column(table, header, listed[header], settings)
                sizes[header] = len(listed[header])
            else:
                is_category = header in chosen["categorical"]
                columns[header] = read_column(
                    table, header, numbers, settings, is_category=is_category
                )
    if not headers:
        faults.append(
            Fault(table.place, "no column is left as a feature", "Add the model's inputs")
        )
    raise_faults(faults)
    if empty := [header for header, values in columns.items() if np.isnan(values).all()]:
        notes.append(
            f"Columns with no value in any row tell the model nothing: {listing(empty)}. "
            "If they hold formulas, open the workbook and save it, which stores their results."
        )
    return TableFeatures(columns, sizes, settings.standardize is not False)


def id_headers(table: Table) -> list[str]:
    """Columns that are named like an id, and have too many values to be a code."""
    people = person_headers(table)
    named = named_like(table, (*GROUP_WORDS, "record", "row", "sample"))
    found = []
    for header in table.headers:
        words = header_words(header) or ["id"]
        is_index = words[0] in ("index", "unnamed") and all(map(str.isdigit, words[1:2]))
        is_index |= header.startswith("__index_level_")  # As pandas saves its index in Parquet.
        if is_index or header in named or words[-1] in ID_ENDINGS:
            cells = set(table[header].tolist())
            is_measure = any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", text) for text in cells)
            least = len(table) if is_index else min(FEW_VALUES + 1, len(table))
            if (len(cells) >= least or header in people) and not is_measure:
                found.append(header)
    return found


def read_column(
    table: Table, header: str, numbers: NumberReader, settings: DataSettings, *, is_category: bool
) -> Array:
    if not is_category:
        values, is_text = numbers.read(header)
        if not is_text.any():
            return _checked(table, header, values, settings)
    cells: list[str] = table[header].tolist()
    present = _present(cells, settings)
    if not is_category:
        if (meanings := _truths(present) or _days(table, header, present)) is not None:
            values = np.array([meanings.get(text, np.nan) for text in cells])
            return _checked(table, header, values, settings)
        if is_text.sum() <= np.count_nonzero(~np.isnan(values)):
            raise table.error(
                header,
                is_text,
                "{} is not a number, as the rest of the column is",
                "Mend the cell, or list it in data.missing, or the column in data.categorical",
            )
    named = name_categories([text if text in present else "" for text in cells])
    most = MAX_CATEGORIES if is_category else min(MAX_CATEGORIES, max(FEW_VALUES, len(table) / 2))
    if len(named.names) > most:
        raise UnusableColumnError.at(
            f"{table.place}, column '{header}'",
            f"it holds {len(named.names):,} different texts, which are too many for categories",
            "List it in data.ignore, or name it as data.id or data.group",
        )
    return named.indices


def _listed_column(
    table: Table, header: str, categories: list[str | int], settings: DataSettings
) -> Ints:
    """Each cell's place among the categories that the spec lists, or -1 for a gap."""
    cells: list[str] = table[header].tolist()
    names = list(map(str, categories))
    present = _present(cells, settings)
    keys = category_keys({*names, *present})
    # A listed name counts even where it could be a gap, as "NA" can.
    places = {fold(name): place for place, name in enumerate(names)}
    by_key = {keys[name]: place for place, name in enumerate(names)}
    found = {text: places.get(fold(text), -1) for text in set(cells)}
    found |= {text: by_key.get(keys[text], -1) for text in present}
    if unknown := {text for text in present if found[text] < 0}:
        where = np.array([text in unknown for text in cells])
        remedy = "Mend the cell, or add it to data.categories"
        raise table.error(header, where, "{} is not among the column's categories", remedy)
    return np.array([found[text] for text in cells])


def _present(cells: list[str], settings: DataSettings) -> set[str]:
    gaps = GAPS | {fold(text) for text in settings.missing}
    return {text for text in set(cells) if fold(text) not in gaps}


def _headers(table: Table, names: Iterable[str], key: str, faults: list[Fault]) -> list[str]:
    headers = []
    for name in names:
        with collect_into(faults):
            headers.append(table.require(name, f"data.{key}"))
    return list(dict.fromkeys(headers))


def _checked(table: Table, header: str, values: Floats, settings: DataSettings) -> Floats:
    if (is_vast := np.abs(values) > np.finfo(np.float32).max).any():
        raise table.error(header, is_vast, "{} is too large", "Mend the cell, or leave it empty")
    if settings.standardize is False and (is_gap := np.isnan(values)).any():
        remedy = "Fill it in, or remove data.standardize = false so that it is filled in for you"
        raise table.error(header, is_gap, "a value is missing", remedy)
    return values


def _truths(texts: set[str]) -> dict[str, float] | None:
    keys = category_keys(texts)
    truths = {text: float(key) for text, key in keys.items() if key in (0, 1)}
    return truths if len(truths) == len(keys) else None


def _days(table: Table, header: str, texts: set[str]) -> dict[str, float] | None:
    """Dates as days. Only year-month-day is read, since 01/02/2024 is two different dates."""
    if sum(bool(_DATE.fullmatch(text)) for text in texts) * 2 <= len(texts):
        return None
    days = {}
    for text in texts:
        try:
            moment = datetime.fromisoformat(text.replace("/", "-"))
        except ValueError:
            continue
        days[text] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_A_DAY
    if len(days) < len(texts):
        where = np.array([text in texts and text not in days for text in table[header].tolist()])
        cause = "{} is not a date written as year-month-day"
        remedy = "Write dates as 2024-02-01, or list the column in data.ignore"
        raise UnusableColumnError(*table.error(header, where, cause, remedy).faults)
    return days
