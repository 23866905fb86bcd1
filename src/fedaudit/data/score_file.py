"""An attack's scores from anywhere: a table with columns `score`, `member` and perhaps `group`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedaudit.data.naming import TRUTH, fold
from fedaudit.data.tables.headers import likely_group
from fedaudit.data.tables.numbers import NumberReader, readings
from fedaudit.data.tables.reading import read_table
from fedaudit.data.tables.roles import read_groups
from fedaudit.data.tables.table import Table
from fedaudit.data.text import read_bytes
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.errors import InputError, collect_into, raise_faults

_MEMBERSHIP = TRUTH | {"member": True, "in": True}
_MEMBERSHIP |= dict.fromkeys(("non-member", "nonmember", "non member", "non_member", "out"), False)


@dataclass(frozen=True, eq=False)
class ScoreFile:
    scores: Floats
    members: Bools
    groups: Ints | None = None
    warnings: tuple[str, ...] = ()


def read_scores(path: Path) -> ScoreFile:
    table = read_table(read_bytes(path), str(path), ("score", "member", "group"))
    faults = list(table.faults)
    notes = list(table.notes)
    groups = None
    with collect_into(faults):
        scores = _scores(table)
    with collect_into(faults):
        members = _members(table)
    with collect_into(faults):
        if header := table.find("group"):
            groups = read_groups(table, header, notes)
    raise_faults(faults)
    if groups is None and (likely := likely_group(table, set())):
        notes.append(
            f"Rows share values in the column '{likely}'. If it names a person, rename it to "
            "'group': otherwise the intervals are too narrow."
        )
    return ScoreFile(scores, members, groups.indices if groups else None, tuple(notes))


def _header(table: Table, name: str) -> str:
    if (header := table.find(name)) is None:
        cause = f"it has no column '{name}', only {', '.join(map(repr, table.headers[:20]))}"
        raise InputError.at(table.place, cause, "Name the columns score, member and, if any, group")
    return header


def _scores(table: Table) -> Floats:
    header = _header(table, "score")
    scores, _ = NumberReader(table).read(header)
    if not (is_finite := np.isfinite(scores)).all():
        remedy = "Give each row a score, or remove the row"
        raise table.error(header, ~is_finite, "the score is {}, not a finite number", remedy)
    return scores


def _members(table: Table) -> Bools:
    header = _header(table, "member")
    cells = table[header].tolist()
    meanings = {text: _membership(text) for text in set(cells)}
    if None in meanings.values():
        where = np.array([meanings[text] is None for text in cells])
        remedy = (
            "Write 1 for a member and 0 for a non-member; yes and no, or true and false, do too"
        )
        raise table.error(header, where, "{} says neither yes nor no", remedy)
    members = np.array([meanings[text] for text in cells], dtype=bool)
    if members.all() or not members.any():
        cause = f"it holds only {'members' if members.all() else 'non-members'}"
        raise InputError.at(table.place, cause, "Add the scores of both members and non-members")
    return members


def _membership(text: str) -> bool | None:
    numbers = set(readings(text).values())
    return bool(numbers.pop()) if numbers in ({0}, {1}) else _MEMBERSHIP.get(fold(text))
