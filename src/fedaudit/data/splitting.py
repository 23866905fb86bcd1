"""Sampling and the train/test split, stratified by class and site, with groups kept whole."""

from dataclasses import dataclass

import numpy as np

from fedaudit.data.naming import plural
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.catalogue import Catalogue
from fedaudit.data.units import Units
from fedaudit.support.arrays import Bools, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import stream


@dataclass(frozen=True)
class Selection:
    records: Ints
    """Positions in the catalogue, rising."""
    is_test: Bools
    """For each of `records`."""


def select(catalogue: Catalogue, settings: DataSettings, seed: int, notes: list[str]) -> Selection:
    records: Ints = np.arange(len(catalogue))
    is_test = _own_split(catalogue, notes)
    if settings.limit is not None and settings.limit < len(records):
        rng = stream(seed, "data", "limit")
        records = _sample(catalogue, is_test, settings.limit, rng)
    if is_test is None:
        rng = stream(seed, "data", "split")
        return Selection(records, _hold_out(catalogue, records, settings.test_fraction, rng))
    is_set = settings.test_fraction != DataSettings.model_fields["test_fraction"].default
    if is_set and not settings.inputs:
        notes.append("The source has a test split of its own, so data.test_fraction is not used.")
    return Selection(records, is_test[records])


def _own_split(catalogue: Catalogue, notes: list[str]) -> Bools | None:
    """Return the source's own split with no group on both sides, or None if it has none."""
    is_test, groups = catalogue.is_test, catalogue.groups
    if is_test is None:
        return None
    if catalogue.is_validation is not None:
        notes.append("The source's validation records are counted among its training records.")
    if groups is None:
        return is_test
    is_cut = is_test & np.isin(groups, groups[~is_test])
    if not is_cut.any():
        return is_test
    found = (
        f"The source's own split puts {plural(len(np.unique(groups[is_cut])), 'group')} in both "
        "the training and the test records, which flatters accuracy"
    )
    if is_cut.sum() > is_test.sum() / 2:
        notes.append(f"{found}. The records were split afresh, by group.")
        return None
    notes.append(f"{found}. Their {plural(int(is_cut.sum()), 'test record')} moved to training.")
    return is_test & ~is_cut


def _sample(
    catalogue: Catalogue, is_test: Bools | None, limit: int, rng: np.random.Generator
) -> Ints:
    if is_test is None:
        return _sample_part(catalogue, np.arange(len(catalogue)), limit, limit, rng)
    share = min(max(round(limit * float(is_test.mean())), 1), limit - 1)
    test = _sample_part(catalogue, np.flatnonzero(is_test), share, limit - 1, rng)
    room = limit - len(test)
    train = _sample_part(catalogue, np.flatnonzero(~is_test), room, room, rng)
    return np.sort(np.concatenate([train, test]))


def _sample_part(
    catalogue: Catalogue, records: Ints, aim: int, most: int, rng: np.random.Generator
) -> Ints:
    """Draw up to `aim` of the records, or one unit of up to `most` if none is that small."""
    units = Units.of(records, catalogue.groups)
    order, is_first = _stratified_order(catalogue, records, units, rng)
    order = order[np.argsort(~is_first, kind="stable")]
    is_taken = np.zeros(len(units), dtype=bool)
    room = max(aim, min(int(units.sizes.min()), most))
    for unit, size in zip(order.tolist(), units.sizes[order].tolist(), strict=True):
        if size <= room:
            is_taken[unit] = True
            room -= size
    if not is_taken.any():
        cause = f"it leaves no room for a whole group, of {units.sizes.min():,} records or more"
        raise InputError.at("data.limit", cause, "Raise it")
    return records[is_taken[units.of_record]]


def _hold_out(
    catalogue: Catalogue, records: Ints, fraction: float, rng: np.random.Generator
) -> Bools:
    units = Units.of(records, catalogue.groups)
    if len(units) < 2:
        unit = "record" if catalogue.groups is None else "group"
        raise InputError.at(
            "data",
            f"one {unit} cannot be split into training and test records",
            "Use more records, and check data.limit and data.group",
        )
    order, is_first = _stratified_order(catalogue, records, units, rng)
    # Holding out from the far end leaves every class and site a unit to train on.
    order = order[np.argsort(~is_first, kind="stable")][::-1]
    middles = np.cumsum(units.sizes[order]) - units.sizes[order] / 2
    count = np.clip(np.searchsorted(middles, fraction * len(records)), 1, len(units) - 1)
    return np.isin(units.of_record, order[:count])


def _stratified_order(
    catalogue: Catalogue, records: Ints, units: Units, rng: np.random.Generator
) -> tuple[Ints, Bools]:
    """Shuffle the units so that every run of them has the overall mix of classes and sites.

    Also returns whether each unit in that order is the first of its class or of its site.
    """
    labels = units.commonest(catalogue.labels.indices[records])
    sites = np.zeros_like(labels)
    if catalogue.sites is not None:
        sites = units.commonest(catalogue.sites.indices[records])
    _, strata = np.unique(sites * (labels.max() + 1) + labels, return_inverse=True)
    queue = np.lexsort((rng.random(len(units)), strata))
    stratum, sizes = strata[queue], units.sizes[queue]
    totals = np.bincount(stratum, sizes)
    ends = np.cumsum(sizes) - (np.cumsum(totals) - totals)[stratum]
    positions = (ends - sizes * rng.random(len(totals))[stratum]) / totals[stratum]
    order = queue[np.argsort(positions, kind="stable")]
    is_first = np.zeros(len(units), dtype=bool)
    for values in (labels, sites):
        is_first[np.unique(values[order], return_index=True)[1]] = True
    return order, is_first
