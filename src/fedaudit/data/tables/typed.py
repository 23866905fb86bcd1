"""Excel workbooks and Parquet files, whose cells have types, as text that reads back exactly."""

import io
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np

from fedaudit.data.limits import MAX_FILE_BYTES, check_bytes, check_cells
from fedaudit.data.naming import as_text, fold, listing, tidy
from fedaudit.data.tables.table import TEXT, Row, Table, build_table, count_wanted, named_table
from fedaudit.data.text import unreadable
from fedaudit.support.errors import InputError, suggest

_SHEET_ROWS = 1 << 20
_HEAD_ROWS = 30


def read_excel(content: bytes, place: str, wanted: Collection[str], sheet: str | None) -> Table:
    import openpyxl

    with _foreign_errors(place):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_bytes(place, sum(entry.file_size for entry in archive.infolist()), MAX_FILE_BYTES)
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        with closing(book):
            chosen = _choose_sheet(book.worksheets, place, wanted, sheet)
            if has_several := len(book.worksheets) > 1:
                place = f"{place}, sheet '{chosen.title}'"
            table = build_table(place, _sheet_rows(chosen, _SHEET_ROWS), wanted, pad=True)
    if has_several and sheet is None:
        note = f"Of the workbook's sheets, only '{chosen.title}' was read."
        return replace(table, notes=(*table.notes, note))
    return table


def read_parquet(content: bytes, place: str) -> Table:
    import pyarrow.parquet

    with _foreign_errors(place):
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        facts = file.metadata
        check_cells(place, facts.num_rows * facts.num_columns)
        size = sum(facts.row_group(index).total_byte_size for index in range(facts.num_row_groups))
        check_bytes(place, size, MAX_FILE_BYTES)
        table = file.read(use_threads=False)
        if nested := [field.name for field in table.schema if pyarrow.types.is_nested(field.type)]:
            cause = f"the cells of {listing(nested)} hold lists or records"
            raise InputError.at(place, cause, "Give each value a column of its own")
        cells = np.empty((table.num_rows, table.num_columns), dtype=TEXT)
        for index, column in enumerate(table.columns):
            cells[:, index] = [_cell(value) for value in column.to_pylist()]
    header = [tidy(name) for name in table.column_names]
    return named_table(place, header, cells, np.arange(1, len(cells) + 1))


@contextmanager
def _foreign_errors(place: str) -> Iterator[None]:
    """These libraries raise errors of many types on a damaged file, and warn about styles."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        raise unreadable(place, error) from None


def _choose_sheet(sheets: list[Any], place: str, wanted: Collection[str], name: str | None) -> Any:
    if name is not None:
        titles = {fold(sheet.title): sheet for sheet in sheets}
        if fold(name) not in titles:
            raise InputError.at(place, f"it has no sheet '{name}'", suggest(name, titles))
        return titles[fold(name)]
    ranks = []
    for sheet in sheets:
        head = [cells for _, cells in _sheet_rows(sheet, _HEAD_ROWS)]
        is_table = sum(sum(map(bool, cells)) > 1 for cells in head) > 1
        ranks.append((is_table, max((count_wanted(cells, wanted) for cells in head), default=0)))
    best = [sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == max(ranks)]
    if len(best) > 1 and max(ranks)[0]:
        cause = f"the sheets {listing([repr(sheet.title) for sheet in best])} all hold tables"
        raise InputError.at(place, cause, "Name one in data.sheet, or save it by itself")
    return best[0]


def _sheet_rows(sheet: Any, most: int) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    for number, values in zip(range(1, most + 1), sheet.iter_rows(values_only=True), strict=False):
        yield number, [_cell(value) for value in values]


def _cell(value: object) -> str:
    if isinstance(value, date):
        return value.isoformat()
    text = as_text(value).strip()
    # With a fourth decimal, 1.234 cannot be taken for a number of thousands.
    if isinstance(value, float | Decimal) and text[-4:-3] == "." and text[-3:].isdigit():
        return f"{text}0"
    return text
