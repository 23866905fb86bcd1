"""The inputs file, by which every site turns its own table into the same inputs."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Final, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from fedaudit.data.naming import Named, id_key, listing
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.columns import Cells, ColumnReader
from fedaudit.data.tables.encoding import ColumnCoder, ColumnEncoding, TableEncoding
from fedaudit.data.tables.features import CodedTable, TableFeatures, column_notes
from fedaudit.data.tables.headers import id_headers
from fedaudit.data.tables.roles import role_headers
from fedaudit.data.tables.table import Table
from fedaudit.data.text import read_text
from fedaudit.support.arrays import Ints
from fedaudit.support.documents import validated
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.files import MAX_RESULT_BYTES
from fedaudit.support.outputs import FileKind

FORMAT: Final = "fedaudit-inputs"
VERSION: Final = 1
INPUTS_FILE = FileKind("inputs file", private=True)

_CHECKSUM_DIGITS = 10
_REMEDY = "Give a file that `fedaudit inputs` wrote"
_HELD_OUT_NOTICE = (
    "Made from held-out records alone, which fedaudit keeps out of training wherever it finds "
    "them. It has a checksum of each, by which one who knows a whole record can tell that it was "
    "there. Share it with the sites only."
)
_PROTECTED_NOTICE = (
    "Made from protected records. It is as sensitive as they are, and no ε holds for a model that "
    "is trained on these inputs."
)
_VOIDED = (
    "The file in data.inputs was made from protected records. Write it again with `fedaudit "
    "inputs`, from held-out records alone."
)


class TargetScale(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]


class InputsFile(TableEncoding):
    """An encoding of a table's columns, with what else the sites have to agree on."""

    format: Literal["fedaudit-inputs"] = FORMAT
    version: Literal[1] = VERSION
    from_protected_records: bool
    decided_by_protected: tuple[str, ...] = ()
    """What protected records decided although that was not asked for, and the remedies."""
    missing: tuple[str, ...] = ()
    """Further ways to write a missing value."""
    classes: tuple[str, ...] = ()
    """In the order of the model's outputs, where the records name them."""
    target_scale: TargetScale | None = None
    """How a regression's targets are scaled, if they are."""
    fitted_records: str = ""
    """The checksums of the records that it was made from, with spaces between them."""

    @property
    def encoding(self) -> TableEncoding:
        return TableEncoding(columns=self.columns)

    @property
    def notice(self) -> str:
        return _PROTECTED_NOTICE if self.from_protected_records else _HELD_OUT_NOTICE

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and check a file. Raise `InputError` if it is none, or is of a later version."""
        try:
            document = json.loads(read_text(path, MAX_RESULT_BYTES))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError.at(path, f"it is not whole JSON: {error}", _REMEDY) from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise InputError.at(path, "it is not an inputs file", _REMEDY)
        if isinstance(version := document.get("version"), int) and version > VERSION:
            cause = f"it is of version {version}, and this fedaudit reads version {VERSION}"
            raise InputError.at(path, cause, "Upgrade fedaudit")
        known = {key: value for key, value in document.items() if key not in ("notice", "seal")}
        return validated(cls, known, str(path))

    def write(self, path: Path) -> None:
        """Write the file for its owner alone, with a line for each column."""
        rest = self.model_dump(mode="json", exclude={"columns"})
        head = {key: rest.pop(key) for key in ("format", "version")} | {"notice": self.notice}
        columns = ",\n  ".join(own.model_dump_json(exclude_defaults=True) for own in self.columns)
        lines = [
            *_entries(head),
            f'"columns": [\n  {columns}\n ]',
            *_entries(rest | {"seal": INPUTS_FILE.seal}),
        ]
        INPUTS_FILE.write(path, ("{\n " + ",\n ".join(lines) + "\n}\n").encode())


def _entries(values: dict[str, object]) -> Iterator[str]:
    return (f'"{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in values.items())


def read_agreed_features(
    table: Table, settings: DataSettings, inputs: InputsFile, notes: list[str]
) -> TableFeatures:
    """Read the columns that an inputs file names, and raise all their faults at once."""
    missing = [*settings.missing, *inputs.missing]
    reader = ColumnReader(
        table, settings.model_copy(update={"missing": missing, "standardize": None})
    )
    faults: list[Fault] = []
    roles, columns, coders = role_headers(table, settings), {}, {}
    for column in inputs.columns:
        with collect_into(faults):
            header = table.require(column.name, "data.inputs")
            if header in roles or header in columns:
                cause = f"it gives the model the column '{header}', which has another role here"
                raise InputError.at("data.inputs", cause, "Give each column the role that it had")
            columns[header] = cells = _agreed_cells(reader, header, column)
            coders[header] = ColumnCoder(column, cells)
            _require_agreement(table, header, column, cells, coders[header])
    raise_faults(faults)
    taken = {*roles, *columns, *id_headers(table), *map(table.find, settings.ignore)}
    if unused := [header for header in table.headers if header not in taken]:
        notes.append(f"The inputs file does not give the model the columns {listing(unused)}.")
    notes += column_notes(reader, columns)
    voided = (_VOIDED, *inputs.decided_by_protected) if inputs.from_protected_records else ()
    return TableFeatures(reader, columns, agreed=CodedTable(inputs.encoding, coders, voided))


def _agreed_cells(reader: ColumnReader, header: str, column: ColumnEncoding) -> Cells:
    if column.closed:
        return reader.listed(header, column.categories)
    cells = reader.cells(header, column.notation)
    reader.check_numbers(header, cells)
    return cells


def _require_agreement(
    table: Table, header: str, column: ColumnEncoding, cells: Cells, coder: ColumnCoder
) -> None:
    """Refuse a column that this site writes another way, as with M and F for Male and Female."""
    is_unlisted = coder.is_unlisted(np.arange(len(table)))
    is_filled = cells.is_word if cells.numbers is None else cells.is_word | ~np.isnan(cells.numbers)
    is_unlisted &= is_filled
    if not column.spare and is_unlisted.sum() * 2 > max(is_filled.sum(), len(table) / 2):
        known = listing(list(filter(None, column.categories)), 4)
        expected = known if column.kind == "category" else f"{column.kind}s {column.unit}".strip()
        cause = f"most cells are like {{}}, and the inputs file expects {expected or 'no values'}"
        remedy = "Write the column as the other sites do, or agree on another inputs file"
        raise table.error(header, is_unlisted, cause, remedy)


def row_checksums(table: CodedTable, rows: Ints) -> list[str]:
    """Return a checksum of each row's inputs, which is the same however the table was saved."""
    checksums = []
    for block in table.blocks(rows):
        coded = np.hstack([block.places, (block.values + 0).view(np.int32)]).astype("<i4")
        checksums += [hashlib.sha256(row.data).hexdigest()[:_CHECKSUM_DIGITS] for row in coded]
    return checksums


def personal_checksums(checksums: Sequence[str], groups: Named, rows: Ints) -> list[str]:
    """Return checksums that cover each row's group too, for rows that others have as well."""
    keys = list(map(id_key, groups.names))
    names = [keys[group] for group in groups.indices[rows].tolist()]
    joined = (f"{checksum} {name}" for checksum, name in zip(checksums, names, strict=True))
    return [hashlib.sha256(text.encode()).hexdigest()[:_CHECKSUM_DIGITS] for text in joined]
