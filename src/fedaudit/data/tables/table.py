"""A table as text cells under a header, with the file's own row numbers for messages."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Self

import numpy as np

from fedaudit.data.limits import check_cells
from fedaudit.data.naming import GAPS, Named, fold, listing, plural, tidy
from fedaudit.support.arrays import Array, Bools, Ints
from fedaudit.support.errors import Fault, InputError, suggest

Row = tuple[int, list[str]]
"""A row's number in its file, and its cells."""

TEXT = np.dtypes.StringDType()
HEAD_ROWS = 100
_FIRST_ROWS = 3
_BATCH_CELLS = 100_000
_NUMBER = re.compile(r"[+-]?[0-9.,]+(e[+-]?[0-9]+)?")
_COPY_NUMBER = re.compile(r" \(\d+\)$")


class NoHeaderError(InputError):
    """A table whose first row is a record."""


@dataclass(frozen=True, eq=False)
class Table:
    place: str
    headers: tuple[str, ...]
    cells: Array
    """Text of shape (rows, columns), with no space around it."""
    rows: Ints
    has_semicolons: bool = False
    """Semicolons come from countries that may write a thousand as 1.000."""
    notes: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()
    """Rows that could not be read. A reader raises these along with what it finds in the rest."""
    origin: str | None = None
    """In a table joined from several files, the added column that names each row's file."""
    taken: Ints | None = None
    """The positions of these rows in the table that they were taken from."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, header: str) -> Array:
        return self.cells[:, self._positions[header]]

    def coded(self, header: str) -> Named:
        """Return the column's distinct texts, and which one each row has."""
        if header not in self._coded:
            cells = self[header].tolist()
            places = {text: place for place, text in enumerate(dict.fromkeys(cells))}
            indices = np.fromiter(map(places.__getitem__, cells), np.int32, len(cells))
            self._coded[header] = Named(indices, tuple(places))
        return self._coded[header]

    def take(self, rows: Ints | Bools) -> Self:
        taken = self.positions[rows]
        return replace(self, cells=self.cells[rows], rows=self.rows[rows], taken=taken)

    @property
    def positions(self) -> Ints:
        return np.arange(len(self)) if self.taken is None else self.taken

    def find(self, name: str) -> str | None:
        """Return the header that a name means, whatever its spacing and letter case."""
        return name if name in self._positions else self.keys.get(header_key(name))

    def require(self, name: str, purpose: str) -> str:
        if (header := self.find(name)) is not None:
            return header
        if copies := [repr(own) for own in self.headers if fold(stated_name(own)) == fold(name)]:
            cause = f"{len(copies)} columns are named '{name}'"
            raise InputError.at(self.place, cause, f"Set {purpose} to one of {listing(copies)}")
        remedy = suggest(name, [fold(header) for header in self.headers[:200]])
        raise InputError.at(self.place, f"it has no column '{name}' for {purpose}", remedy)

    def error(self, header: str, where: Bools, cause: str, remedy: str) -> InputError:
        """Return a fault for each file with such rows. `{}` in the cause stands for the cells."""
        files = self[self.origin] if self.origin else np.full(len(self), "")
        faults = []
        for file in dict.fromkeys(files[where].tolist()):
            here = where & (files == file)
            held = [repr(text[:40]) for text in dict.fromkeys(self[header][here].tolist())]
            place = f"{self.place}/{file}" if file else self.place
            place = f"{rows_place(place, self.rows[here].tolist())}, column '{header}'"
            faults.append(Fault(place, cause.replace("{}", listing(held, 4)), remedy))
        return InputError(*faults)

    @cached_property
    def keys(self) -> dict[str, str]:
        """The first header with each `header_key`."""
        return {header_key(header): header for header in reversed(self.headers)}

    @cached_property
    def worded_headers(self) -> list[str]:
        """All but the columns that start with numbers, which are most of a wide table."""
        starts = zip(self.headers, self.cells[:_FIRST_ROWS].T.tolist(), strict=True)
        return [header for header, cells in starts if not all(map(_NUMBER.fullmatch, cells))]

    @cached_property
    def has_commas(self) -> bool:
        return bool((np.strings.find(self.cells, ",") >= 0).any())

    @cached_property
    def _coded(self) -> dict[str, Named]:
        return {}

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {header: position for position, header in enumerate(self.headers)}


def header_key(name: str) -> str:
    return fold(name).replace(" ", "").replace("_", "").replace("-", "").removeprefix("#")


def stated_name(header: str) -> str:
    """Return the name in the file, without the number that tells columns of one name apart."""
    return _COPY_NUMBER.sub("", header)


def rows_place(place: str, numbers: Sequence[int]) -> str:
    return f"{place}, {'row' if len(numbers) == 1 else 'rows'} {listing(numbers, 20)}"


def count_wanted(cells: Sequence[str], wanted: Collection[str]) -> int:
    keys = f"\0{header_key(chr(0).join(cells))}\0".replace("\0#", "\0")  # One pass for a wide row.
    return sum(f"\0{key}\0" in keys for key in set(map(header_key, wanted)))


def build_table(
    place: str,
    rows: Iterable[Row],
    wanted: Collection[str],
    columns: Sequence[str] | None,
    notes: list[str],
    separator: str | None = None,
) -> Table:
    """Find the header and gather the rows below it.

    Args:
        place: The file, for messages.
        rows: All of the file's rows.
        wanted: Names that the header is expected to hold.
        columns: The names of the columns, in place of a header.
        notes: Takes what the user should know of the reading.
        separator: That of a text file. A sheet has none, and its rows may end early.
    """
    filled = (row for row in rows if any(map(str.strip, row[1])))
    head = list(islice(filled, HEAD_ROWS))
    if not head:
        raise InputError.at(place, "it is empty", "Save a header and a row for each record")
    first, header = _find_header([cells for _, cells in head], wanted, columns, notes, separator)
    header = [cell.strip() for cell in header]
    numbers, cells, faults = _body(place, chain(head[first:], filled), header, not separator)
    repeats = cells[:, 0] == header[0]  # Files that were joined end to end keep each one's header.
    repeats[repeats] = (cells[repeats] == header).all(axis=1)
    if repeats.any():
        notes.append(f"{plural(int(repeats.sum()), 'row')} repeating the header: not read.")
        numbers, cells = numbers[~repeats], cells[~repeats]
    if not columns and not count_wanted(header, wanted) and _is_record(header, cells):
        raise NoHeaderError.at(
            rows_place(place, [head[first - 1][0]]),
            "it holds a record, where the names of the columns should be",
            "Add a header above it, or name the columns in data.columns",
        )
    table = named_table(place, header, cells, numbers, notes)
    return replace(table, has_semicolons=separator == ";", faults=faults)


def named_table(place: str, header: list[str], cells: Array, rows: Ints, notes: list[str]) -> Table:
    """Drop columns with neither name nor content, and number those that share a name."""
    if not len(rows):
        raise InputError.at(place, "it has a header but no rows", "Save a row for each record")
    names = list(map(tidy, header))
    kept = [index for index, name in enumerate(names) if name or (cells[:, index] != "").any()]
    names = [names[index] or f"Unnamed: {index}" for index in kept]
    folded = list(map(fold, names))
    counts, last, numbered = Counter(folded), Counter[str](), []
    for index, key in enumerate(folded):
        if counts[key] > 1:
            last[key] += 1
            while f"{key} ({last[key]})" in counts:
                last[key] += 1
            names[index] += f" ({last[key]})"
            numbered.append(names[index])
    if numbered:
        notes.append(f"Columns that share a name were numbered: {listing(numbered)}.")
    cells = cells if len(kept) == len(header) else cells[:, kept]
    return Table(place, tuple(names), cells, rows, notes=tuple(notes))


def _find_header(
    head: list[list[str]],
    wanted: Collection[str],
    columns: Sequence[str] | None,
    notes: list[str],
    separator: str | None,
) -> tuple[int, list[str]]:
    """Return the position of the first record among these rows, and the names of the columns."""
    if columns and count_wanted(head[0], columns) < len(columns):
        if has_header := _is_header(head[0], head[1:]):
            notes.append("A table's first row holds names, and data.columns takes their place.")
        return int(has_header), list(columns)
    if separator and _has_row_names(head, wanted):
        notes.append("The header is one name short, so the first column is taken for row names.")
        return 1, ["", *head[0]]
    # The row that names most wanted columns, or else the first that is as wide as the table.
    extents = [_extent(cells) for cells in head]
    width = max(Counter(extents).items(), key=lambda item: (item[1], item[0]))[0]
    is_wide = [
        extent >= width and sum(map(bool, map(str.strip, cells))) * 2 >= width + (width > 2)
        for cells, extent in zip(head, extents, strict=True)
    ]
    ranks = [(count_wanted(cells, wanted), wide) for cells, wide in zip(head, is_wide, strict=True)]
    if start := ranks.index(max(ranks)):
        notes.append(f"{plural(start, 'line')} above the table's header: not read.")
    return start + 1, head[start]


def _has_row_names(head: list[list[str]], wanted: Collection[str]) -> bool:
    """Tell whether the header lacks a cell for row names, as R's write.table leaves it."""
    header, *rows = head
    names = {cells[0] for cells in rows}
    return (
        len(names) == len(rows)
        and all(len(cells) == len(header) + 1 for cells in rows)
        and any(cells[-1].strip() for cells in rows)
        # Otherwise the short row is a title.
        and (
            all(map(str.isdigit, names))
            or count_wanted(header, wanted) > count_wanted(rows[0], wanted)
        )
    )


def _is_word(cell: str) -> bool:
    return fold(cell) not in GAPS and not _NUMBER.fullmatch(fold(cell))


def _is_header(first: list[str], rows: list[list[str]]) -> bool:
    """Tell whether a row has no number, and has a word above a column of numbers."""
    return not any(_NUMBER.fullmatch(cell.strip()) for cell in first) and any(
        _is_word(name) and any(cells) and not any(map(_is_word, cells))
        for name, *cells in zip(first, *rows, strict=False)
    )


def _is_record(header: list[str], cells: Array) -> bool:
    """Tell whether a header is a record: all numbers, or numbers and a word that recurs."""
    if not any(map(_NUMBER.fullmatch, header)):
        return False
    words = [index for index, name in enumerate(header) if _is_word(name)]
    return not words or any((cells[:, index] == header[index]).any() for index in words)


def _extent(cells: list[str]) -> int:
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _body(
    place: str, rows: Iterator[Row], header: list[str], pad: bool
) -> tuple[Ints, Array, tuple[Fault, ...]]:
    width, least = len(header), 0 if pad else _extent(header)
    numbers: list[int] = []
    ragged: list[int] = []
    blocks, blank = [np.empty(0, dtype=TEXT)], [""] * width
    while batch := list(islice(rows, _BATCH_CELLS // width + 1)):
        check_cells(place, (len(numbers) + len(ragged) + len(batch)) * width)
        fitting = []
        for number, cells in batch:
            is_ragged = any(map(str.strip, cells[width:])) or len(cells) < least
            (ragged if is_ragged else numbers).append(number)
            fitting += [] if is_ragged else (cells + blank)[:width]
        blocks.append(np.strings.strip(np.array(fitting, dtype=TEXT)))
    fault = Fault(
        rows_place(place, ragged),
        f"the cells do not match the header's {plural(_extent(header), 'column')}",
        "Remove notes and totals, and put quotes round any cell that holds the separator",
    )
    if ragged and len(ragged) >= len(numbers):
        raise InputError(fault)  # The header itself is in doubt, and so is any other finding.
    return np.array(numbers), np.concatenate(blocks).reshape(-1, width), (fault,) if ragged else ()
