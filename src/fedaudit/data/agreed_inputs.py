"""Making an inputs file from a source, and keeping its records out of training wherever they are.

The file depends on the records that it was made from. If any of them were trained on, it would
have shaped every other record's inputs, and no ε would hold for it.
"""

import hashlib
from collections import Counter
from dataclasses import replace

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.naming import id_key, plural
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.catalogue import TEST, TRAINING, Catalogue
from fedaudit.data.tables.features import TableFeatures
from fedaudit.data.tables.inputs_file import (
    InputsFile,
    TargetScale,
    personal_checksums,
    row_checksums,
)
from fedaudit.support.arrays import Bools
from fedaudit.support.errors import InputError

_FEWEST_HELD_OUT = 20


def table_features(catalogue: Catalogue) -> TableFeatures:
    """Return the source's columns, or raise `InputError` if the model is given none."""
    for features in (catalogue.features, *catalogue.extra_features):
        if isinstance(features, TableFeatures):
            return features
    cause = f"it is {catalogue.layout}, and an inputs file is for the columns of a table"
    raise InputError.at("data.source", cause, "Give each site the same [data] table instead")


def make_inputs_file(
    catalogue: Catalogue,
    dataset: Dataset,
    settings: DataSettings,
    target_scale: TargetScale | None = None,
    *,
    all_records: bool = False,
) -> InputsFile:
    """Return the inputs file of an open source.

    Args:
        catalogue: The source.
        dataset: Its records, as they are loaded for a proof.
        settings: The `[data]` table.
        target_scale: How the task scales its targets.
        all_records: Whether each category of the training records gets an input too.
    """
    assert dataset.positions is not None
    rows, is_test = np.array(dataset.positions), np.isin(np.arange(len(dataset)), dataset.test)
    table = table_features(catalogue).fit(rows, is_test, None if all_records else dataset.units)
    checksums = row_checksums(table, rows)
    holders = Counter(checksum for checksum, _ in set(zip(checksums, dataset.units, strict=True)))
    personal = catalogue.group_names and personal_checksums(checksums, catalogue.group_names, rows)
    # A row that several people have identifies nobody, and would hold strangers out at a site.
    fitted = {
        checksums[row] if holders[checksums[row]] == 1 else personal[row] if personal else ""
        for row in dataset.test.tolist()
    }
    are_named = catalogue.targets is None or catalogue.targets.are_found or settings.classes
    return InputsFile(
        columns=table.encoding.columns,
        from_protected_records=all_records or bool(dataset.fitted_on_training),
        decided_by_protected=dataset.fitted_on_training,
        missing=tuple(settings.missing),
        classes=(dataset.target_names or dataset.class_names) if are_named else (),
        target_scale=target_scale,
        fitted_records=" ".join(sorted(fitted - {""})),
    )


def with_fitted_held_out(catalogue: Catalogue, inputs: InputsFile, fraction: float) -> Catalogue:
    """Return the source with a split in which the inputs file's own records are held out.

    A source with no split holds out those records. Where they are few, it holds out a `fraction`
    of the others too, by a hash of their group's id or of their row. No protected record then has
    a say in another's part, and a site that trains now and audits later finds the same split.
    """
    agreed, rows = table_features(catalogue).agreed, np.arange(len(catalogue))
    assert agreed is not None
    checksums, known = row_checksums(agreed, rows), set(inputs.fitted_records.split())
    is_fitted = np.array([checksum in known for checksum in checksums])
    if groups := catalogue.group_names:
        is_fitted |= [own in known for own in personal_checksums(checksums, groups, rows)]
        keys = list(map(id_key, groups.names))
        checksums = [keys[group] for group in groups.indices.tolist()]
    if catalogue.groups is not None:
        is_fitted = np.isin(catalogue.groups, catalogue.groups[is_fitted])
    notes = catalogue.notes
    if catalogue.is_test is None or catalogue.parts is None:
        is_drawn = _drawn(checksums, fraction) & _has_few(catalogue, is_fitted)
        parts = np.where(is_fitted | is_drawn, TEST, TRAINING)
    else:
        parts = np.where(is_fitted, catalogue.parts.max(), catalogue.parts)
        if moved := int((parts != catalogue.parts).sum()):
            notes += (
                f"{plural(moved, 'record')} of people from whom the inputs file was made: held "
                "out, although the source's split has them for training. An ε requires that.",
            )
    if parts.min() == parts.max():
        cause = "under data.inputs, it is left with no training records, or with none held out"
        raise InputError.at("data.source", cause, "Add records, or make the inputs from others")
    return replace(catalogue, parts=parts, notes=notes)


def _has_few(catalogue: Catalogue, is_held_out: Bools) -> Bools:
    """Tell for each record whether its site holds out too few people for an audit."""
    units = np.arange(len(catalogue)) if catalogue.groups is None else catalogue.groups
    sites = catalogue.sites.indices if catalogue.sites else np.zeros_like(units)
    people = np.unique([sites[is_held_out], units[is_held_out]], axis=1)
    has_few: Bools = np.bincount(people[0], minlength=sites.max() + 1)[sites] < _FEWEST_HELD_OUT
    return has_few


def _drawn(names: list[str], fraction: float) -> Bools:
    draws = {
        name: int.from_bytes(hashlib.sha256(f"held out {name}".encode()).digest()[:4]) / 2**32
        for name in set(names)
    }
    return np.array([draws[name] < fraction for name in names])
