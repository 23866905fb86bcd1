"""Finding a person whose records the spec leaves in no group, or in several."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from fedaudit.data.naming import Named, fold, id_key
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.clusters import NO_IDS, likely_person
from fedaudit.data.tables.headers import (
    FEW_VALUES,
    ID_ENDINGS,
    LEAST_PEOPLE,
    distinct,
    header_words,
    likely_group,
    names_a_thing,
    names_person,
    person_headers,
    rounded_ids,
)
from fedaudit.data.tables.table import TEXT, Table, header_key
from fedaudit.support.arrays import Ints

# Each of these is one person's, so where its id recurs the person does.
_ONE_PERSONS = re.compile(
    r"(record|member|individual|account|case|scan|lesion|hadm|admission|encounter|.*stay)?u{0,2}id"
)
_MAY_NAME_KINDS = ("patient", "subject", "person", "customer", "user")


def parted_message(sharing: str, key: str, value: str) -> str:
    """Return the message on records that are one person's, with the key that joins them."""
    return (
        f"{sharing}, so one person seems to have several, and may leak more than a record does. "
        f"Set data.{key} = {value}."
    )


def people_recur(ids: Iterable[str]) -> bool:
    """Tell whether these are the ids of several people, of whom some have more than one record."""
    known = [id_key(text) for text in ids if fold(text) not in NO_IDS]
    return LEAST_PEOPLE <= len(set(known)) < len(known)


def are_recurring_people(name: str, ids: Sequence[str]) -> bool:
    """Tell whether the values of this name, one for each record, show a person more than once."""
    if names_person(name.removesuffix("s")):
        return people_recur(ids)
    table = Table(name, (name,), np.array(ids, TEXT)[:, None], np.arange(len(ids)))
    return likely_person(table, ()) is not None


def parted_people(
    table: Table,
    settings: DataSettings,
    taken: set[str],
    groups: Named | None,
    sites: Named | None,
    parts: Ints | None,
) -> str:
    """Return a message if a column that is not `taken` shows a person in several units."""
    people = person_headers(table)
    if table.find(settings.group or "") in people:
        return ""
    units = groups.indices if groups else np.arange(len(table))
    at_sites = [sites.indices] if sites else []
    # Each site, file and part may number its rows from 1.
    lists = [*at_sites, *([] if parts is None else [parts])]
    lists += [table.coded(table.origin).indices] if table.origin else []
    scopes = {h: at_sites if settings.local_ids else [] for h in people if not _are_kinds(table, h)}
    named = settings.id and table.find(settings.id)
    for header in () if groups else table.headers:
        is_own = header == named or _ONE_PERSONS.fullmatch(header_key(header))
        if is_own and len(distinct(table, header)) > FEW_VALUES:
            scopes.setdefault(header, lists)
    for header, scope in scopes.items():
        if header in taken or not _spans(table.coded(header), units, scope, groups is None):
            continue
        if rounded_ids(distinct(table, header)):
            return (
                f"A spreadsheet has rounded the ids in the column '{header}', so it no longer "
                "tells people apart. Export it again as text, and name it in data.group."
            )
        return _shared_column(header, groups)
    taken = taken | {table.find(settings.text or "") or ""}
    if not (found := likely_person(table, taken, units if groups else None, lists)):
        return ""
    # A group that cuts across the column stands, unless it is plainly no person.
    is_cut = groups and _spans(groups, table.coded(found).indices, [], may_be_merged=False)
    is_standing = is_cut and not names_a_thing(settings.group or "")
    return "" if is_standing else _shared_column(found, groups)


def _shared_column(header: str, groups: Named | None) -> str:
    sharing = "Records of different groups" if groups else "Records"
    sharing += f" share values in the column '{header}'"
    return parted_message(sharing, "group", f'"{header}"')


def recurring_id_note(table: Table, taken: set[str]) -> list[str]:
    """Point out a recurring id that may be a person's, and may as well be a ward's."""
    ids = (
        header
        for header in table.headers
        if header not in taken
        and "".join(header_words(header)[-1:]) in ID_ENDINGS
        and FEW_VALUES < len(distinct(table, header)) < len(table)
    )
    if not (likely := likely_group(table, taken) or next(ids, None)):
        return []
    return [
        f"Records share values in the column '{likely}'. If it names a person, set "
        f'data.group = "{likely}": otherwise accuracy is flattered and the risk understated.'
    ]


def _are_kinds(table: Table, header: str) -> bool:
    """Tell whether a column such as `subject` holds a few words, such as `history` and `law`."""
    values = set(map(fold, distinct(table, header))) - NO_IDS
    are_words = len(values) <= FEW_VALUES and all(re.fullmatch(r"\D{3,}", own) for own in values)
    return are_words and header_key(header) in _MAY_NAME_KINDS


def _spans(ids: Named, units: Ints, scope: Sequence[Ints], may_be_merged: bool) -> bool:
    """Tell whether some id is in several units, among rows that agree in all of `scope`."""
    keys: dict[str, int] = {}
    people = np.array([keys.setdefault(id_key(text), len(keys)) for text in ids.names])[ids.indices]
    # Merged cells give a person's id in the first row alone, so many blanks recur like an id.
    is_merged = may_be_merged and "" in keys and (people == keys[""]).mean() > 1 / 4
    is_known = np.array([fold(text) not in NO_IDS for text in ids.names])[ids.indices]
    for own in scope:
        people = np.unique(people * (own.max() + 1) + own, return_inverse=True)[1]
    pairs = (people * (units.max() + 1) + units)[is_known]
    return bool(is_merged) or len(np.unique(pairs)) > len(np.unique(people[is_known]))
