"""The columns of a table that a model is given: choosing them, fitting them and coding them.

An ε holds only if no training record can change how another is encoded. So centres and scales
come from the held-out records, and whatever else training records decide is reported.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedaudit.data.coded_rows import CodedRows
from fedaudit.data.naming import listing
from fedaudit.data.settings import COLUMN_KEYS, DataSettings, DateOrder
from fedaudit.data.store import Store
from fedaudit.data.tables.columns import CATEGORIES, Cells, ColumnReader
from fedaudit.data.tables.dates import possible_orders
from fedaudit.data.tables.encoding import (
    ColumnCoder,
    ColumnEncoding,
    TableEncoding,
    fit_column,
    with_spare_inputs,
)
from fedaudit.data.tables.headers import id_headers
from fedaudit.data.tables.numbers import NumberReader
from fedaudit.data.tables.roles import role_headers
from fedaudit.data.tables.table import Table
from fedaudit.support.arrays import Array, Bools, Ints
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

_BLOCK_CELLS = 1 << 21
_AGREE = "Agree on an inputs file (data.inputs), or list them in"


@dataclass(frozen=True, eq=False)
class CodedTable:
    """A table's columns under one encoding."""

    encoding: TableEncoding
    coders: Mapping[str, ColumnCoder]
    fitted_on_training: tuple[str, ...] = ()
    """What training records decided about the encoding, and the remedy."""

    def blocks(self, records: Ints) -> Iterator[CodedRows]:
        """Yield the inputs of these rows of the table, in order."""
        step = max(1, _BLOCK_CELLS // len(self.coders))
        starts = np.array([span.start for span in self.encoding.spans.values()], np.int32)
        for start in range(0, len(records), step):
            coded = [coder.coded(records[start : start + step]) for coder in self.coders.values()]
            places = np.column_stack([own for own, _ in coded]) + starts
            values = np.column_stack([own for _, own in coded]).astype(np.float32)
            yield CodedRows(places, values, self.encoding.width)

    def dense_blocks(self, records: Ints) -> Iterator[Array]:
        """Yield the inputs of these rows as plain arrays, in order."""
        step = max(1, _BLOCK_CELLS // self.encoding.width)
        for block in self.blocks(records):
            yield from (block[start : start + step] for start in range(0, len(block), step))

    def blurred_share(self, records: Ints, units: Ints) -> float:
        """Return the share of these records' units with a category that has no input of its own."""
        is_blurred = np.zeros(len(records), dtype=bool)
        for coder in self.coders.values():
            is_blurred |= coder.is_blurred(records)
        return len(np.unique(units[is_blurred])) / max(1, len(np.unique(units)))


@dataclass(frozen=True, eq=False)
class TableFeatures:
    reader: ColumnReader
    columns: Mapping[str, Cells]
    declared: frozenset[str] = frozenset()
    """The columns that the spec calls categories."""
    listed: Mapping[str, tuple[str, ...]] | None = None
    """The categories of those columns for which the spec lists them."""
    undeclared: frozenset[str] = frozenset()
    """The columns that are features unless they look like ids."""
    agreed: CodedTable | None = None
    """The columns under the encoding of `data.inputs`."""
    used_keys = COLUMN_KEYS

    def key(self, records: Ints, is_test: Bools) -> None:
        return None

    def decode(
        self, records: Ints, is_test: Bools, store: Store, notes: list[str]
    ) -> Iterator[Array]:
        return self.fit(records, is_test).dense_blocks(records)

    def fit(self, records: Ints, is_test: Bools, units: Ints | None = None) -> CodedTable:
        """Encode the columns for an audit of these rows.

        Args:
            records: Rows of the table.
            is_test: Which of them are held out.
            units: The person of each. With them, the held-out rows and the spec alone decide the
                encoding, as an ε requires. Without, each category has an input of its own.
        """
        held_out = _HeldOut(self, records[is_test])
        if self.agreed:
            fitted = (*self.agreed.fitted_on_training, *held_out.misreadings(self.columns))
            return CodedTable(self.agreed.encoding, self.agreed.coders, fitted)
        encodings, columns, unseen, keeps_gaps = [], {}, [], self.reader.settings.keep_gaps
        for header, cells in self.columns.items():
            encoding, own = held_out.fit(header)
            if units is not None and not encoding.closed:
                encoding = with_spare_inputs(encoding, own, held_out.rows, units[is_test])
            elif not encoding.closed and (own is not cells or any(cells.texts.names) or keeps_gaps):
                whole, own = self.fit_column(header, cells, held_out.rows, records), cells
                unseen += [] if _are_alike(whole, encoding) else [header]
                encoding = whole
            encodings.append(encoding)
            columns[header] = own
        fitted = (
            *_decided("whether the model is given", held_out.doubtful(), "data.features"),
            *_decided("the kind or the categories of", unseen, "data.categories"),
            *held_out.misreadings(columns),
        )
        coders = {own.name: ColumnCoder(own, columns[own.name]) for own in encodings}
        return CodedTable(TableEncoding(columns=tuple(encodings)), coders, fitted)

    def fit_column(self, header: str, cells: Cells, held_out: Ints, seen: Ints) -> ColumnEncoding:
        """Return a column's encoding: the spec's, or else the one that `fit_column` finds."""
        if self.listed and header in self.listed:
            categories = self.listed[header]
            return ColumnEncoding(name=header, kind="category", categories=categories, closed=True)
        is_scaled = self.reader.settings.standardize is not False
        held_out = seen if self.reader.settings.keep_gaps and not is_scaled else held_out
        return fit_column(header, cells, held_out, seen, is_scaled=is_scaled)


@dataclass(frozen=True, eq=False)
class _HeldOut:
    """What the held-out rows of a table show by themselves."""

    features: TableFeatures
    rows: Ints

    @cached_property
    def reader(self) -> ColumnReader:
        """A reader of these rows alone. What kind a column is does not hang on the decimal mark."""
        whole = self.features.reader
        table, settings = whole.table.take(self.rows), whole.settings
        return ColumnReader(table, settings.model_copy(update={"decimal": settings.decimal or "."}))

    def fit(self, header: str) -> tuple[ColumnEncoding, Cells]:
        """Return a column's encoding by these rows, and all its cells in that notation."""
        features = self.features
        cells = features.columns[header]
        is_settled = header in features.declared or cells.is_plain
        if not is_settled and (notation := self.reader.notation(header)) != cells.notation:
            cells = features.reader.cells(header, notation)
        return features.fit_column(header, cells, self.rows, self.rows), cells

    def doubtful(self) -> list[str]:
        """Return the columns that look like ids to these rows and not to all, or the reverse."""
        table, features = self.reader.table, self.features
        left_out = set(id_headers(table))
        left_out |= {h for h in table.headers if h.startswith("Unnamed") and not any(table[h])}
        return sorted(h for h in features.undeclared if (h in left_out) == (h in features.columns))

    def misreadings(self, columns: Mapping[str, Cells]) -> Iterator[str]:
        """Yield a sentence if only other rows show the decimal mark, or the order of dates."""
        whole = self.features.reader
        if whole.numbers.needs_evidence:
            numbers = NumberReader(whole.table, None, whole.settings.missing, self.rows)
            reader = ColumnReader(whole.table, whole.settings, numbers)
            numeric = [h for h, cells in columns.items() if cells.notation.kind == "number"]
            if marked := [h for h in numeric if _differs(reader, h, columns[h])]:
                yield f"{_decide('the decimal mark of', marked)} Set data.decimal."
        dates = [h for h, cells in columns.items() if cells.notation.kind == "date"]
        turned = [h for h in dates if _orders(self.reader.table, h) != _orders(whole.table, h)]
        if turned and not whole.settings.date_order:
            yield f"{_decide('the order of day and month in', turned)} Set data.date_order."


def _orders(table: Table, header: str) -> list[DateOrder]:
    return possible_orders(table.coded(header).names)


def _differs(reader: ColumnReader, header: str, cells: Cells) -> bool:
    try:
        numbers = reader.cells(header, cells.notation).numbers
    except InputError:
        return True
    assert numbers is not None
    assert cells.numbers is not None
    return not np.array_equal(numbers, cells.numbers, equal_nan=True)


def _are_alike(one: ColumnEncoding, other: ColumnEncoding) -> bool:
    """Tell whether two encodings give the same inputs, however they spell the categories."""
    if (one.notation, one.width) != (other.notation, other.width):
        return False
    return all(map(np.array_equal, one.codes(one.categories), other.codes(one.categories)))


def _decide(what: str, headers: list[str]) -> str:
    return f"Training records decide {what} the columns {listing(headers)}."


def _decided(what: str, headers: list[str], key: str) -> list[str]:
    return [f"{_decide(what, headers)} {_AGREE} {key}."] if headers else []


def read_features(table: Table, settings: DataSettings, notes: list[str]) -> TableFeatures:
    """Read the columns that the model is given, and raise all their faults at once."""
    faults: list[Fault] = []
    chosen = {
        key: _headers(table, getattr(settings, key) or [], key, faults)
        for key in ("features", "ignore", "categorical", "categories")
    }
    listed = {
        header: tuple(map(str, values))
        for name, values in settings.categories.items()
        if (header := table.find(name))
    }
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
    undeclared = frozenset(headers).difference(*chosen.values())
    if ids := dict.fromkeys(header for header in id_headers(table) if header in undeclared):
        headers = [header for header in headers if header not in ids]
        notes.append(
            "Columns that look like ids or row numbers are not given to the model: "
            f"{listing(list(ids))}. List a column in data.features to use it."
        )
    reader, columns = ColumnReader(table, settings), {}
    for header in headers:
        with collect_into(faults):
            if header in listed:
                columns[header] = reader.listed(header, listed[header])
            else:
                is_category = header in chosen["categorical"]
                columns[header] = reader.checked(header, is_category=is_category)
    if not headers:
        cause = "no column is left as a feature"
        faults.append(Fault(table.place, cause, "Add the model's inputs"))
    raise_faults(faults)
    notes += column_notes(reader, columns)
    declared = frozenset({*chosen["categorical"], *listed})
    return TableFeatures(reader, columns, declared, listed, undeclared)


def column_notes(reader: ColumnReader, columns: Mapping[str, Cells]) -> Iterator[str]:
    """Yield what the user should know of how these columns were read. No note quotes a cell."""
    numeric = {h: cells for h, cells in columns.items() if cells.notation != CATEGORIES}
    if empty := [h for h, cells in numeric.items() if cells.is_empty]:
        yield (
            f"Columns with no value in any row tell the model nothing: {listing(empty)}. "
            "If they hold formulas, open the workbook and save it, which stores their results."
        )
    if bounded := [h for h, cells in numeric.items() if cells.has_bounds]:
        yield f"A number with a sign such as < or > is read as its bound, in {listing(bounded)}."
    if worded := [h for h, cells in numeric.items() if any(cells.texts.names)]:
        yield f"A word among the numbers has an input of its own, in {listing(worded)}."


def _headers(table: Table, names: Iterable[str], key: str, faults: list[Fault]) -> dict[str, None]:
    """Return the headers that these names mean, in order and once each."""
    headers: dict[str, None] = {}
    for name in names:
        with collect_into(faults):
            headers[table.require(name, f"data.{key}")] = None
    return headers
