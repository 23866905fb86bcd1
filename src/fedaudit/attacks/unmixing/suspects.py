"""The records that an attacker regresses on, and the coins of its own replays."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import numpy as np

from fedaudit.attacks.views import Roster
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Bools, Ints
from fedaudit.support.seeding import stream

_ENOUGH_RECORDS = 512
"""For one client's replays, and to learn what its gradients are like."""


@dataclass(frozen=True, eq=False)
class Suspects:
    """The records that some clients may have trained on."""

    records: Records
    holders: Ints
    coins: Bools
    """(2, records): those that each of the attacker's two replays trains on."""
    units: Ints
    """The records of a unit are trained on together or not at all, and get one score."""
    ranks: Ints
    """Records of near ranks are solved for together. Those below 0 only fill the replays."""


def units_of(records: Records) -> Ints:
    """Return each record's group, numbered from 0, or else a number of its own."""
    if records.groups is None:
        return np.arange(len(records))
    return np.unique(records.groups, return_inverse=True)[1]


def sample_of(records: Records, most: int) -> Bools:
    """Return a fixed random choice of whole units, with about so many records at most."""
    units = np.unique(records.rows if records.groups is None else records.groups, False, True)[1]
    sizes = np.bincount(units)
    order = stream(0, "asked").permutation(len(sizes))
    return np.isin(units, order[np.cumsum(sizes[order]) - sizes[order] < most])


def ranks_of(records: Records, units: Ints) -> Ints:
    """Return ranks that put a unit's records side by side, and then the units of one class."""
    _, first, numbers = np.unique(units, return_index=True, return_inverse=True)
    return np.asarray(records.labels[first][numbers] * len(first) + numbers)


def opposite_coins(units: Ints) -> Bools:
    """Return the coins of two replays, which between them train on each unit once."""
    count = int(units.max(initial=-1)) + 1
    heads = (stream(0, "replay coins").permutation(count) % 2 == 0)[units]
    return np.array([heads, ~heads])


def candidates_of(
    roster: Roster, holders: Collection[int], population: Records
) -> tuple[Suspects, Ints]:
    """Return these holders' candidates as suspects, and their places in the roster.

    Records of the population come after them, and stand in for those that no coin decides. A
    holder's part is the same whoever else is chosen, so its replays can be shared.
    """
    spare = cache(lambda: population.take(~np.isin(population.rows, roster.candidates.rows)))
    places = np.flatnonzero(np.isin(roster.holders, list(holders)))
    own = roster.candidates.take(places)
    parts, held, units = [own], [roster.holders[places]], units_of(own)
    coins = np.zeros((2, len(places)), np.bool_)
    further = []
    for holder in np.unique(held[0]).tolist():
        count = int((is_own := held[0] == holder).sum())
        coins[:, is_own] = opposite_coins(np.unique(units[is_own], return_inverse=True)[1])
        if (wanted := min(2 * (roster.sizes[holder] - count), _ENOUGH_RECORDS - count)) <= 0:
            continue
        order = stream(0, "stand-ins", holder).permutation(len(spare()))
        parts.append(spare().take(order[:wanted]))
        held.append(np.full(len(parts[-1]), holder))
        further.append(opposite_coins(np.arange(len(parts[-1]))))
    added = sum(map(len, parts[1:]))
    suspects = Suspects(
        Records.joined(parts),
        np.concatenate(held),
        np.hstack([coins, *further]),
        np.append(units, len(units) + np.arange(added)),
        np.append(ranks_of(own, units), np.full(added, -1)),
    )
    return suspects, places
