"""Reading a table, a manifest or a score file from delimited text, Excel or Parquet."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from fedaudit.data.limits import MAX_FILE_BYTES, check_bytes, check_cells
from fedaudit.data.naming import as_text, fold, listing, plural, tidy
from fedaudit.data.tables.table import (
    HEAD_ROWS,
    TEXT,
    Row,
    Table,
    build_table,
    count_wanted,
    named_table,
    rows_place,
)
from fedaudit.data.text import decode_text, unreadable
from fedaudit.support.errors import InputError, suggest

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq")

# A comma is last, since it also occurs inside the numbers of files with other separators.
_SEPARATORS = ("\t", ";", "|", ",")
_EXCEL_HINT = re.compile(r'"?sep=([\t;|,])"?[ ,;]*(?=\n)', re.IGNORECASE)
_EXCEL_TEXT = re.compile(r'(?<![^\n\t;|,])(?:="([^"\n]*)"|"=""([^"\n]*)""")(?![^\n\t;|,])')
_HEAD_CHARACTERS = _SHEET_ROWS = 1 << 20


def read_table(
    content: bytes,
    place: str,
    wanted: Collection[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
) -> Table:
    """The table in a file's content. The `wanted` columns help to find its header and sheet."""
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        cause = "it is an Excel 97 workbook, or one with a password"
        raise InputError.at(place, cause, "Save it as .xlsx with no password, or as CSV")
    is_parquet = content.startswith(b"PAR1") and b"\0" in content
    if not is_parquet and not content.startswith(b"PK\x03\x04"):
        return _delimited(content, place, wanted, encoding)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parquet(content, place) if is_parquet else _excel(content, place, wanted, sheet)
    except InputError:
        raise
    except Exception as error:  # The libraries raise errors of many types on a damaged file.
        raise unreadable(place, error) from None


def _delimited(content: bytes, place: str, wanted: Collection[str], encoding: str | None) -> Table:
    text, taken = decode_text(content, place, encoding)
    notes = []
    if not encoding and not taken.startswith("utf"):
        notes.append(
            "A table was read as Windows-1252. If its letters look wrong, set data.encoding."
        )
    if hint := _EXCEL_HINT.match(text):
        text, separator = text[hint.end() :], hint[1]
    else:
        separator = max(_SEPARATORS, key=lambda mark: _fit(text[:_HEAD_CHARACTERS], mark, wanted))
    if '="' in text:  # Exports write ="007" so that Excel keeps the zeros.
        text = _EXCEL_TEXT.sub(lambda match: f'"{match[1] or match[2] or ""}"', text)
    text = re.sub(rf'" +(?=[{separator}\n]|\Z)', '"', text)
    return build_table(place, _rows(text, separator, place, notes), wanted, notes, separator)


def _fit(head: str, separator: str, wanted: Collection[str]) -> tuple[int, int]:
    """How many wanted columns this separator reveals, and how many rows it makes equally wide."""
    # csv.Sniffer and CleverCSV know no column's name, and are misled by titles and decimal commas.
    rows: list[list[str]] = []
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
        rows.extend(islice(filter(lambda cells: len(cells) > 1, reader), HEAD_ROWS))
    named = max((count_wanted(cells, wanted) for cells in rows), default=0)
    return named, max(Counter(map(len, rows)).values(), default=0)


def _rows(text: str, separator: str, place: str, notes: list[str]) -> Iterator[Row]:
    # pandas' fast reader fills a short row in silence, and PyArrow's cannot read `a, "b, c"`.
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line, suspects = 1, 0
    try:
        for cells in reader:
            suspects += reader.line_num > line and any(
                "\n" in cell and cell.count(separator) >= len(cells) - 1 > 0 for cell in cells
            )
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f"a cell is too long, or its quotation marks do not pair up ({error})"
        remedy = 'Close the quotes, and write a quotation mark inside a cell as ""'
        raise InputError.at(rows_place(place, [line]), cause, remedy) from None
    if suspects:
        notes.append(
            f"In {plural(suspects, 'row')}, a quoted cell runs over several lines that look like "
            "rows. If they are, remove the stray quotation marks."
        )


def _excel(content: bytes, place: str, wanted: Collection[str], name: str | None) -> Table:
    import openpyxl  # pandas would build the whole sheet before its size could be checked.

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_bytes(place, sum(entry.file_size for entry in archive.infolist()), MAX_FILE_BYTES)
    with closing(
        openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    ) as book:
        sheet, notes = _choose_sheet(book.worksheets, place, wanted, name), []
        if len(book.worksheets) > 1:
            place = f"{place}, sheet '{sheet.title}'"
            notes += [] if name else [f"Of the workbook's sheets, only '{sheet.title}' was read."]
        return build_table(place, _sheet_rows(sheet), wanted, notes)


def _choose_sheet(sheets: list[Any], place: str, wanted: Collection[str], name: str | None) -> Any:
    if name is not None:
        titles = {fold(sheet.title): sheet for sheet in sheets}
        if fold(name) not in titles:
            raise InputError.at(place, f"it has no sheet '{name}'", suggest(name, titles))
        return titles[fold(name)]
    ranks = []
    for sheet in sheets:
        head = [cells for _, cells in islice(_sheet_rows(sheet), HEAD_ROWS)]
        is_table = sum(sum(map(bool, cells)) > 1 for cells in head) > 1
        ranks.append((is_table, max((count_wanted(cells, wanted) for cells in head), default=0)))
    best = [sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == max(ranks)]
    if len(best) > 1 and max(ranks)[0]:
        cause = f"the sheets {listing([repr(sheet.title) for sheet in best])} all hold tables"
        raise InputError.at(place, cause, "Name one in data.sheet, or save it by itself")
    return best[0]


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    rows = islice(sheet.iter_rows(values_only=True), _SHEET_ROWS)
    return enumerate((list(map(_cell, values)) for values in rows), start=1)


def _parquet(content: bytes, place: str) -> Table:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    check_cells(place, file.metadata.num_rows * file.metadata.num_columns)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    check_bytes(place, sum(group.total_byte_size for group in groups), MAX_FILE_BYTES)
    table = file.read(use_threads=False)
    if nested := [field.name for field in table.schema if pyarrow.types.is_nested(field.type)]:
        cause = f"the cells of {listing(nested)} hold lists or records"
        raise InputError.at(place, cause, "Give each value a column of its own")
    cells = np.empty((table.num_rows, table.num_columns), dtype=TEXT)
    for index, column in enumerate(table.columns):
        cells[:, index] = list(map(_cell, column.to_pylist()))
    return named_table(place, list(map(tidy, table.column_names)), cells, np.arange(len(cells)) + 1)


def _cell(value: object) -> str:
    """A typed cell as text that reads back to the same value."""
    text = value.isoformat() if isinstance(value, date) else as_text(value).strip()
    # With a fourth decimal, 1.234 cannot be taken for a number of thousands.
    is_doubtful = isinstance(value, float | Decimal) and text[-4:-3] == "." and text[-3:].isdigit()
    return f"{text}0" if is_doubtful else text
