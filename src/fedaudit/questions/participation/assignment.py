"""Who holds which records in a trial."""

from collections.abc import Sequence

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import Partition, PartitionSettings
from fedaudit.data.units import Units
from fedaudit.support.arrays import Ints

_SPARE = -1


class ClientAssignment:
    """Draws the clients of a partition anew, so that each keeps its character and not its records.

    Records, or whole groups, are of kinds: classes where the partition is skewed, and real sites
    where it has them. A client always gets as many of each kind. Real sites are never redrawn.
    """

    def __init__(self, dataset: Dataset, settings: PartitionSettings, partition: Partition) -> None:
        held = (partition.spare, *partition.records)
        self._records = np.concatenate(held)
        self._units = Units.of(self._records, dataset.groups)
        holders = np.repeat(np.arange(len(held)), [len(records) for records in held])
        self._owners = self._units.commonest(holders) + _SPARE
        self.real_sites = settings.partition == "site"
        traits = dataset.sites if self.real_sites else dataset.labels
        if traits is None or settings.partition == "iid":
            traits = np.zeros(len(dataset), dtype=np.int64)
        self._kinds = self._units.commonest(traits[self._records].astype(np.int64))
        counts = np.zeros((len(held), int(self._kinds.max()) + 1), dtype=np.int64)
        np.add.at(counts, (self._owners - _SPARE, self._kinds), 1)
        self._spare, self._mixes = counts[0], counts[1:]

    def has_stand_in(self, target: int) -> bool:
        return bool(self._stand_in_mixes(target))

    def draw(self, rng: np.random.Generator, stand_in_for: int | None = None) -> list[Ints]:
        """Draw each client's records. With the same `rng`, a stand-in changes nobody else's."""
        owners = self._owners.copy()
        if not self.real_sites:
            for kind in range(len(self._spare)):
                alike = self._kinds == kind
                owners[alike] = rng.permutation(owners[alike])
        if stand_in_for is not None:
            chosen = self._stand_in(owners, self._stand_in_mixes(stand_in_for), rng)
            owners[owners == stand_in_for] = _SPARE
            owners[chosen] = stand_in_for
        holders = owners[self._units.of_record]
        ends = np.cumsum(np.bincount(holders - _SPARE))[:-1]
        return np.split(self._records[np.argsort(holders, kind="stable")], ends)[1:]

    def _stand_in(self, owners: Ints, mixes: Sequence[Ints], rng: np.random.Generator) -> Ints:
        mix = mixes[int(rng.integers(len(mixes)))]
        spare = (np.flatnonzero((owners == _SPARE) & (self._kinds == k)) for k in range(len(mix)))
        return np.concatenate(
            [rng.permutation(units)[:due] for units, due in zip(spare, mix, strict=True)]
        )

    def _stand_in_mixes(self, target: int) -> list[Ints]:
        """Return the other clients' class mixes at the target's size, if spare records allow."""
        size = self._mixes[target].sum()
        others = np.delete(self._mixes, target, axis=0)
        ends = np.round(others.cumsum(axis=1) * size / others.sum(axis=1, keepdims=True))
        mixes = np.diff(ends.astype(np.int64), axis=1, prepend=0)
        return [mix for mix in mixes if (mix <= self._spare).all()]
