"""Reading a table, a manifest or a score file from delimited text, Excel or Parquet."""

import csv
import gzip
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from datetime import date, timedelta
from decimal import Decimal
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np

from fedaudit.data.limits import GIB, MAX_FILE_BYTES, check_bytes, check_cells
from fedaudit.data.naming import as_text, fold, listing, plural
from fedaudit.data.settings import DataSettings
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

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq")

# A comma is last, since it also occurs inside the numbers of files with other separators.
_SEPARATORS = ("\t", ";", "|", ",")
_EXCEL_HINT = re.compile(r'"?sep=([\t;|,])"?[ ,;]*(?=\n)', re.IGNORECASE)
_EXCEL_TEXT = re.compile(r'(?<![^\n\t;|,])(?:="([^"\n]*)"|"=""([^"\n]*)""")(?![^\n\t;|,])')
_MARKUP = re.compile(
    r"\s*(<(!doctype|\?xml|html|head|body|meta|style|table|div)\b|mime-version:)", re.I
)
_HEAD_CHARACTERS = _SHEET_ROWS = 1 << 20
_LINE = re.compile(r"[^\n]*\n|[^\n]+")

csv.field_size_limit(MAX_FILE_BYTES - 1)


def read_table(
    content: bytes, place: str, wanted: Collection[str] = (), settings: DataSettings | None = None
) -> Table:
    """Read the table in a file, whose format is told by its content and not by its name.

    Args:
        content: The file's bytes, which may be gzipped.
        place: The file, for messages.
        wanted: Names of columns, which help to find the header and the sheet.
        settings: Gives `sheet`, `columns` and `encoding`.
    """
    settings = settings or DataSettings(source=place)
    try:
        content = _unpacked(content, place) if content.startswith(b"\x1f\x8b") else content
        with warnings.catch_warnings(action="ignore"):
            if content.startswith(b"PK\x03\x04"):
                return _excel(content, place, wanted, settings)
            if content.startswith(b"PAR1") and b"\0" in content:
                return _parquet(content, place, wanted)
    except InputError:
        raise
    except Exception as error:  # The libraries raise errors of many types on a damaged file.
        raise unreadable(place, error) from None
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        cause = "it is an Excel 97 workbook, or one with a password"
        raise InputError.at(place, cause, "Save it as .xlsx with no password, or as CSV")
    return _delimited(content, place, wanted, settings)


def _unpacked(content: bytes, place: str) -> bytes:
    with gzip.open(io.BytesIO(content)) as file:
        # A gzip file can understate its size, so it is measured before any of it is kept.
        if file.seek(MAX_FILE_BYTES + 1) > MAX_FILE_BYTES:
            cause = f"it unpacks to more than {MAX_FILE_BYTES / GIB:g} GiB, which is the limit"
            raise InputError.at(place, cause, "Use a smaller sample")
    return gzip.decompress(content)


def _delimited(
    content: bytes, place: str, wanted: Collection[str], settings: DataSettings
) -> Table:
    text, encoding = decode_text(content, place, settings.encoding)
    if _MARKUP.match(text):
        cause = "it is a web page or XML, which some programs save under a spreadsheet's name"
        raise InputError.at(place, cause, "Open it in a spreadsheet, and save it as .xlsx or CSV")
    notes = []
    if not settings.encoding and not encoding.startswith("utf"):
        notes.append(
            "A table was read as Windows-1252. If its letters look wrong, set data.encoding."
        )
    if hint := _EXCEL_HINT.match(text):
        text, separator = text[hint.end() :], hint[1]
    else:
        separator = _separator(text[:_HEAD_CHARACTERS], wanted)
    if '="' in text:  # Exports write ="007" so that Excel keeps the zeros.
        text = _EXCEL_TEXT.sub(lambda match: f'"{match[1] or match[2] or ""}"', text)
    if separator != " ":
        text = re.sub(rf'" +(?=[{separator}\n]|\Z)', '"', text)
    rows = _rows(text, separator, place, notes)
    return build_table(place, rows, wanted, settings.columns, notes, separator)


def _separator(head: str, wanted: Collection[str]) -> str:
    """Return the mark that reveals most wanted columns, and then makes most rows equally wide.

    csv.Sniffer and CleverCSV know no column's name, and are misled by titles and decimal commas.
    """
    fits, width = {}, 0
    for mark in (*_SEPARATORS, " "):
        rows: list[list[str]] = []
        with suppress(csv.Error):
            reader = csv.reader(io.StringIO(head), delimiter=mark, skipinitialspace=True)
            rows.extend(islice(filter(None, reader), HEAD_ROWS))
        split = [cells for cells in rows if len(cells) > 1]
        width, even = max(Counter(map(len, split)).items(), key=itemgetter(1), default=(0, 0))
        fits[mark] = max((count_wanted(cells, wanted) for cells in split), default=0), even
    # Spaces are everywhere, so they count only where they alone make a table, as in R's files.
    _, even = fits.pop(" ")
    # One word above lines that no mark parts alike is the header of a single column of texts.
    has_one_name = re.match(r"\s*[^\s,;|]+\n", head)
    if has_one_name and all(not named and own * 2 < len(rows) for named, own in fits.values()):
        return ","
    if width > 2 and even >= len(rows) - 2 and all(own * 2 < even for _, own in fits.values()):
        return " "
    return max(fits, key=fits.__getitem__)


def _rows(text: str, separator: str, place: str, notes: list[str]) -> Iterator[Row]:
    # pandas' fast reader fills a short row in silence, and PyArrow's cannot read `a, "b, c"`.
    lines = (line[0] for line in _LINE.finditer(text))  # StringIO would hold 4 bytes a character.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line, suspects = 1, 0
    # In prose a space follows a comma, which tells it from rows unless the header has that too.
    prose = "" if f"{separator} " in text[: text.find("\n")] else f"{separator} "
    try:
        for cells in reader:
            suspects += reader.line_num > line and any(
                _looks_like_rows(cell.replace(prose, ""), separator, len(cells)) for cell in cells
            )
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        cause = f"the quotation marks of a cell do not pair up ({error})"
        remedy = 'Close the quotes, and write a quotation mark inside a cell as ""'
        raise InputError.at(rows_place(place, [line]), cause, remedy) from None
    if suspects:
        notes.append(
            f"In {plural(suspects, 'row')}, a quoted cell runs over several lines that look like "
            "rows. If they are, remove the stray quotation marks."
        )


def _looks_like_rows(cell: str, separator: str, width: int) -> bool:
    """Tell whether stray quotes swallowed whole rows, in which the separators come out even."""
    _, *lines = cell.split("\n")
    inner = all(line.count(separator) == width - 1 for line in lines[:-1])
    return inner and cell.count(separator) == (width - 1) * len(lines) > 0


def _excel(content: bytes, place: str, wanted: Collection[str], settings: DataSettings) -> Table:
    import openpyxl  # pandas would build the whole sheet before its size could be checked.

    name = settings.sheet
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_bytes(place, sum(entry.file_size for entry in archive.infolist()), MAX_FILE_BYTES)
    with closing(
        openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    ) as book:
        sheet, notes = _choose_sheet(book.worksheets, place, wanted, name), []
        if len(book.worksheets) > 1:
            place = f"{place}, sheet '{sheet.title}'"
            notes += [] if name else [f"Of the workbook's sheets, only '{sheet.title}' was read."]
        return build_table(place, _sheet_rows(sheet), wanted, settings.columns, notes)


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


def _parquet(content: bytes, place: str, wanted: Collection[str]) -> Table:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    check_cells(place, file.metadata.num_rows * file.metadata.num_columns)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    check_bytes(place, sum(group.total_byte_size for group in groups), MAX_FILE_BYTES)
    table = file.read(use_threads=False)
    nested = [field.name for field in table.schema if pyarrow.types.is_nested(field.type)]
    if nested := [name for name in nested if not count_wanted([name], wanted)]:  # Labels may.
        cause = f"the cells of {listing(nested)} hold lists or records"
        raise InputError.at(place, cause, "Give each value a column of its own")
    cells = np.empty((table.num_rows, table.num_columns), dtype=TEXT)
    for index, column in enumerate(table.columns):
        cells[:, index] = list(map(_cell, column.to_pylist()))
    return named_table(place, table.column_names, cells, np.arange(len(cells)) + 1, [])


def _cell(value: object) -> str:
    """Write a typed cell as text that reads back to the same value."""
    if isinstance(value, timedelta):
        value = value / timedelta(days=1)
    text = value.isoformat() if isinstance(value, date) else as_text(value).strip()
    # With a fourth decimal, 1.234 cannot be taken for a number of thousands.
    is_doubtful = isinstance(value, float | Decimal) and text[-4:-3] == "." and text[-3:].isdigit()
    return f"{text}0" if is_doubtful else text
