"""Partitioning the training records among clients, with groups kept whole."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedaudit.data.copies import has_copies, units_with_copies
from fedaudit.data.dataset import Dataset
from fedaudit.data.naming import listing, plural
from fedaudit.data.units import Units
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.errors import Fault, InputError, raise_faults
from fedaudit.support.settings import Count, RecordCount, Settings

_UNASSIGNED = -1


class PartitionSettings(Settings):
    """How the training records are partitioned among clients."""

    clients: Count = 4
    """The number of clients. `counts` or the sites decide it, where they are used."""
    records_per_client: RecordCount | None = None
    """Each client's records, to the nearest whole group; for a site, the most. By default, all."""
    partition: Literal["iid", "dirichlet", "table", "site"] = "iid"
    """At random, with skewed classes, by a table of counts, or by the records' real sites."""
    alpha: Annotated[float, Field(ge=1e-6, le=1e12)] = 0.5
    """The concentration of the `dirichlet` partition: the smaller, the more skewed."""
    counts: list[list[Annotated[int, Field(ge=0, le=10**12)]]] | None = None
    """For the `table` partition: a row for each client, and a column for each class."""

    @model_validator(mode="before")
    @classmethod
    def _clients_from_counts(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(rows := values.get("counts"), list) and rows:
            return {"clients": len(rows), **values}
        return values

    @model_validator(mode="after")
    def _counts_fit(self) -> Self:
        if self.partition != "table":
            if self.counts is not None:
                raise ValueError(
                    'counts is set but not used. Set partition = "table", or remove it'
                )
            return self
        if not self.counts:
            raise ValueError(
                "counts is missing. Give a row for each client, a column for each class"
            )
        if len(self.counts) != self.clients:
            raise ValueError(
                f"clients is {self.clients}, but counts has {plural(len(self.counts), 'row')}. "
                "Remove clients, or give a row for each"
            )
        if len({len(row) for row in self.counts}) > 1:
            raise ValueError("the rows of counts differ in length. Give a column for each class")
        if not all(map(any, self.counts)):
            raise ValueError("a row of counts holds no record. Give every client at least one")
        if self.records_per_client is not None:
            raise ValueError("counts already sets the clients' sizes. Remove records_per_client")
        return self


@dataclass(frozen=True, eq=False)
class Partition:
    records: tuple[Ints, ...]
    """Each client's records, as indices into the data set, in random order."""
    names: tuple[str, ...]
    spare: Ints
    """The records of the pool that were given to nobody, in random order."""


def client_names(dataset: Dataset, settings: PartitionSettings) -> tuple[str, ...]:
    """Return the names, and so the number, of the clients that `partition` gives."""
    if settings.partition == "site":
        return tuple(dataset.site_names[site] for site in _training_sites(dataset, settings))
    return tuple(f"client {index}" for index in range(settings.clients))


def partition(
    dataset: Dataset,
    settings: PartitionSettings,
    rng: np.random.Generator,
    pool: Ints | None = None,
) -> Partition:
    """Partition `pool`, by default all training records. Every client gets at least one."""
    records = rng.permutation(dataset.train if pool is None else pool)
    # Equal records are one person's, and at several clients they would be trained on several times.
    joins_copies = dataset.groups is None and settings.partition != "site" and has_copies(dataset)
    units = Units.of(records, units_with_copies(dataset) if joins_copies else dataset.groups)
    if settings.partition == "site":
        owners = _by_site(dataset, settings, records, units, rng)
    else:
        _check_enough(settings, units, "record" if dataset.groups is None else "group")
        owners = _by_quota(dataset, settings, records, units, rng)
    names = client_names(dataset, settings)
    holders = owners[units.of_record]
    sizes = np.bincount(holders + 1, minlength=len(names) + 1)
    spare, *held = np.split(records[np.argsort(holders, kind="stable")], np.cumsum(sizes)[:-1])
    if empty := [name for name, own in zip(names, held, strict=True) if not len(own)]:
        raise InputError.at(
            "federation.partition",
            f"no record or whole group is left for {listing(empty)}",
            "Raise data.limit or the counts, or use another partition",
        )
    return Partition(tuple(held), names, spare)


def _check_enough(settings: PartitionSettings, units: Units, unit: str) -> None:
    if len(units) < settings.clients:
        raise InputError.at(
            "federation.clients",
            f"{plural(settings.clients, 'client')} cannot share {plural(len(units), unit)}",
            "Use fewer clients, or more records",
        )
    available, each = int(units.sizes.sum()), settings.records_per_client
    if each is not None and each * settings.clients > available:
        raise InputError.at(
            "federation.records_per_client",
            f"{plural(settings.clients, 'client')} of {each:,} need "
            f"{each * settings.clients:,} training records, and there are {available:,}",
            f"Lower it to {available // settings.clients}, or use fewer clients or more records",
        )


def _by_quota(
    dataset: Dataset,
    settings: PartitionSettings,
    records: Ints,
    units: Units,
    rng: np.random.Generator,
) -> Ints:
    if settings.partition == "iid":
        each = settings.records_per_client or len(records) / settings.clients
        kinds: Ints = np.zeros(len(units), dtype=np.int64)
        quotas: Array = np.full((settings.clients, 1), each)
    else:
        kinds = units.commonest(dataset.labels[records])
        supply = np.bincount(kinds, units.sizes, dataset.num_classes).astype(np.int64)
        if settings.counts is not None:
            quotas = _table_quotas(settings.counts, supply, dataset.class_names)
            return _assign(units, kinds, quotas, rng)
        quotas = _dirichlet_quotas(settings, supply, rng)
    return _fill_empty_clients(_assign(units, kinds, quotas, rng), settings.clients, rng)


def _assign(units: Units, kinds: Ints, quotas: Array, rng: np.random.Generator) -> Ints:
    """Assign units to clients, given each client's (row) quota of each stratum (column).

    A stratum's units are shuffled and cut at the cumulative quotas, at the nearest whole unit.
    """
    owners = np.full(len(units), _UNASSIGNED)
    order = rng.permutation(len(units))
    shuffled_kinds = kinds[order]
    for kind, due in enumerate(quotas.T):
        queue = order[shuffled_kinds == kind]
        middles = np.cumsum(units.sizes[queue]) - units.sizes[queue] / 2
        clients = np.searchsorted(np.cumsum(due), middles)
        owners[queue] = np.where(clients < len(due), clients, _UNASSIGNED)
    return owners


def _fill_empty_clients(owners: Ints, clients: int, rng: np.random.Generator) -> Ints:
    held = np.bincount(owners + 1, minlength=clients + 1)
    for client in np.flatnonzero(held[1:] == 0):
        giver = _UNASSIGNED if held[0] else int(held[1:].argmax())
        owners[rng.choice(np.flatnonzero(owners == giver))] = client
        held[giver + 1] -= 1
    return owners


def _dirichlet_quotas(settings: PartitionSettings, supply: Ints, rng: np.random.Generator) -> Array:
    if settings.records_per_client is None:
        shares = rng.dirichlet(np.full(settings.clients, settings.alpha), size=len(supply))
        return shares.T * supply
    # With sizes fixed, each client draws its own mix of the classes that have records left.
    left = supply.copy()
    quotas = np.zeros((settings.clients, len(supply)), dtype=np.int64)
    for client in rng.permutation(settings.clients):
        while due := settings.records_per_client - quotas[client].sum():
            classes = np.flatnonzero(left)
            mix = rng.dirichlet(settings.alpha * supply[classes] / supply[classes].mean())
            taken = np.minimum(rng.multinomial(due, mix), left[classes])
            quotas[client, classes] += taken
            left[classes] -= taken
    return quotas


def _table_quotas(counts: list[list[int]], supply: Ints, class_names: tuple[str, ...]) -> Array:
    quotas = np.array(counts)
    if quotas.shape[1] != len(class_names):
        raise InputError.at(
            "federation.counts",
            f"it has {plural(quotas.shape[1], 'column')}, for {plural(len(class_names), 'class')}",
            f"Give a column for each of {listing(class_names, 20)}, in that order",
        )
    raise_faults(
        Fault(
            "federation.counts",
            f"it needs {needed:,} training records of class '{name}', and there are {available:,}",
            "Lower that column, or use more records",
        )
        for name, needed, available in zip(class_names, quotas.sum(0), supply, strict=True)
        if needed > available
    )
    return quotas


def _training_sites(dataset: Dataset, settings: PartitionSettings) -> Ints:
    if dataset.sites is None:
        raise InputError.at(
            "federation.partition",
            '"site" needs to know the site of each record',
            "Set data.site to the column that names it",
        )
    sites = np.flatnonzero(np.bincount(dataset.sites[dataset.train]))
    # A spec that was written out in full carries the default, which then says nothing.
    if settings.clients not in (len(sites), PartitionSettings.model_fields["clients"].default):
        raise InputError.at(
            "federation.clients",
            f"it is {settings.clients}, but the records are at {plural(len(sites), 'site')}",
            "Remove it: each site is a client",
        )
    return sites


def _by_site(
    dataset: Dataset,
    settings: PartitionSettings,
    records: Ints,
    units: Units,
    rng: np.random.Generator,
) -> Ints:
    sites = _training_sites(dataset, settings)
    assert dataset.sites is not None
    client_of_site = np.full(len(dataset.site_names), _UNASSIGNED)
    client_of_site[sites] = np.arange(len(sites))
    owners: Ints = client_of_site[units.commonest(dataset.sites[records])]
    if settings.records_per_client is not None:
        for client in range(len(sites)):
            queue = rng.permutation(np.flatnonzero(owners == client))
            is_over = np.cumsum(units.sizes[queue]) > settings.records_per_client
            owners[queue[1:][is_over[1:]]] = _UNASSIGNED
    return owners
