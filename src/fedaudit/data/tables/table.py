"""A table as text cells under a header, with the file's own row numbers for messages."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

import numpy as np

from fedaudit.data.limits import check_cells
from fedaudit.data.naming import fold, listing, plural, tidy
from fedaudit.support.arrays import Array, Bools, Ints
from fedaudit.support.errors import Fault, InputError, raise_faults, suggest

Row = tuple[int, list[str]]
"""A row's number in its file, and its cells."""

TEXT = np.dtypes.StringDType()
HEAD_ROWS = 100
_BATCH_ROWS = 10_000
_NUMBER = re.compile(r"[+-]?[0-9.,]+(e[+-]?[0-9]+)?")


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

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, header: str) -> Array:
        return self.cells[:, self._positions[header]]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {header: position for position, header in enumerate(self.headers)}

    def find(self, name: str) -> str | None:
        """The header that a name means, whatever its spacing and letter case."""
        if name in self.headers:
            return name
        return next((own for own in self.headers if header_key(own) == header_key(name)), None)

    def require(self, name: str, purpose: str) -> str:
        if (header := self.find(name)) is None:
            remedy = suggest(name, [fold(header) for header in self.headers[:200]])
            raise InputError.at(self.place, f"it has no column '{name}' for {purpose}", remedy)
        return header

    def error(self, header: str, where: Bools, cause: str, remedy: str) -> InputError:
        """One fault for all these rows. `{}` in the cause stands for what they hold."""
        held = [repr(text[:40]) for text in dict.fromkeys(self[header][where].tolist())]
        place = f"{rows_place(self.place, self.rows[where].tolist())}, column '{header}'"
        return InputError.at(place, cause.replace("{}", listing(held, 4)), remedy)


def header_key(name: str) -> str:
    return re.sub(r"[\s_\-]+", "", fold(name)).removeprefix("#")


def rows_place(place: str, numbers: Sequence[int]) -> str:
    return f"{place}, {'row' if len(numbers) == 1 else 'rows'} {listing(numbers, 20)}"


def count_wanted(cells: list[str], wanted: Collection[str]) -> int:
    return len({header_key(name) for name in wanted} & {header_key(cell) for cell in cells})


def build_table(
    place: str,
    rows: Iterable[Row],
    wanted: Collection[str],
    notes: list[str],
    separator: str | None = None,
) -> Table:
    """Find the header, which names the `wanted` columns, and gather the rows below it.

    `separator` is that of a text file. A sheet has none, and its rows may end early.
    """
    filled = (row for row in rows if any(map(str.strip, row[1])))
    head = list(islice(filled, HEAD_ROWS))
    if not head:
        raise InputError.at(place, "it is empty", "Save a header and a row for each record")
    start = _header_position([cells for _, cells in head], wanted)
    header = [tidy(cell) for cell in head[start][1]]
    notes += [f"{plural(start, 'line')} above the table's header: not read."] if start else []
    numbers, cells, faults = _body(place, chain(head[start + 1 :], filled), header, not separator)
    repeats = cells[:, 0] == head[start][1][0].strip()  # Joined files keep each one's header.
    repeats[repeats] = (cells[repeats] == [cell.strip() for cell in head[start][1]]).all(axis=1)
    if repeats.any():
        notes.append(f"{plural(int(repeats.sum()), 'row')} repeating the header: not read.")
        numbers, cells = numbers[~repeats], cells[~repeats]
    if not count_wanted(header, wanted) and _is_record(header, cells):
        cause = "it holds a record, where the names of the columns should be"
        remedy = "Add a header above it, with a name for every column"
        raise InputError.at(rows_place(place, [head[start][0]]), cause, remedy)
    table = named_table(place, header, cells, numbers)
    return replace(table, has_semicolons=separator == ";", notes=tuple(notes), faults=faults)


def named_table(place: str, header: list[str], cells: Array, rows: Ints) -> Table:
    """Drop columns with neither name nor content, and refuse names that cannot be told apart."""
    if not len(rows):
        raise InputError.at(place, "it has a header but no rows", "Save a row for each record")
    kept = [index for index, name in enumerate(header) if name or (cells[:, index] != "").any()]
    headers = tuple(header[index] or f"Unnamed: {index}" for index in kept)
    raise_faults(
        Fault(place, f"{count} columns are named '{name}'", "Give each a name of its own")
        for name, count in Counter(map(fold, headers)).items()
        if count > 1
    )
    return Table(place, headers, cells if len(kept) == len(header) else cells[:, kept], rows)


def _header_position(head: list[list[str]], wanted: Collection[str]) -> int:
    """The row that names most wanted columns, or else the first that is as wide as the table."""
    extents = [_extent(cells) for cells in head]
    width = max(Counter(extents).items(), key=lambda item: (item[1], item[0]))[0]
    is_wide = [
        extent >= width and sum(bool(cell.strip()) for cell in cells) * 2 >= width + (width > 2)
        for cells, extent in zip(head, extents, strict=True)
    ]
    ranks = [(count_wanted(cells, wanted), wide) for cells, wide in zip(head, is_wide, strict=True)]
    return ranks.index(max(ranks))


def _is_record(header: list[str], cells: Array) -> bool:
    """Numbers may name columns, but not alone, nor beside a word that recurs in its column."""
    words = [index for index, name in enumerate(header) if name and not _NUMBER.fullmatch(name)]
    has_number = len(words) < sum(map(bool, header))
    return not words or (has_number and bool((cells[:, words] == np.take(header, words)).any()))


def _extent(cells: list[str]) -> int:
    return next((len(cells) - back for back, cell in enumerate(cells[::-1]) if cell.strip()), 0)


def _body(
    place: str, rows: Iterator[Row], header: list[str], pad: bool
) -> tuple[Ints, Array, tuple[Fault, ...]]:
    width, least = len(header), 0 if pad else _extent(header)
    numbers: list[int] = []
    ragged: list[int] = []
    blocks, blank = [np.empty(0, dtype=TEXT)], [""] * width
    while batch := list(islice(rows, _BATCH_ROWS)):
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
