"""Recognising a person's id by how its values recur, whatever its column is called.

An id parts the rows into many clusters of like size. Rows with one id agree in other columns, such
as sex or age, while rows with neighbouring ids do not. Neighbouring measurements or codes do.
"""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from fedaudit.data.naming import GAPS, NO_ID, fold, id_key
from fedaudit.data.tables.headers import (
    FEW_VALUES,
    is_row_number,
    names_a_thing,
    names_any_id,
    names_birth,
)
from fedaudit.data.tables.table import Table
from fedaudit.support.arrays import Array, Floats, Ints

NO_IDS = GAPS.union(NO_ID)
_MOST_COLUMNS = 60
_SAMPLE_ROWS = 200
_MOST_PAIRS = 2000
_SMALL_CLUSTER = 30
_MOST_SKEW = 8
"""How much larger than the mean cluster a row's own may be. A few codes hold most of the rows."""
_SURE = 4.5
"""In standard errors."""
_SPARSE = 10
"""How many possible numbers there are for each row, at least, where few rows share one."""
_LONGEST_ID, _MOST_WORDS = 130, 4
_DATE = r"(19|20)\d\d([-/.]?(0[1-9]|1[0-2])([-/.]?[0-3]\d)?)"
DATE = re.compile(rf"{_DATE}|\d\d?[-/. ](\d\d?|[a-z]{{3,9}})[-/. ]\d\d(\d\d)?")
_NEVER_AN_ID = re.compile(rf"{DATE.pattern}|.*\d:\d\d.*|\W?\d*[.,]\d*[1-9]\d*(e.\d+)?( ?\D+)?")
_YEAR_LAST = re.compile(r"^(.*)\D(\d{4})$")
_SERIAL = re.compile(r"([^\W\d_]+)[\W_]?\d{2,}|\d{6,}|(?=.*[a-f])[0-9a-f-]{12,}")


def likely_person(
    table: Table, taken: Collection[str], units: Ints | None = None, lists: Sequence[Ints] = ()
) -> str | None:
    """Return the column, beyond those `taken`, that behaves most like the id of a person.

    With `units`, only rows of different units count as that person's several records. `lists`
    give each row's site, file or split, of which each may number its rows from 1.
    """
    scores = {
        header: _score(table, header, ids, units, lists)
        for header, ids in _clustering(table, taken)
        if not is_row_number(table, header)
    }
    # Where the spec names a group already, it takes more to doubt it.
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] > (units is not None) else None


def _clustering(table: Table, taken: Collection[str]) -> Iterator[tuple[str, Ints]]:
    """Yield each column of many like clusters, with its values' ranks and -1 for a gap."""
    for header in _outermost(table.headers):
        sample = {fold(text) for text in table[header][:: len(table) // _SAMPLE_ROWS + 1].tolist()}
        sample -= NO_IDS
        is_birth = names_birth(header)
        if header in taken or (not is_birth and sum(map(_may_be_an_id, sample)) * 2 <= len(sample)):
            continue
        column = table.coded(header)
        if not FEW_VALUES < len(column.names) < len(table):
            continue
        # With the year first, neighbouring days of birth give like ages.
        texts = [_YEAR_LAST.sub(r"\2-\1", t) for t in column.names] if is_birth else column.names
        keys = ["" if fold(text) in NO_IDS else id_key(text) for text in texts]
        ranks = {
            key: n for n, key in enumerate(sorted(set(keys) - {""}, key=lambda k: (len(k), k)))
        }
        ids = np.array([ranks.get(key, -1) for key in keys])[column.indices]
        sizes = np.bincount(ids[ids >= 0])
        if len(sizes) > FEW_VALUES and (sizes**2).mean() <= _MOST_SKEW * sizes.mean() ** 2:
            yield header, ids


def _may_be_an_id(text: str) -> bool:
    is_short = len(text) <= _LONGEST_ID and text.count(" ") < _MOST_WORDS
    return is_short and not _NEVER_AN_ID.fullmatch(text)


def _outermost(headers: Sequence[str]) -> list[str]:
    """Return the first and the last columns, where a wide table keeps what is no measurement."""
    return list(dict.fromkeys([*headers[:_MOST_COLUMNS], *headers[-_MOST_COLUMNS // 4 :]]))


def _score(table: Table, header: str, ids: Ints, units: Ints | None, lists: Sequence[Ints]) -> int:
    """Count the signs that a column names people, less the signs that it names something else."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(ids >= 0))
    if units is not None:
        rows = rows[
            np.unique(ids[rows] * (int(units.max()) + 1) + units[rows], return_index=True)[1]
        ]
    rows = rows[np.argsort(ids[rows], kind="stable")]
    sizes = np.bincount(ids[rows])
    if sizes.max() < 2:
        return 0
    starts, recurring = sizes.cumsum() - sizes, np.flatnonzero(sizes > 1)
    recurring = recurring[:: len(recurring) // _MOST_PAIRS + 1]
    neighbours = np.where(recurring > 0, recurring - 1, 1)
    trios = rows[np.stack([starts[recurring], starts[recurring] + 1, starts[neighbours]])]
    texts = table[header][rows[starts][:_MOST_PAIRS]].tolist()
    is_serial = _are_serials(texts) and not _recur_by_chance(table[header][rows], sizes)
    signs = 0 if names_birth(header) else names_any_id(header) + is_serial
    if lists and np.unique([own[rows] for own in (ids, *lists)], axis=1).shape[1] == len(rows):
        signs = -1
    signs += _count_witnesses(table, header, trios)
    doubts = 1 if names_birth(header) else 2 * names_a_thing(header)
    return int(signs - doubts - (sizes.mean() > _SMALL_CLUSTER))


def _are_serials(texts: list[str]) -> bool:
    """Tell whether these are made as ids are: `P017`, hashes, or long numbers of one length."""
    found = [_SERIAL.fullmatch(fold(text)) for text in texts]
    forms = {match and (match[1] or len(match[0])) for match in found}
    is_rounded = sum(text.endswith("0") for text in texts) * 2 > len(texts)
    return len(forms) == 1 and None not in forms and not is_rounded


def _recur_by_chance(cells: Array, sizes: Ints) -> bool:
    """Tell whether these are numbers, such as counts or seconds, that only happen to be equal."""
    if (numbers := _numbers(cells)) is None or not np.isfinite(numbers).all():
        return False
    low, high = np.quantile(numbers, [0.25, 0.75])
    # Ids that are given out in a series fill their range, so chance would explain any repeat.
    if (width := 2 * (high - low)) < _SPARSE * len(numbers):
        return False
    expected = len(numbers) ** 2 / (2 * width)
    return bool((sizes * (sizes - 1) // 2).sum() <= expected + _SURE * np.sqrt(expected))


def _count_witnesses(table: Table, header: str, trios: Ints) -> int:
    """Count the columns in which a row is far more like another of its id than one of the next."""
    others = [other for other in _outermost(table.headers) if other != header]
    cells = [table[other][trios] for other in others]
    # A row that was saved twice agrees with itself, whatever the column means.
    differs = np.any([own[0] != own[1] for own in cells], axis=0)
    if differs.sum() <= FEW_VALUES // 2:
        return 0
    return sum(_is_witness(own[:, differs]) for own in cells)


def _is_witness(cells: Array) -> bool:
    """Tell whether the first of three lines of cells is like the second, and not like the third."""
    numbers = _numbers(cells)
    own, same, neighbour = np.unique(cells if numbers is None else numbers, return_inverse=True)[1]
    if numbers is None and (own == same).all() and len(set(own.tolist())) == len(own):
        return False  # It says the same in other words, as the name of a code does.

    def distances(other: Array) -> Floats:
        return np.asarray(own != other if numbers is None else abs(own - other), np.float64)

    near, far = distances(same), distances(neighbour)
    strangers = distances(np.random.default_rng(0).permutation(neighbour))
    is_sure = (far - near).mean() > _SURE * (far - near).std() / np.sqrt(len(own))
    return bool(is_sure and 2 * near.mean() < far.mean() and 2 * far.mean() > strangers.mean())


def _numbers(cells: Array) -> Floats | None:
    """Return the cells as numbers, with the gaps below all, or None if some are no numbers."""
    texts = (text.lower().replace(",", ".") for text in cells.ravel().tolist())
    try:
        numbers = [-np.inf if text in NO_IDS else float(text) for text in texts]
    except ValueError:
        return None
    return np.reshape(numbers, cells.shape)
