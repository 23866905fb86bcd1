"""The columns that say what a record is and whose it is, and never reach the model."""

import re
from dataclasses import dataclass

import numpy as np

from fedaudit.data.naming import Named, fold, name_categories, number_ids
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.catalogue import PARTS, parts_named
from fedaudit.data.tables.numbers import GAPS
from fedaudit.data.tables.table import Table, header_key
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

# The likeliest first.
_PERSON_WORDS = (
    *("patient", "subject", "person", "participant", "customer", "user", "mrn", "pid"),
    *("patid", "patno", "ptid", "subj", "usubjid", "nhsno", "nhsnumber", "medicalrecord"),
)
GROUP_WORDS = (*_PERSON_WORDS, "individual", "case", "account", "scan", "study", "lesion", "group")
_ID_WORDS = (
    *("id", "uid", "uuid", "no", "nr", "number", "code", "key", "name"),
    *("nbr", "num", "#", "identifier", "ref", "pseudonym"),
)
_ID_PREFIX = re.compile("anon(ymous|ymi[sz]ed)?|pseudo(nymi[sz]ed)?|unique|hashed")
ID_ENDINGS = ("id", "uid", "uuid", "mrn")
FEW_VALUES = 20
# With fewer values, a column such as `patient` tells patients from controls.
_LEAST_PEOPLE = 4
_SPLIT_WORDS = ("split", "set", "subset", "partition", "fold", "dataset")


@dataclass(frozen=True, eq=False)
class Roles:
    labels: Named
    groups: Ints | None
    sites: Named | None
    parts: Ints | None


def wanted_columns(settings: DataSettings) -> list[str]:
    names = (settings.label or "label", settings.group, settings.site, settings.id, settings.file)
    return [name for name in (*names, settings.split) if name]


def role_headers(table: Table, settings: DataSettings) -> set[str]:
    found = (*map(table.find, wanted_columns(settings)), split_header(table))
    return {header for header in found if header}


def read_roles(
    table: Table, settings: DataSettings, notes: list[str], default_labels: Named | None = None
) -> Roles:
    faults: list[Fault] = []
    labels, groups, sites, parts = default_labels, None, None, None
    with collect_into(faults):
        if settings.label or table.find("label") or labels is None:
            labels = name_categories(filled(table, _label_header(table, settings), "label"))
    with collect_into(faults):
        if settings.group:
            header = table.require(settings.group, "data.group")
            groups = read_groups(table, header, notes)
    with collect_into(faults):
        if settings.site:
            sites = name_categories(
                filled(table, table.require(settings.site, "data.site"), "site")
            )
    with collect_into(faults):
        parts = _read_split(table, settings)
    with collect_into(faults):
        if settings.id:
            table.require(settings.id, "data.id")
    raise_faults(faults)
    assert labels is not None
    notes += _group_notes(table, settings, groups)
    return Roles(labels, groups, sites, parts)


def _group_notes(table: Table, settings: DataSettings, groups: Ints | None) -> list[str]:
    """Points out a person's records that are in no group, or in several."""
    taken = role_headers(table, settings)
    # Ids that recur are no ids of records, whatever the spec says.
    taken.discard(table.find(settings.id or "") or "")
    if groups is None:
        sharing, likely = "Records", likely_group(table, taken) or _recurring_id(table, taken)
    elif table.find(settings.group or "") in (people := person_headers(table)):
        return []
    else:
        parted = (h for h in people if h not in taken and _spans(table[h].tolist(), groups))
        sharing, likely = "Different groups", next(parted, None)
    if not likely:
        return []
    return [
        f"{sharing} share values in the column '{likely}'. If it names a person, set "
        f'data.group = "{likely}": otherwise accuracy is flattered and the risk understated.'
    ]


def _spans(cells: list[str], groups: Ints) -> bool:
    pairs = {pair for pair in zip(cells, groups.tolist(), strict=True) if pair[0]}
    return len(pairs) > len({text for text, _ in pairs})


def _recurring_id(table: Table, taken: set[str]) -> str | None:
    for header in table.headers:
        is_id = header not in taken and "".join(header_words(header)[-1:]) in ID_ENDINGS
        if is_id and FEW_VALUES < len(set(table[header].tolist())) < len(table):
            return header
    return None


def read_groups(table: Table, header: str, notes: list[str]) -> Ints:
    ids = filled(table, header, "group")
    is_rounded = np.array([bool(re.fullmatch(r"\d([.,]\d+)?E\+\d\d", text)) for text in ids])
    if is_rounded.any():
        cause = "a spreadsheet has rounded the ids to {}, so that different ones may look alike"
        raise table.error(header, is_rounded, cause, "Export the column again, as text")
    return number_ids(ids, notes)


def filled(table: Table, header: str, role: str) -> list[str]:
    """The column's cells, none of which may be missing."""
    cells: list[str] = table[header].tolist()
    # NA is also a region.
    missing = GAPS - {"na"} if role == "site" else GAPS
    if gaps := {text for text in set(cells) if fold(text) in missing}:
        where = np.array([text in gaps for text in cells])
        raise table.error(header, where, f"the {role} is missing", "Fill it in, or remove the row")
    return cells


def header_words(header: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).casefold())


def named_like(table: Table, words: tuple[str, ...]) -> list[str]:
    """The headers such as `patient` and `Patient ID`, in the order of the words."""
    keys = {header_key(header).replace(".", ""): header for header in table.headers}
    bare = {key[found.end() :]: keys[key] for key in keys if (found := _ID_PREFIX.match(key))}
    keys = bare | keys
    names = (word + ending for word in words for ending in (*_ID_WORDS, ""))
    return [keys[name] for name in names if name in keys]


def person_headers(table: Table) -> list[str]:
    """The columns that can hardly be anything but a person's id, even in a study of a few."""
    return [
        header
        for header in named_like(table, _PERSON_WORDS)
        if len(set(table[header].tolist())) >= _LEAST_PEOPLE
    ]


def likely_group(table: Table, taken: set[str]) -> str | None:
    """A column that is named like a person, and has many values of which some recur."""
    people = person_headers(table)
    for header in named_like(table, GROUP_WORDS):
        distinct = len(set(table[header].tolist()))
        is_many = header in people or distinct >= min(10, len(table) / 5)
        if header not in taken and is_many and distinct < len(table):
            return header
    return None


def split_header(table: Table) -> str | None:
    for header in named_like(table, _SPLIT_WORDS):
        if all(fold(text) in PARTS for text in set(table[header].tolist())):
            return header
    return None


def _label_header(table: Table, settings: DataSettings) -> str:
    if settings.label is None and not table.find("label"):
        remedy = f"Set data.label to one of: {', '.join(table.headers[:40])}"
        raise InputError.at(table.place, "no column is named as the label", remedy)
    return table.require(settings.label or "label", "data.label")


def _read_split(table: Table, settings: DataSettings) -> Ints | None:
    header = table.require(settings.split, "data.split") if settings.split else split_header(table)
    if header is None:
        return None
    cells = table[header].tolist()
    if unknown := {text for text in set(cells) if fold(text) not in PARTS}:
        where = np.array([text in unknown for text in cells])
        raise table.error(header, where, "{} is not a split", "Write train, val or test")
    return parts_named(cells)
