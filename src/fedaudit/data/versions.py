"""Each possible version of a record, where one of its columns is hidden from an attacker."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.naming import fold
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.opening import open_contents, open_frame
from fedaudit.data.tables.columns import ColumnReader
from fedaudit.data.tables.encoding import ColumnCoder, fit_column
from fedaudit.data.tables.headers import header_words
from fedaudit.data.tables.table import header_key
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.errors import InputError, suggest

MOST_VERSIONS = 32
_MOST_EXACT_NUMBERS = 12
_BANDS = 8
_BLOCK_VALUES = 1 << 22
_SENSITIVE = (
    *("hiv", "aids", "psychiatric", "mental", "pregnant", "pregnancy", "genotype", "alcohol"),
    *("religion", "orientation", "race", "ethnicity", "sex", "gender", "smoker", "smoking", "age"),
)
_MOST_ALIKE, _MOST_TRIED = 0.95, 10


@dataclass(frozen=True, eq=False)
class HiddenColumn:
    """A column's possible values, and which of them each record of a data set has.

    The values are its 32 commonest categories. More than 12 different numbers are cut into 8 bands
    of equal size, each of which stands at its median.
    """

    dataset: Dataset
    truth: Ints
    """Each record's version, or -1 where its value is too rare to be one."""
    count: int
    inputs: tuple[slice, Array] | None = None
    """Where the column lies in a row of inputs, and each version's values there."""
    targets: tuple[int | None, Array] | None = None
    """For a label: its place among several targets, if any, and each version's value."""

    @property
    def is_given(self) -> bool:
        """Whether the column reaches training at all, as an input or as a label."""
        return self.inputs is not None or self.targets is not None

    def versions(self, rows: Ints) -> Dataset:
        """Return made-up records, in which version k of `rows[i]` is record `i * count + k`."""
        dataset, repeated = self.dataset, np.repeat(rows, self.count)
        features, targets = dataset.features[repeated], dataset.targets_of(repeated)
        kinds = np.tile(np.arange(self.count), len(rows))
        if self.inputs:
            features[:, self.inputs[0]] = self.inputs[1][kinds]
        if self.targets:
            place, values = self.targets
            targets[... if place is None else (..., place)] = values[kinds]
        return dataset.made_up(features, targets, [own[repeated] for own in dataset.extra_features])

    def others(self, rows: Ints) -> Array:
        """Return these records' inputs without the column, as an imputer is given them."""
        inputs = self.dataset.inputs(rows).reshape(len(rows), -1)
        return np.delete(inputs, self.inputs[0], axis=1) if self.inputs else inputs


def hidden_column(
    dataset: Dataset, name: str, settings: DataSettings, base: Path, key: str = "attribute.columns"
) -> HiddenColumn:
    """Return the versions of an input column, of a label, or of a column that is neither.

    Args:
        dataset: The records.
        name: The column's header, in any spacing and letter case.
        settings: The `[data]` table that the records came from.
        base: The folder that its paths are relative to.
        key: The key of the spec that names the column, for messages.

    Raises:
        InputError: If there is no such column, or it has one value only.
    """
    spans = dataset.encoding.spans if dataset.encoding and not dataset.extra_features else {}
    given = {header_key(header): span for header, span in spans.items()}
    labels = list(map(header_key, settings.labels or ["label"]))
    targets = list(map(header_key, dataset.target_names))
    if (own := header_key(name)) in given:
        column = _of_inputs(dataset, given[own])
    elif own in targets and dataset.targets is not None and dataset.targets.ndim == 2:
        values = dataset.targets[:, targets.index(own)]
        truth, _, versions = _versions(np.zeros(len(values), np.int64), values, has_numbers=True)
        column = HiddenColumn(dataset, truth, len(versions), None, (targets.index(own), versions))
    elif own in labels and not dataset.target_names:
        classes = dataset.targets_of(np.arange(len(dataset)))
        truth, versions, _ = _versions(classes, np.ones(len(classes)), has_numbers=False)
        column = HiddenColumn(dataset, truth, len(versions), None, (None, versions))
    elif own in labels:
        raise InputError.at(key, f"'{name}' holds several labels", "Name one of those labels")
    else:
        column = _not_given(dataset, name, settings, base, key)
    if column.count < 2:
        raise InputError.at(key, f"every record has the same '{name}'", "Name another column")
    return column


def columns_worth_hiding(dataset: Dataset, settings: DataSettings, base: Path) -> list[str]:
    """Return up to two inputs whose names sound sensitive, or else one other input, or the label.

    A column in which nearly all records agree is passed over, since anybody can guess it.
    """
    inputs = list(dataset.encoding.spans) if dataset.encoding and not dataset.extra_features else []
    sensitive = [name for word in _SENSITIVE for name in inputs if word in header_words(name)]
    labels = [] if dataset.target_names else settings.labels or ["label"]

    def varies(name: str) -> bool:
        with suppress(InputError):
            truth = hidden_column(dataset, name, settings, base).truth
            return bool(np.bincount(truth[truth >= 0]).max() < _MOST_ALIKE * len(truth))
        return False

    found = list(islice(filter(varies, dict.fromkeys(sensitive)), 2))
    return found or list(islice(filter(varies, [*inputs[:_MOST_TRIED], *labels]), 1))


def _of_inputs(dataset: Dataset, span: slice) -> HiddenColumn:
    """Read the cells back from the inputs, of which each cell sets at most one."""
    assert dataset.encoding
    places, values = np.zeros(len(dataset), np.int64), np.zeros(len(dataset), np.float32)
    step = max(1, _BLOCK_VALUES // dataset.input_shape[0])
    for start in range(0, len(dataset), step):
        block, rows = dataset.features[start : start + step, span], slice(start, start + step)
        places[rows], values[rows] = np.abs(block).argmax(axis=1), block.sum(axis=1)
    kind = dataset.encoding.columns[list(dataset.encoding.spans.values()).index(span)].kind
    truth, where, what = _versions(places, values, has_numbers=kind != "category")
    inputs = np.zeros((len(where), span.stop - span.start), np.float32)
    inputs[np.arange(len(where)), where] = what
    return HiddenColumn(dataset, truth, len(where), (span, inputs))


def _not_given(
    dataset: Dataset, name: str, settings: DataSettings, base: Path, key: str
) -> HiddenColumn:
    if dataset.encoding is None or dataset.table_rows is None or dataset.extra_features:
        cause = f"'{name}' is not the label, and only a table of features has other columns to hide"
        raise InputError.at(key, cause, "Name the label, or remove it")
    if (table := open_frame(settings)) is None:
        with open_contents(settings, base) as contents:
            table = contents.table
    assert table is not None
    if (header := table.find(name)) is None:
        remedy = suggest(name, map(fold, table.headers[:200]))
        raise InputError.at(key, f"the table has no column '{name}'", remedy)
    reader = ColumnReader(table, settings)
    cells, rows = reader.cells(header, reader.notation(header)), np.array(dataset.table_rows)
    coder = ColumnCoder(fit_column(header, cells, rows, rows, is_scaled=False), cells)
    truth, places, _ = _versions(*coder.coded(rows), has_numbers=cells.numbers is not None)
    return HiddenColumn(dataset, truth, len(places))


def _versions(places: Ints, values: Array, *, has_numbers: bool) -> tuple[Ints, Ints, Array]:
    """Return each cell's version, and the place and the value of each version.

    With `has_numbers`, the cells whose place is 0 are numbers. A value of NaN has no version.
    """
    values, is_known = np.array(values), ~np.isnan(values)
    is_number = is_known & (places == 0) & has_numbers
    if len(np.unique(numbers := values[is_number])) > _MOST_EXACT_NUMBERS:
        bands = np.searchsorted(np.quantile(numbers, np.arange(1, _BANDS) / _BANDS), numbers)
        for band in np.unique(bands):
            numbers[bands == band] = np.quantile(numbers[bands == band], 0.5, method="nearest")
        values[is_number] = numbers
    cells = np.column_stack([places, values])[is_known]
    distinct, which, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
    kept = np.sort(np.argsort(-counts, kind="stable")[:MOST_VERSIONS])
    version_of, truth = np.full(len(distinct), -1), np.full(len(values), -1)
    version_of[kept] = np.arange(len(kept))
    truth[is_known] = version_of[which.ravel()]
    return truth, distinct[kept, 0].astype(np.int64), distinct[kept, 1].astype(values.dtype)
