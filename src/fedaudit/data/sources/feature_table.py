"""A table with a row for each record and a column for each feature."""

from fedaudit.data.settings import ROLE_KEYS, DataSettings
from fedaudit.data.sources.catalogue import Catalogue
from fedaudit.data.tables.columns import read_features
from fedaudit.data.tables.roles import read_roles
from fedaudit.data.tables.table import Table
from fedaudit.support.errors import collect_into, raise_faults


def read_feature_table(table: Table, settings: DataSettings, notes: list[str]) -> Catalogue:
    faults = list(table.faults)
    with collect_into(faults):
        roles = read_roles(table, settings, notes)
    with collect_into(faults):
        features = read_features(table, settings, notes)
    raise_faults(faults)
    return Catalogue(
        "a table of features",
        features,
        roles.labels,
        roles.groups,
        roles.sites,
        roles.parts,
        tuple(notes),
        ROLE_KEYS,
    )
