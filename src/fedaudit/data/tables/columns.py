"""What a feature column holds: numbers, dates, times or categories."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedaudit.data.limits import MAX_CATEGORIES
from fedaudit.data.naming import GAPS, TRUTH, Named, category_keys, fold, listed_places
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.dates import DateError, days_of, hours_of, looks_like_date
from fedaudit.data.tables.headers import FEW_VALUES, header_words, names_codes
from fedaudit.data.tables.numbers import NumberReader, readings
from fedaudit.data.tables.quantities import Quantity, conversion, split_quantity
from fedaudit.data.tables.table import Table
from fedaudit.support.arrays import Bools, Floats
from fedaudit.support.errors import InputError

ColumnKind = Literal["number", "date", "time", "category"]

_CODE = re.compile(r"[a-z]{1,2}\d+(\.\d+)?[a-z]?")
_NO_RESULT = re.compile(
    r"not[ _-]?(done|measured|tested|taken|performed|available|applicable|recorded|known|assessed)"
    r"|n[./]?d\.?|pending|declined|refused|cancell?ed|ha?emoly[sz]ed"
)
_MOST_GRADES = 10
"""A column with no more different numbers than this, beside words, is one of categories."""
_MOST_WORDS = 5
_LEAST_RECURRENCES = 3


class UnusableColumnError(InputError):
    """A column that is no feature as it stands, although no cell of it is wrong."""


@dataclass(frozen=True)
class Notation:
    """How a column's cells are read."""

    kind: ColumnKind
    unit: str = ""


NUMBERS, CATEGORIES = Notation("number"), Notation("category")


@dataclass(frozen=True, eq=False)
class Cells:
    """A column as a notation reads it. Each cell is a number, or else a text."""

    notation: Notation
    numbers: Floats | None
    """NaN where the cell is a text. None for a column of categories."""
    texts: Named
    """The empty text stands for a gap, and for a cell that is a number."""
    has_bounds: bool = False
    is_plain: bool = False
    """Whether each cell is a bare number or a gap, so that any of the rows show the notation."""

    @property
    def is_empty(self) -> bool:
        has_numbers = self.numbers is not None and not np.isnan(self.numbers).all()
        return not has_numbers and not any(self.texts.names)

    @property
    def is_word(self) -> Bools:
        words: Bools = np.array(list(map(bool, self.texts.names)))[self.texts.indices]
        return words


class ColumnReader:
    """A reader of one table's feature columns."""

    def __init__(self, table: Table, settings: DataSettings, numbers: NumberReader | None = None):
        self.table, self.settings = table, settings
        self.numbers = numbers or NumberReader(table, settings.decimal, settings.missing)
        self._gaps = GAPS | {fold(text) for text in settings.missing}

    def notation(self, header: str) -> Notation:
        """Return the notation that the column's name and most of its cells show."""
        words = header_words(header)
        is_coded = words[-1:] == ["id"] and names_codes(header)
        if is_coded and ("concept" in words or len(self.table.coded(header).names) > FEW_VALUES):
            return CATEGORIES
        values, is_text = self.numbers.read(header)
        if not is_text.any():
            return NUMBERS
        column = self.table.coded(header)
        present = [text for text in column.names if fold(text) not in self._gaps]
        if set(category_keys(present).values()) <= {0, 1}:
            return NUMBERS
        counts = np.bincount(column.indices[is_text], minlength=len(column.names)).tolist()
        texts = Counter({text: n for text, n in zip(column.names, counts, strict=True) if n})
        if sum(map(looks_like_date, texts)) * 2 > len(texts) + len(_distinct(values)):
            return Notation("date")
        if not len(_distinct(values)) and _are_times(texts):
            return Notation("time")
        return CATEGORIES if names_codes(header) else _among_numbers(values, texts)

    def cells(self, header: str, notation: Notation) -> Cells:
        """Read a column in this notation. A cell that does not fit it stays a text."""
        if notation.kind == "category":
            column = self.table.coded(header)
            names = ("" if fold(text) in self._gaps else text for text in column.names)
            return Cells(notation, None, Named(column.indices, tuple(names)))
        values, is_text = self.numbers.read(header)
        if notation.kind == "number" and not is_text.any():
            no_texts = Named(np.broadcast_to(0, len(values)), ("",))
            return Cells(notation, values, no_texts, is_plain=True)
        column, has_bounds = self.table.coded(header), False
        texts = [column.names[at] for at in np.unique(column.indices[is_text]).tolist()]
        if notation.kind == "number":
            values, has_bounds = self._quantities(header, texts, notation.unit)
            meanings = {text: float(TRUTH[fold(text)]) for text in texts if fold(text) in TRUTH}
        else:
            is_text, values = is_text | ~np.isnan(values), np.full(len(values), np.nan)
            meanings = self._moments(header, texts, notation)
        meant = np.array([meanings.get(text, np.nan) for text in column.names])[column.indices]
        values = np.where(np.isnan(meant), values, meant)
        indices = np.where(is_text & np.isnan(values), column.indices + 1, 0)
        present, indices = np.unique(indices, return_inverse=True)
        names = (column.names[at - 1] if at else "" for at in present.tolist())
        return Cells(notation, values, Named(indices.astype(np.int32), tuple(names)), has_bounds)

    def checked(self, header: str, *, is_category: bool = False) -> Cells:
        """Read a column in its own notation, and raise `InputError` for cells that are slips."""
        cells = self.cells(header, CATEGORIES if is_category else self.notation(header))
        if cells.numbers is None:
            self._check_count(header, cells, is_category or names_codes(header))
            return cells
        counts = np.bincount(cells.texts.indices).tolist()
        is_slip = np.array(list(map(_is_slip, cells.texts.names, counts)))[cells.texts.indices]
        if is_slip.any():
            kind, unit = cells.notation.kind, cells.notation.unit
            what = f"a number of {unit}" if unit else f"a {kind}"
            remedy = "Mend the cell, or list it in data.missing, or the column in data.categorical"
            cause = f"{{}} is not {what}, as the rest of the column is"
            raise self.table.error(header, is_slip, cause, remedy)
        self.check_numbers(header, cells)
        return cells

    def listed(self, header: str, categories: Collection[str | int]) -> Cells:
        """Read a column whose categories the spec lists, with each cell as the list spells it."""
        column, listed = self.table.coded(header), list(map(str, categories))
        # A listed name counts even where it could be a gap, as "NA" can.
        places = listed_places(column.names, listed)
        is_unknown = [text not in places and fold(text) not in self._gaps for text in column.names]
        if any(is_unknown):
            where, remedy = np.array(is_unknown)[column.indices], "Mend the cell, or list it too"
            raise self.table.error(header, where, "{} is not among the listed categories", remedy)
        names = (listed[places[text]] if text in places else "" for text in column.names)
        return Cells(CATEGORIES, None, Named(column.indices, tuple(names)))

    def check_numbers(self, header: str, cells: Cells) -> None:
        """Raise `InputError` for numbers that no model can be given."""
        if cells.numbers is None:
            return
        self.numbers.check_percentages(header, cells.numbers)
        if (is_vast := np.abs(cells.numbers) > np.finfo(np.float32).max).any():
            remedy = "Mend the cell, or leave it empty"
            raise self.table.error(header, is_vast, "{} is too large", remedy)
        is_gap = np.isnan(cells.numbers) & ~cells.is_word
        if self.settings.standardize is False and not self.settings.keep_gaps and is_gap.any():
            remedy = "Fill it in, or set data.standardize = true so that it is filled in for you"
            raise self.table.error(header, is_gap, "a value is missing", remedy)

    def _check_count(self, header: str, cells: Cells, is_declared: bool) -> None:
        most = min(MAX_CATEGORIES, max(FEW_VALUES, len(self.table) / 2))
        most = MAX_CATEGORIES if is_declared else most
        names = cells.texts.names
        if len(names) > most and (count := len(set(map(fold, names)))) > most:
            raise UnusableColumnError.at(
                f"{self.table.place}, column '{header}'",
                f"it holds {count:,} different texts, which are too many for categories",
                "List it in data.ignore, or name it as data.id or data.group. If they are codes, "
                "list it in data.categorical",
            )

    def _quantities(self, header: str, texts: list[str], unit: str) -> tuple[Floats, bool]:
        """Return the column's numbers in this unit, and whether some of them are only bounds."""
        found = _quantities_in(texts, unit)
        values, _ = self.numbers.read(header, {text: own.digits for text, own in found.items()})
        column = self.table.coded(header)
        scales = {text: conversion(own.unit or unit, unit) for text, own in found.items()}
        factors, offsets = np.array([scales.get(text) or (1, 0) for text in column.names]).T
        values = values * factors[column.indices] + offsets[column.indices]
        return values, any(own.is_bound for own in found.values())

    def _moments(self, header: str, texts: list[str], notation: Notation) -> dict[str, float]:
        if notation.kind == "time":
            return {text: hours for text in texts if (hours := hours_of(text)) is not None}
        try:
            return days_of(list(filter(looks_like_date, texts)), self.settings.date_order)
        except DateError as error:
            column = self.table.coded(header)
            where = np.array([text in error.texts for text in column.names])[column.indices]
            refusal = self.table.error(header, where, error.cause, error.remedy)
            raise UnusableColumnError(*refusal.faults) from None


def _distinct(values: Floats) -> Floats:
    return np.unique(values[~np.isnan(values)])


def _is_slip(text: str, count: int) -> bool:
    """Tell a mistyped number from a word that stands for no result, as `not done` does."""
    if not text or _NO_RESULT.fullmatch(fold(text)):
        return False
    return count < _LEAST_RECURRENCES or any(map(str.isdigit, text))


def _are_times(texts: Counter[str]) -> bool:
    """Tell times from titres, of which some are no time, as 1:80 and 1:160 are not."""
    others = [text for text in texts if hours_of(text) is None]
    is_titre = all(text.startswith("1:") for text in texts)
    return len(others) * 2 < len(texts) and not is_titre


def _quantities_in(texts: Collection[str], unit: str) -> dict[str, Quantity]:
    """Return the cells that are numbers with a bound, or in a unit that converts to this one."""
    found = {text: own for text in texts if (own := split_quantity(text))}
    return {
        text: own
        for text, own in found.items()
        if not own.unit or (unit and conversion(own.unit, unit))
    }


def _main_unit(texts: Counter[str], bare_cells: int) -> str:
    """Return the commonest unit, where most numbers have one and they are no stages such as 3b."""
    units = Counter[str]()
    is_spaced = False
    for text, count in texts.items():
        if (own := split_quantity(text)) and own.unit:
            units[own.unit] += count
            is_spaced |= " " in text or "." in text
    are_stages = len(units) > 1 and not is_spaced and all(len(unit) == 1 for unit in units)
    if units.total() <= bare_cells or are_stages:
        return ""
    return min(units, key=lambda unit: (-units[unit], unit))


def _among_numbers(values: Floats, texts: Counter[str]) -> Notation:
    """Decide whether a column with these numbers and texts is one of numbers or of categories."""
    bare_cells = int(np.count_nonzero(~np.isnan(values)))
    unit = _main_unit(texts, bare_cells)
    found = _quantities_in(texts, unit)
    exact = set(_distinct(values).tolist())
    bounds = []
    for own in found.values():
        number = min(readings(own.digits).values())
        bounds.append(number) if own.is_bound else exact.add(number)
    words = Counter({text: count for text, count in texts.items() if text not in found})
    is_graded = len(exact) <= _MOST_GRADES
    if len(exact) <= len(set(bounds)) // 2 or (is_graded and exact.intersection(bounds)):
        return CATEGORIES  # Bands such as >7 and >8, or grades such as 1 and >1.
    if len(words) > 1 and all(_CODE.fullmatch(fold(text)) for text in words):
        return CATEGORIES
    if all(_NO_RESULT.fullmatch(fold(text)) for text in words):
        return Notation("number", unit)
    if is_graded and max(words.values()) >= _LEAST_RECURRENCES:
        return CATEGORIES
    is_mostly_numbers = bare_cells + texts.total() - words.total() >= words.total()
    has_few_words = not is_graded and len(set(map(fold, words))) <= _MOST_WORDS
    return Notation("number", unit) if is_mostly_numbers or has_few_words else CATEGORIES
