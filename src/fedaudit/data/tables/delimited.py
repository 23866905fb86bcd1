"""Text tables, with commas, semicolons, tabs or bars between their cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from fedaudit.data.naming import plural
from fedaudit.data.tables.table import HEAD_ROWS, Row, Table, build_table, count_wanted, rows_place
from fedaudit.support.errors import InputError

# A comma is last, since it also occurs inside the numbers of files with other separators.
_SEPARATORS = ("\t", ";", "|", ",")
_EXCEL_HINT = re.compile(r'"?sep=([\t;|,])"?[ ,;]*(?=\n)', re.IGNORECASE)
_EXCEL_TEXT = re.compile(r'(?<![^\n\t;|,])(?:="([^"\n]*)"|"=""([^"\n]*)""")(?![^\n\t;|,])')
_HEAD_CHARACTERS = 1 << 20


def read_delimited(text: str, place: str, wanted: Collection[str]) -> Table:
    if hint := _EXCEL_HINT.match(text):
        text, separator = text[hint.end() :], hint[1]
    else:
        head = text[:_HEAD_CHARACTERS]
        separator = max(_SEPARATORS, key=lambda separator: _fit(head, separator, wanted))
    if '="' in text:  # Exports write ="007" so that Excel keeps the zeros.
        text = _EXCEL_TEXT.sub(lambda match: f'"{match[1] or match[2] or ""}"', text)
    text = re.sub(rf'" +(?=[{separator}\n]|\Z)', '"', text)
    swallowing: list[int] = []
    rows = _rows(text, separator, place, swallowing)
    table = build_table(place, rows, wanted, has_semicolons=separator == ";")
    if not swallowing:
        return table
    note = (
        f"In {plural(len(swallowing), 'row')}, a quoted cell runs over several lines that look "
        "like rows. If they are, remove the stray quotation marks."
    )
    return replace(table, notes=(*table.notes, note))


def _fit(head: str, separator: str, wanted: Collection[str]) -> tuple[int, int]:
    """How many wanted columns this separator reveals, and how many rows it makes equally wide."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
        rows.extend(islice(filter(lambda cells: len(cells) > 1, reader), HEAD_ROWS))
    named = max((count_wanted(cells, wanted) for cells in rows), default=0)
    return named, max(Counter(map(len, rows)).values(), default=0)


def _rows(text: str, separator: str, place: str, swallowing: list[int]) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and any(
                "\n" in cell and cell.count(separator) >= len(cells) - 1 > 0 for cell in cells
            ):
                swallowing.append(line)
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f"a cell is too long, or its quotation marks do not pair up ({error})"
        remedy = 'Close the quotes, and write a quotation mark inside a cell as ""'
        raise InputError.at(rows_place(place, [line]), cause, remedy) from None
