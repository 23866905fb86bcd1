"""The columns that say what a record is and whose it is, and never reach the model."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.data.dataset import TargetKind
from fedaudit.data.naming import Named, fold, name_categories, number_ids
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.catalogue import PARTS, parts_named
from fedaudit.data.tables.headers import distinct, rounded_ids, split_header
from fedaudit.data.tables.labels import filled, other_task, read_labels
from fedaudit.data.tables.people import parted_people, recurring_id_note
from fedaudit.data.tables.table import Table
from fedaudit.data.targets import Targets
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import Fault, collect_into, raise_faults

_PART_IN_NAME = re.compile(rf"(?:^|[\W_])({'|'.join(PARTS)})(?![^\W_])", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Roles:
    labels: Named
    groups: Named | None
    sites: Named | None
    parts: Ints | None
    targets: Targets | None = None
    ids: Sequence[str] = ()
    rows: Ints | None = None
    """Each record's place in its table, where some rows may have been left out."""
    parted_people: str = ""
    other_task: str = ""


def wanted_columns(settings: DataSettings) -> list[str]:
    names = (settings.group, settings.site, settings.id, settings.file, settings.split)
    return [*(settings.labels or ["label"]), *filter(None, names)]


def role_headers(table: Table, settings: DataSettings) -> set[str]:
    found = (*map(table.find, wanted_columns(settings)), split_header(table), table.origin)
    return {header for header in found if header}


def read_roles(
    table: Table,
    settings: DataSettings,
    notes: list[str],
    default_labels: Named | None = None,
    reads: TargetKind = "class",
    default_groups: Named | None = None,
) -> Roles:
    """Read the label, group, site and split columns, and raise all their faults at once.

    The defaults stand in where the table has no such column and the spec names none.
    """
    faults: list[Fault] = []
    labels, targets, groups, sites, parts = default_labels, None, default_groups, None, None
    with collect_into(faults):
        if settings.label or table.find("label") or labels is None:
            labels, targets = read_labels(table, settings, reads, notes)
    with collect_into(faults):
        if settings.group:
            groups = read_groups(table, table.require(settings.group, "data.group"), notes)
    with collect_into(faults):
        sites = _read_sites(table, settings)
    with collect_into(faults):
        parts = _read_split(table, settings)
    with collect_into(faults):
        ids = table[table.require(settings.id, "data.id")].tolist() if settings.id else []
    raise_faults(faults)
    assert labels is not None
    named = {"class": None if targets else labels, "group": groups, "site": sites}
    notes += _gap_notes(named, settings.missing)
    # Ids that recur are no ids of records, whatever the spec says.
    taken = role_headers(table, settings) - {table.find(settings.id or "") or ""}
    parted = parted_people(table, settings, taken, groups, sites, parts)
    notes += [] if groups or parted else recurring_id_note(table, taken)
    task = other_task(table, settings) if reads == "class" else ""
    return Roles(labels, groups, sites, parts, targets, ids, table.positions, parted, task)


def read_groups(table: Table, header: str, notes: list[str]) -> Named:
    ids = filled(table, header, "group")
    if rounded := rounded_ids(ids):
        where = np.array([text in rounded for text in ids])
        cause = "a spreadsheet has rounded the ids to {}, so that different ones may look alike"
        raise table.error(header, where, cause, "Export the column again, as text")
    return number_ids(ids, notes)


def sites_of_files(table: Table) -> Named | None:
    """Return the sites of a table joined from files, named by what differs in their paths."""
    if table.origin is None:
        return None
    files = distinct(table, table.origin)
    has_parts = _parts_of_files(table) is not None
    names = {file: _PART_IN_NAME.sub("", file) if has_parts else file for file in files}
    words = {
        file: re.findall(r"[/.]?[^/.]+", f"/{name}".removesuffix(".gz"))
        for file, name in names.items()
    }
    if len(set(map(tuple, words.values()))) == 1:
        return None
    start = len(posixpath.commonprefix(list(words.values())))
    end = len(posixpath.commonprefix([own[start:][::-1] for own in words.values()]))
    short = {
        file: "".join(own[start : len(own) - end]).strip("/._- ") for file, own in words.items()
    }
    return name_categories([short[file] or file for file in table[table.origin].tolist()])


def _parts_of_files(table: Table) -> Ints | None:
    """Return the split, if every joined file is named with a word such as `train` or `test`."""
    files = table[table.origin].tolist() if table.origin else []
    found = {file: _PART_IN_NAME.findall(file) for file in set(files)}
    if not found or not all(found.values()):
        return None
    return parts_named([found[file][-1] for file in files])


def _read_sites(table: Table, settings: DataSettings) -> Named | None:
    header = table.require(settings.site, "data.site") if settings.site else None
    if header in (None, table.origin):
        # Files that are people, or classes, are not sites as well.
        taken = map(table.find, [*settings.labels, settings.group or ""])
        return None if header is None and table.origin in taken else sites_of_files(table)
    assert header is not None
    return name_categories(filled(table, header, "site"))


def _read_split(table: Table, settings: DataSettings) -> Ints | None:
    header = table.require(settings.split, "data.split") if settings.split else split_header(table)
    if header is None:
        return _parts_of_files(table)
    cells = table[header].tolist()
    if unknown := {text for text in set(cells) if fold(text) not in PARTS}:
        where = np.array([text in unknown for text in cells])
        raise table.error(header, where, "{} is not a split", "Write train, val or test")
    return parts_named(cells)


def _gap_notes(roles: Mapping[str, Named | None], missing: Sequence[str]) -> list[str]:
    """Point out roles that `data.missing` lists. They are kept, since 0 may be a class."""
    gaps = set(map(fold, missing))
    return [
        f"A text that data.missing lists is taken for a {role} all the same. If it means that the "
        f"{role} is unknown, fill it in or remove those rows."
        for role, named in roles.items()
        if named and gaps and not gaps.isdisjoint(map(fold, named.names))
    ]
