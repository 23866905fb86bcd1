"""Every version of the records in question, each with another value in the hidden column."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedaudit.attacks.unmixing.suspects import Suspects, sample_of
from fedaudit.data.store import digest_of
from fedaudit.data.versions import HiddenColumn
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.seeding import stream

MOST_COPIED_BYTES = 2**28
_AGREEMENT = 0.9
"""A column belongs to the person if so many of a group's further records repeat its value."""


@dataclass(frozen=True, eq=False)
class ColumnVersions:
    """What an attacker is told of a hidden column: its possible values, and no record's own."""

    name: str
    column: HiddenColumn
    most_asked: int
    shares: Floats
    """How common each value is."""
    is_per_group: bool
    """Whether a group's records have one value, as with a patient's sex."""

    @classmethod
    def of(cls, name: str, column: HiddenColumn, most_asked: int) -> "ColumnVersions":
        truth, groups = column.truth, column.dataset.groups
        counts = np.bincount(truth[truth >= 0], minlength=column.count)
        is_per_group = False
        if groups is not None:
            _, first, numbers = np.unique(groups, return_index=True, return_inverse=True)
            further = len(groups) - len(first)
            differing = np.count_nonzero(truth != truth[first][numbers])
            is_per_group = bool(differing < (1 - _AGREEMENT) * further)
        blind = replace(column, truth=truth[:0])
        return cls(name, blind, most_asked, counts / counts.sum(), is_per_group)

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.column.dataset.fingerprint, self.name, self.most_asked)

    @property
    def shares_records(self) -> bool:
        """Whether the versions differ in their class alone, so that no input has to be copied."""
        return self.column.inputs is None and self.column.dataset.targets is None

    @property
    def record_bytes(self) -> int:
        dataset = self.column.dataset
        return int(
            dataset.features_of(np.arange(1)).nbytes + dataset.targets_of(np.arange(1)).nbytes
        )

    def asked(self, candidates: Records) -> Bools:
        """Return which of all the candidates are asked about."""
        return sample_of(candidates, self.most_asked)

    def records(self, records: Records, versions: Ints) -> Records:
        """Return each record as this version of it, or unchanged where the version is -1."""
        column, dataset, is_changed = self.column, self.column.dataset, versions >= 0
        if self.shares_records and column.targets:
            labels = np.where(is_changed, column.targets[1][versions], records.labels)
            return replace(records, labels=labels)
        features, targets = np.array(dataset.features[records.rows]), np.array(records.targets())
        if column.inputs:
            features[is_changed, column.inputs[0]] = column.inputs[1][versions[is_changed]]
        if column.targets:
            place, values = column.targets
            targets[is_changed if place is None else (is_changed, place)] = values[
                versions[is_changed]
            ]
        extra = tuple(source[records.rows] for source in records.extra_sources)
        own = None if dataset.targets is None else targets
        labels = targets if own is None else np.zeros(len(records), np.int64)
        return Records(features, np.arange(len(records)), labels, records.groups, own, extra)

    def suspects(self, known: Suspects, is_asked: Bools) -> tuple[Suspects, Ints]:
        """Replace each asked suspect by all its versions, and give each version's original.

        Args:
            known: The records as they are.
            is_asked: Those of them whose value is hidden.
        """
        count, dataset = self.column.count, self.column.dataset
        copies = np.where(is_asked, count, 1)
        if not self.shares_records:
            copies[np.flatnonzero(~is_asked)[MOST_COPIED_BYTES // self.record_bytes :]] = 0
        originals = np.repeat(np.arange(len(copies)), copies)
        versions = np.arange(len(originals)) - np.searchsorted(originals, originals)
        versions[~is_asked[originals]] = -1
        records = known.records.take(originals)
        # A replay trains on a version of the attacker's own choosing.
        owners = dataset.units[records.rows] if self.is_per_group else records.rows
        chosen = stream(0, "replayed versions").choice(count, len(dataset), p=self.shares)[owners]
        is_tied = (versions < 0) | self.is_per_group
        units = np.where(is_tied, known.units[originals], len(copies) + originals)
        # The usual ranks follow the class, which may be what is hidden.
        ranks = np.where(self.column.targets is None, known.ranks, known.units)[originals]
        suspects = Suspects(
            self.records(records, versions),
            known.holders[originals],
            known.coins[:, originals] & ((versions < 0) | (versions == chosen)),
            units * (count + 1) + versions + 1,
            np.where(known.ranks[originals] < 0, -1, ranks),
        )
        return suspects, originals
