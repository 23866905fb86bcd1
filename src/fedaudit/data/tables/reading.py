"""The one way in for tables, manifests and score files."""

from collections.abc import Collection

from fedaudit.data.tables.delimited import read_delimited
from fedaudit.data.tables.table import Table
from fedaudit.data.tables.typed import read_excel, read_parquet
from fedaudit.data.text import decode_text
from fedaudit.support.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq")

_ZIP_MARK = b"PK\x03\x04"
_OLD_EXCEL_MARK = b"\xd0\xcf\x11\xe0"
_PARQUET_MARK = b"PAR1"


def read_table(
    content: bytes, place: str, wanted: Collection[str] = (), sheet: str | None = None
) -> Table:
    """Goes by content, not by name. The `wanted` columns help to find the header and the sheet."""
    if content.startswith(_ZIP_MARK):
        return read_excel(content, place, wanted, sheet)
    if content.startswith(_PARQUET_MARK) and b"\0" in content:
        return read_parquet(content, place)
    if content.startswith(_OLD_EXCEL_MARK):
        cause = "it is an Excel 97 workbook, or one with a password"
        raise InputError.at(place, cause, "Save it as .xlsx with no password, or as CSV")
    return read_delimited(decode_text(content, place), place, wanted)
