"""The records in question and their holders. A random mask decides which are trained on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedaudit.data.copies import has_copies, units_with_copies
from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import Partition
from fedaudit.data.units import Units
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Bools, Ints


@dataclass(frozen=True, eq=False)
class CandidateSet:
    rows: Ints
    """The candidates, as indices into the data set."""
    labels: Ints
    holders: Ints
    units: Ints
    """Numbered from 0. The candidates of one unit share a coin."""
    always: tuple[Ints, ...]
    """Each client's records that no coin decides."""

    @classmethod
    def draw(
        cls, dataset: Dataset, partition: Partition, count: int | None, rng: np.random.Generator
    ) -> Self:
        """Draw `count` candidates, to the nearest whole group, or take all records if None."""
        rows = np.concatenate(partition.records)
        holders = np.repeat(np.arange(len(partition.records)), list(map(len, partition.records)))
        units = Units.of(
            rows, units_with_copies(dataset) if has_copies(dataset) else dataset.groups
        )
        order = rng.permutation(len(units))
        middles = np.cumsum(units.sizes[order]) - units.sizes[order] / 2
        chosen = np.isin(units.of_record, order[middles < (len(rows) if count is None else count)])
        always = tuple(rows[~chosen & (holders == at)] for at in range(len(partition.records)))
        numbers = np.unique(units.of_record[chosen], return_inverse=True)[1]
        return cls(rows[chosen], dataset.labels[rows[chosen]], holders[chosen], numbers, always)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def unit_count(self) -> int:
        return int(self.units.max(initial=-1)) + 1

    def draw_mask(self, rng: np.random.Generator) -> Bools:
        """Toss a fair coin for each unit, independently of all others."""
        return (rng.random(self.unit_count) < 0.5)[self.units]

    def candidates(self, dataset: Dataset) -> Records:
        return Records.of(dataset, self.rows, self.labels)

    def clients(self, dataset: Dataset, mask: Bools) -> list[Records]:
        """Return what each client trains on."""
        clients = []
        for client, fixed in enumerate(self.always):
            chosen = mask & (self.holders == client)
            rows = np.concatenate([fixed, self.rows[chosen]])
            labels = np.concatenate([dataset.labels[fixed], self.labels[chosen]])
            clients.append(Records.of(dataset, rows, labels))
        return clients
