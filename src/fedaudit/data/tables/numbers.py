"""Numbers as people and spreadsheets write them, with no silent guess at the decimal mark."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np

from fedaudit.data.naming import GAPS, fold
from fedaudit.data.tables.table import Table
from fedaudit.support.arrays import Array, Bools, Floats, Ints

_NUMERIC_GAPS = GAPS | {"none", "missing", "unknown", "n.a.", "nat", "-", "--", "–", "—", "."}

_GRAMMARS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other} '’][0-9]{{3}})+"
        rf"|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(?:e[+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
_DECORATION = re.compile(r"^'| ?[$€£¥%] ?")
_QUANTITY = re.compile(r"[<>≤≥=\s]*\d+,\d{3}(?!\d) ?[^\s,]*")
_INFINITY = re.compile(r"[+-]?inf(inity)?")
_EVIDENCE_ROWS, _EVIDENCE_CELLS = 1000, 100_000


def readings(text: str) -> dict[str, float]:
    """Return the number that the text is under each decimal mark that can read it."""
    plain = _DECORATION.sub("", fold(text).replace("−", "-"))
    if plain.startswith("(") and plain.endswith(")"):
        plain = f"-{plain[1:-1]}"
    elif plain.endswith("-"):  # As accounting programs write it.
        plain = f"-{plain[:-1]}"
    if _INFINITY.fullmatch(plain):
        return dict.fromkeys(_GRAMMARS, float(plain))
    found = {}
    for mark, grammar in _GRAMMARS.items():
        if grammar.fullmatch(plain) and plain.count(mark) <= 1:
            value = float(re.sub(rf"[^0-9e+\-{mark}]", "", plain).replace(",", "."))
            found[mark] = value / 100 if "%" in text else value
    return found


class NumberReader:
    """A reader of one table's columns, each of which is evidence on how the others are written.

    Args:
        table: The table.
        decimal: The decimal mark, if it is known.
        missing: Further ways to write a missing value.
        evidence: The only rows that may show the decimal mark. By default, all.
    """

    def __init__(
        self,
        table: Table,
        decimal: str | None = None,
        missing: Collection[str] = (),
        evidence: Ints | None = None,
    ) -> None:
        self._table, self._decimal = table, decimal
        self._evidence_rows = evidence
        self._evidence = table if evidence is None else table.take(evidence)
        self._missing = {fold(text) for text in missing}
        self._codes = [value for text in self._missing for value in readings(text).values()]

    @cached_property
    def needs_evidence(self) -> bool:
        """Whether the decimal mark is neither given nor plain from the lack of any comma."""
        return not self._decimal and (self._table.has_semicolons or self._table.has_commas)

    def read(self, header: str, digits: Mapping[str, str] | None = None) -> tuple[Floats, Bools]:
        """Return the values, with NaN for a gap or for text, and which cells hold such text.

        `digits` gives the number within such cells as `72.4 kg`.
        """
        cells = self._table[header]
        is_text = np.zeros(len(cells), dtype=bool)
        if self._files:
            joined = np.empty(len(cells))
            for rows, reader in self._files:
                joined[rows], is_text[rows] = reader.read(header, digits)
            return joined, is_text
        if (values := self._plain(cells)) is None:
            values, is_text = self._spelled(header, digits or {})
        if self._codes:
            values[np.isin(values, self._codes)] = np.nan
        return values, is_text

    def check_percentages(self, header: str, values: Floats) -> None:
        """Raise `InputError` if only some percentages have their sign, as with 97% beside 95."""
        if not (is_share := np.strings.find(self._table[header], "%") >= 0).any():
            return
        sizes = np.nan_to_num(np.abs(values))
        shares, bare = sizes[is_share & (sizes > 0)], sizes[~is_share & (sizes > 0)]
        if len(shares) and len(bare) and np.median(bare) > 10 * np.median(shares):
            cause = "{} has a percent sign, which divides by 100, and other numbers have none"
            remedy = "Write all of the column's numbers with the sign, or none"
            raise self._table.error(header, is_share, cause, remedy)

    @cached_property
    def _files(self) -> list[tuple[Ints, "NumberReader"]]:
        """Return a reader for each joined file, if they may differ in their decimal mark."""
        table, shown = self._table, self._evidence_rows
        if not table.origin or not self.needs_evidence:
            return []
        files, readers = table.coded(table.origin), list[tuple[Ints, NumberReader]]()
        for index in range(len(files.names)) if len(files.names) > 1 else ():
            rows = np.flatnonzero(files.indices == index)
            evidence = None if shown is None else np.flatnonzero(np.isin(rows, shown))
            readers.append((rows, NumberReader(table.take(rows), None, self._missing, evidence)))
        marks = {reader._table_mark for _, reader in readers}
        differ = marks >= {".", ","} or (marks == {".", None} and table.has_semicolons)
        return readers if differ else []

    def _plain(self, cells: Array) -> Floats | None:
        """Read a column as a program writes it, which is quick. Return None for any other."""
        mark = self._decimal or self._table_mark
        if mark == "," and not _holds(cells, "."):
            cells, mark = np.strings.replace(cells, ",", "."), "."
        if mark == ".":
            with suppress(ValueError), np.errstate(all="ignore"):
                is_given = cells != ""
                values = np.full(len(cells), np.nan)
                values[is_given] = (cells if is_given.all() else cells[is_given]).astype(np.float64)
                return None if _holds(cells, "_") else values  # Python reads 1_0 as 10.
        return None

    def _spelled(self, header: str, digits: Mapping[str, str]) -> tuple[Floats, Bools]:
        column = self._table.coded(header)
        found = {text: readings(digits.get(text, text)) for text in column.names}
        gaps = _NUMERIC_GAPS | self._missing
        words = {text for text in found if not found[text] and fold(text) not in gaps}
        own = _marks_shown(found[text] for text in self._evidence.coded(header).names)
        mark = self._decimal or (self._table_mark if not own else _only(own))
        doubtful = {text for text, reading in found.items() if len(set(reading.values())) > 1}
        if doubtful and mark is None and len(words) * 2 < len(found):
            raise self._table.error(
                header,
                np.array([text in doubtful for text in found])[column.indices],
                "in {}, the mark may be a decimal mark or may set off thousands",
                "Save the numbers with a decimal point and no other mark, or in a spec set "
                'data.decimal to "." or ","',
            )
        numbers = [
            reading.get(mark or ".", next(iter(reading.values()), math.nan))
            for reading in found.values()
        ]
        is_text = np.array([text in words for text in found])
        return np.array(numbers)[column.indices], is_text[column.indices]

    @cached_property
    def _table_mark(self) -> str | None:
        """The mark that the whole table shows. With none shown, a point unless there is doubt."""
        if not self.needs_evidence:
            return "."
        step = max(
            1, len(self._evidence) // _EVIDENCE_ROWS, self._evidence.cells.size // _EVIDENCE_CELLS
        )
        cells = self._evidence.cells[::step].ravel()
        has_comma = np.strings.find(cells, ",") >= 0
        marked = cells[has_comma | (np.strings.find(cells, ".") >= 0)]
        shown = _marks_shown(map(readings, set(marked.tolist())))
        if shown or self._table.has_semicolons:
            return _only(shown)
        texts = set(cells[has_comma].tolist())
        return None if any(readings(text) or _QUANTITY.fullmatch(text) for text in texts) else "."


def _holds(cells: Array, character: str) -> bool:
    return bool((np.strings.find(cells, character) >= 0).any())


def _marks_shown(found: Iterable[dict[str, float]]) -> set[str]:
    return {mark for values in found if len(values) == 1 for mark in values}


def _only(marks: set[str]) -> str | None:
    return next(iter(marks)) if len(marks) == 1 else None
