"""Blank and uncertain labels, settled as `data.blank_labels` and `data.uncertain_labels` say."""

from dataclasses import replace

import numpy as np

from fedaudit.data.dataset import TargetKind
from fedaudit.data.naming import GAPS, fold, plural
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.numbers import NumberReader, readings
from fedaudit.data.tables.table import Table
from fedaudit.support.arrays import Array, Bools
from fedaudit.support.errors import InputError

SKIP = "skip"
_UNCERTAIN = {"yes": "1", "no": "0", "unknown": ""}


def settle_labels(
    table: Table, settings: DataSettings, reads: TargetKind, notes: list[str]
) -> Table:
    """Return the table with these labels filled in, and without the rows that are to be skipped."""
    headers = list(filter(None, map(table.find, settings.labels or ["label"])))
    if not headers or (settings.blank_labels is None and settings.uncertain_labels is None):
        return table
    columns = [table.headers.index(header) for header in headers]
    labels = table.cells[:, columns]
    blank, uncertain = is_blank(labels), is_uncertain(labels)
    if reads in ("flags", "numbers") and settings.missing:
        numbers = NumberReader(table, settings.decimal, settings.missing)
        for column, (values, is_text) in enumerate(map(numbers.read, headers)):
            blank[:, column] |= np.isnan(values) & ~is_text
    skipped = blank & (settings.blank_labels == SKIP)
    if settings.blank_labels not in (None, SKIP):
        labels[blank] = str(settings.blank_labels)
    if settings.uncertain_labels:
        labels[uncertain] = _UNCERTAIN[settings.uncertain_labels]
        skipped |= uncertain & (settings.uncertain_labels == "unknown")
    # A record with some of its flags known can still be learnt from.
    is_skipped = np.asarray(skipped.all(axis=1) if reads == "flags" else skipped.any(axis=1))
    if is_skipped.all():
        raise InputError.at(table.place, "no row has a label", "Name another column in data.label")
    if is_skipped.any():
        notes.append(f"{plural(int(is_skipped.sum()), 'row')} with no known label: left out.")
    cells = table.cells.copy()
    cells[:, columns] = labels
    return replace(table, cells=cells).take(~is_skipped)


def is_blank(cells: Array) -> Bools:
    return _among(cells, [text for text in set(cells.flat) if fold(text) in GAPS])


def is_uncertain(cells: Array) -> Bools:
    return _among(cells, [text for text in set(cells.flat) if -1 in readings(text).values()])


def _among(cells: Array, texts: list[str]) -> Bools:
    found = np.zeros(cells.shape, dtype=bool)
    for text in texts:
        found |= cells == text
    return found
