"""The attacker's own records, and the federations that it simulates on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import Partition
from fedaudit.support.arrays import Ints

PROBES_PER_CLASS = 30
STRANGERS_PER_CLASS = 100
FEWEST_SPARE_PER_CLASS = 30


@dataclass(frozen=True, eq=False)
class AttackerRecords:
    """Spare and test records: none of them is trained on by the audited federation."""

    dataset: Dataset
    probe: Ints
    """What it asks the models about. Its own federations do not train on these either."""
    pool: Sequence[Ints]
    """For each class, what it trains on."""
    strangers: Ints
    """The non-members that the forgotten records are compared with."""
    strangers_are_spare: bool
    """Whether they are spare records, and not test records, which may differ for other reasons."""

    @classmethod
    def of(cls, dataset: Dataset, partition: Partition, rng: np.random.Generator) -> Self:
        spare, test = (
            _by_class(dataset, partition.spare),
            _by_class(dataset, rng.permutation(dataset.test)),
        )
        own = [np.concatenate(parts) for parts in zip(spare, test, strict=True)]
        probe, pool = zip(
            *(np.split(rows, [min(PROBES_PER_CLASS, len(rows) // 4)]) for rows in own), strict=True
        )
        enough = min(map(len, spare)) >= FEWEST_SPARE_PER_CLASS
        strangers = [rows[:STRANGERS_PER_CLASS] for rows in (spare if enough else test)]
        return cls(dataset, np.concatenate(probe), pool, np.concatenate(strangers), enough)

    def like(self, clients: Sequence[Ints], rng: np.random.Generator) -> tuple[Ints, ...]:
        """Draw clients with the same class counts. A pool that runs out is used again."""
        labels, groups = self.dataset.labels, self.dataset.units
        counts = np.array([np.bincount(labels[own], minlength=len(self.pool)) for own in clients])
        parts = []
        for rows, wanted in zip(self.pool, counts.T, strict=True):
            # A group's records stay side by side, and so mostly go to one client.
            names, group_of = np.unique(groups[rows], return_inverse=True)
            order = rows[np.argsort(rng.permutation(len(names))[group_of], kind="stable")]
            dealt = np.resize(order, wanted.sum()) if len(rows) else rows
            parts.append(np.split(dealt, wanted.cumsum()[:-1]))
        return tuple(np.concatenate(own) for own in zip(*parts, strict=True))


def _by_class(dataset: Dataset, rows: Ints) -> list[Ints]:
    labels = dataset.labels[rows]
    return [rows[labels == label] for label in range(dataset.num_classes)]
