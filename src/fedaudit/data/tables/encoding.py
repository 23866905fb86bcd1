"""A table's columns as a model's inputs.

Means, deviations and categories are fitted on the test records, which are never trained on. Were
one training record to change another's inputs, no ε would hold.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fedaudit.data.naming import listing, name_categories
from fedaudit.data.settings import COLUMN_KEYS, DataSettings
from fedaudit.data.store import Store, check_decoded_size
from fedaudit.data.tables.columns import listed_column, read_column, with_one_gap
from fedaudit.data.tables.headers import id_headers
from fedaudit.data.tables.numbers import NumberReader
from fedaudit.data.tables.roles import role_headers
from fedaudit.data.tables.table import Table
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

_MOST_DEVIATIONS = 100


@dataclass(frozen=True, eq=False)
class TableFeatures:
    table: Table
    settings: DataSettings
    columns: dict[str, Array]
    """Floats for a numeric column, with NaN for a gap, and integers for categories."""
    listed: dict[str, int]
    """How many categories a column has, where the spec lists them."""
    undeclared: frozenset[str]
    """The columns that are features unless they look like ids."""
    used_keys = COLUMN_KEYS

    def key(self, records: Ints, is_test: Bools) -> None:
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
                texts = with_one_gap(self.table[header][records].tolist(), self.settings)
                values = name_categories(texts, set(compress(texts, is_test))).indices
                inputs.append(one_hot(values, known := np.unique(values[is_test])))
                # One category that the test records lack still has a code of its own: all zeros.
                blurred += [header] if len(np.unique(values)) > len(known) + 1 else []
            elif self.settings.standardize is not False:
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

    def fitted_on_training(self, records: Ints, is_test: Bools, features: Array) -> list[str]:
        """What the test records and the spec alone would have encoded differently, and the remedy.

        All rows decide what kind a column is, so that none of them loses its value.
        """
        rows = records[is_test]
        tested = self.table.take(rows)
        left_out = set(id_headers(tested))
        left_out |= {h for h in tested.headers if h.startswith("Unnamed") and not any(tested[h])}
        doubtful = [h for h in self.undeclared if (h in left_out) == (h in self.columns)]
        by_mark, by_kind = self._marked_by_training(rows), self._typed_by_training(tested)
        return [
            f"Training records decide {what} the columns {listing(headers)}. {remedy}."
            for what, headers, remedy in (
                (
                    "whether the model is given",
                    sorted(doubtful),
                    "List the inputs in data.features",
                ),
                ("the decimal mark of", by_mark, "Set data.decimal"),
                ("the kind of", by_kind, "List them in data.categorical"),
            )
            if headers
        ]

    def _marked_by_training(self, rows: Ints) -> list[str]:
        numbers = NumberReader(self.table, self.settings.decimal, self.settings.missing)
        if not numbers.needs_evidence:
            return []
        by_tested = NumberReader(self.table, missing=self.settings.missing, evidence=rows)

        def differs(header: str) -> bool:
            try:
                values = by_tested.read(header)[0]
            except InputError:
                return True
            return not np.array_equal(values, numbers.read(header)[0], equal_nan=True)

        return [h for h, values in self.columns.items() if values.dtype.kind == "f" and differs(h)]

    def _typed_by_training(self, tested: Table) -> list[str]:
        """Columns that are numbers to the test records and categories to all, or the reverse."""
        settings = self.settings.model_copy(update={"standardize": None})
        numbers = NumberReader(tested, settings.decimal or ".", settings.missing)
        declared = {*map(tested.find, settings.categorical), *self.listed}
        worded = set(compress(tested.headers, np.strings.isalpha(tested.cells).sum(axis=0)))
        found = []
        for header, column in self.columns.items():
            if header not in declared and (column.dtype.kind != "f" or header in worded):
                with suppress(InputError):  # No training record could make numbers of these.
                    values = read_column(tested, header, numbers, settings, is_category=False)
                    found += [header] if values.dtype.kind != column.dtype.kind else []
        return found


def read_features(table: Table, settings: DataSettings, notes: list[str]) -> TableFeatures:
    """Read the columns that the model is given, and raise all their faults at once."""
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
    undeclared = frozenset(headers).difference(*chosen.values())
    if ids := dict.fromkeys(header for header in id_headers(table) if header in undeclared):
        headers = [header for header in headers if header not in ids]
        notes.append(
            "Columns that look like ids or row numbers are not given to the model: "
            f"{listing(list(ids))}. List a column in data.features to use it."
        )
    numbers = NumberReader(table, settings.decimal, settings.missing)
    columns, sizes = {}, {}
    for header in headers:
        with collect_into(faults):
            if header in listed:
                columns[header] = listed_column(table, header, listed[header], settings)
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
    if numbers.mixed_percentages:
        notes.append(
            f"Only some numbers have a percent sign in {listing(numbers.mixed_percentages)}, and "
            "97% is read as 0.97. Write all of a column's numbers with the sign, or none."
        )
    return TableFeatures(table, settings, columns, sizes, undeclared)


def standardized(values: Floats, is_test: Bools) -> Array:
    """The column centred and scaled, with a gap at the centre.

    If test records have gaps, a second column marks them.
    """
    is_gap = np.isnan(values)
    known = values[is_test & ~is_gap]
    centre = known.mean() if known.size else 0.0
    # The mean of equal numbers is not always that number, so their deviation may not be 0.
    spread = known.std() if known.size and np.ptp(known) else abs(centre)
    scaled = np.where(is_gap, 0, (values - centre) / (spread or 1))
    columns = [np.clip(scaled, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)]
    if is_gap[is_test].any():
        columns.append(is_gap)
    return np.column_stack(columns).astype(np.float32)


def one_hot(categories: Ints, known: Ints) -> Array:
    """A column for each known category. Any other category is all zeros."""
    columns: Array = categories[:, None] == known
    return columns.astype(np.float32)


def _headers(table: Table, names: Iterable[str], key: str, faults: list[Fault]) -> dict[str, None]:
    """The headers that these names mean, in order and once each."""
    headers: dict[str, None] = {}
    for name in names:
        with collect_into(faults):
            headers[table.require(name, f"data.{key}")] = None
    return headers
