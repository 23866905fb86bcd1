"""Tables with a row for each record: one file, or the like files of a folder or an archive."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from fedaudit.data.dataset import TargetKind
from fedaudit.data.limits import MAX_TABLES, check_cells
from fedaudit.data.naming import fold, listing, plural
from fedaudit.data.settings import LABEL_GAP_KEYS, ROLE_KEYS, DataSettings
from fedaudit.data.sources.catalogue import Catalogue, Features
from fedaudit.data.sources.tree import Tree
from fedaudit.data.tables.features import TableFeatures, read_features
from fedaudit.data.tables.inputs_file import InputsFile, read_agreed_features
from fedaudit.data.tables.reading import TABLE_SUFFIXES, read_table
from fedaudit.data.tables.roles import read_roles, wanted_columns
from fedaudit.data.tables.table import TEXT, NoHeaderError, Table, count_wanted
from fedaudit.data.tables.text_column import read_text_column
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults, suggest

# These names say little, so they count only where no file has a table's own extension.
_PLAIN_TEXT = re.compile(r"(?!.*(readme|licen[cs]e)).*\.(data?|txt)(\.gz)?")


class SeveralTablesError(InputError):
    """Tables with different columns, none of which the spec singles out."""

    main: str | None = None
    """The file of the records, where the others are plainly lists of codes."""


def read_feature_table(
    table: Table,
    settings: DataSettings,
    notes: list[str],
    reads: TargetKind = "class",
    inputs: InputsFile | None = None,
) -> Catalogue:
    """Read a table's roles and its text or its features, and raise all their faults at once."""
    faults = list(table.faults)
    with collect_into(faults):
        roles = read_roles(table, settings, notes, reads=reads)
    with collect_into(faults):
        if settings.text or reads == "tokens":
            features: Features = read_text_column(table, settings, notes)
        else:
            features = read_columns(table, settings, inputs, notes)
    raise_faults(faults)
    return Catalogue(
        "a table of features" if isinstance(features, TableFeatures) else "a table of texts",
        features,
        roles.labels,
        roles.groups.indices if roles.groups else None,
        roles.sites,
        roles.parts,
        tuple(notes),
        ROLE_KEYS | LABEL_GAP_KEYS,
        targets=roles.targets,
        ids=roles.ids,
        group_names=roles.groups,
        rows=roles.rows,
        parted_people=roles.parted_people,
        other_task=roles.other_task,
    )


def read_columns(
    table: Table, settings: DataSettings, inputs: InputsFile | None, notes: list[str]
) -> TableFeatures:
    """Read the columns that the inputs file names, or else those that the spec chooses."""
    if inputs:
        return read_agreed_features(table, settings, inputs, notes)
    return read_features(table, settings, notes)


def table_names(
    tree: Tree, names: list[str], settings: DataSettings, *, plain_text: bool
) -> list[str]:
    """Return the files among these that may be tables, or the one that `data.table` names."""
    tables = [name for name in names if name.lower().removesuffix(".gz").endswith(TABLE_SUFFIXES)]
    if plain_text and not tables:
        tables = [name for name in names if _PLAIN_TEXT.fullmatch(name.lower())]
    if settings.table is None:
        return tables
    path = fold(settings.table.replace("\\", "/"))
    found = [name for name in names if fold(name) == path]
    if found := found or [name for name in names if fold(name).endswith(f"/{path}")]:
        return found
    raise InputError.at(tree.path, f"it holds no table '{settings.table}'", suggest(path, tables))


def open_table(tree: Tree, name: str, settings: DataSettings) -> Table:
    wanted = [*wanted_columns(settings), *filter(None, [settings.text])]
    return read_table(tree.read(name), tree.place(name), wanted, settings)


def open_tables(tree: Tree, names: list[str], settings: DataSettings) -> Table:
    """Return the records in these files, as one table.

    Files with the same columns are joined. Of others, those with the spec's columns are taken.
    """
    if len(names) == 1:
        return open_table(tree, names[0], settings)
    if len(names) > MAX_TABLES:
        cause = f"it holds {len(names):,} tables, and the limit is {MAX_TABLES:,}"
        raise InputError.at(
            tree.path, cause, "Join them, with a column that says whose each row is"
        )
    tables = _open_each(tree, names, settings)
    alike: dict[frozenset[str], list[str]] = defaultdict(list)
    for name in names:
        alike[frozenset(map(fold, tables[name].headers))].append(name)
    inputs = settings.features or filter(None, [settings.text])
    wanted = [*wanted_columns(settings), *inputs]
    ranks = {columns: count_wanted(list(columns), wanted) for columns in alike}
    best = max(alike, key=ranks.__getitem__)
    # A table that has most of those columns may be a site's, with one of them misspelt.
    rivals = [own for own in alike if ranks[own] == ranks[best] or len(own & best) * 2 > len(best)]
    if len(rivals) > 1:
        raise _several(tree, tables, list(alike))
    chosen = {name: tables[name] for name in alike[best]}
    table = _joined(str(tree.path), chosen) if len(chosen) > 1 else tables[alike[best][0]]
    if others := len(names) - len(chosen):
        note = f"{plural(others, 'table')} with other columns: not read."
        table = replace(table, notes=(*table.notes, note))
    return table


def _open_each(tree: Tree, names: list[str], settings: DataSettings) -> dict[str, Table]:
    """Read each table. One with no header takes that of the others, if they agree."""
    tables: dict[str, Table] = {}
    headless: dict[str, NoHeaderError] = {}
    for name in names:
        try:
            tables[name] = open_table(tree, name, settings)
        except NoHeaderError as error:
            headless[name] = error
        except InputError as error:  # It may be a site's, so it is not passed over.
            beside = Fault(
                str(tree.path),
                "one of its tables cannot be read",
                "Mend it, or name the one to read in data.table",
            )
            raise InputError(*error.faults, beside) from None
        check_cells(tree.path, sum(table.cells.size for table in tables.values()))
    headers = {table.headers for table in tables.values()}
    if headless and len(headers) != 1:
        raise next(iter(headless.values()))
    note = f"{plural(len(headless), 'table')} with no header took the column names of the rest."
    for name in headless:
        table = open_table(tree, name, settings.model_copy(update={"columns": list(min(headers))}))
        tables[name] = replace(table, notes=(*table.notes, note))
        check_cells(tree.path, sum(table.cells.size for table in tables.values()))
    return tables


def _several(tree: Tree, tables: dict[str, Table], kinds: list[frozenset[str]]) -> InputError:
    differing = sorted(frozenset.union(*kinds) - frozenset.intersection(*kinds))
    error = SeveralTablesError.at(
        tree.path,
        f"it holds several tables, {listing(list(tables))}, and not all of them have the "
        f"columns {listing(differing, 4)}",
        "Name the one to read in data.table, or give them all the same columns",
    )
    *others, largest = sorted(tables, key=lambda name: tables[name].cells.size)
    if all(len(tables[name].headers) * 2 < len(tables[largest].headers) for name in others):
        error.main = largest
    return error


def _joined(place: str, tables: dict[str, Table]) -> Table:
    first = next(iter(tables.values()))
    origin = "table"
    while first.find(origin):
        origin = f"source {origin}"
    blocks = []
    for name, table in tables.items():
        position = {fold(header): index for index, header in enumerate(table.headers)}
        cells = table.cells[:, [position[fold(header)] for header in first.headers]]
        blocks.append(np.hstack([np.full((len(table), 1), name, dtype=TEXT), cells]))
    return Table(
        place,
        (origin, *first.headers),
        np.concatenate(blocks),
        np.concatenate([table.rows for table in tables.values()]),
        any(table.has_semicolons for table in tables.values()),
        tuple(dict.fromkeys(note for table in tables.values() for note in table.notes)),
        tuple(fault for table in tables.values() for fault in table.faults),
        origin,
    )
