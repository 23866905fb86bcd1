"""A set of 64-bit hashes that tells quickly whether one lies within a Hamming radius of a query.

Two hashes within r bits of each other, cut into m parts, differ in some part by at most r // m
bits. So it is enough to look up the few near values of each part in a table (multi-index hashing:
Norouzi, Punjani and Fleet 2012). At radius 0 that is an ordinary hash table.
"""

from itertools import combinations, pairwise
from math import comb

import numpy as np

from fedaudit.data.phash import BITS, Hashes
from fedaudit.support.arrays import Bools, Ints

_PAIRS_AT_ONCE = 1 << 16
_LOOKUP_COST = 20
"""The cost of one step in a table, in comparisons of a scan."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class HashIndex:
    def __init__(self, hashes: Hashes, radius: int = 0) -> None:
        self._hashes = distinct(hashes)
        self._radius = radius
        parts = _cheapest_split(len(self._hashes), radius)
        edges = [BITS * part // parts for part in range(parts + 1)] if parts else []
        self._tables = [
            _Table(self._hashes, range(low, high), radius // parts) for low, high in pairwise(edges)
        ]

    def near(self, queries: Hashes, ignoring: Hashes | None = None) -> Bools:
        """Tell for each query whether a stored hash other than its `ignoring` is near it."""
        if len(queries) == 1 and not self._radius and ignoring is None:
            # For a lone query, bisection takes fewer calls into NumPy than a table does.
            return self._hashes.searchsorted(queries, "right") > self._hashes.searchsorted(queries)
        found = np.zeros(len(queries), dtype=bool)
        if not self._tables:
            for block in _blocks(np.arange(len(queries)), len(self._hashes)):
                close = np.bitwise_count(queries[block, None] ^ self._hashes) <= self._radius
                if ignoring is not None:
                    close &= ignoring[block, None] != self._hashes
                found[block] = close.any(axis=1)
        for table in self._tables:
            for block in _blocks(np.flatnonzero(~found), table.work_per_query):
                askers, stored = table.candidates(queries[block])
                askers = block[askers]
                close = np.bitwise_count(queries[askers] ^ stored) <= self._radius
                if ignoring is not None:
                    close &= ignoring[askers] != stored
                found[askers[close]] = True
        return found


def distinct(hashes: Hashes) -> Hashes:
    """Return each hash once, in rising order. `np.unique` is far slower on a million."""
    ranked = np.sort(hashes)
    is_new = np.ones(len(ranked), dtype=bool)
    is_new[1:] = ranked[1:] != ranked[:-1]
    return ranked[is_new]


class _Table:
    """The hashes in buckets, by the value of some of their bits."""

    def __init__(self, hashes: Hashes, bits: range, radius: int) -> None:
        self._lowest = np.uint64(bits.start)
        self._mask = np.uint64((1 << len(bits)) - 1)
        self._flips = np.array(
            [
                sum(1 << bit for bit in flipped)
                for count in range(radius + 1)
                for flipped in combinations(range(len(bits)), count)
            ],
            dtype=np.uint64,
        )
        self._bucket_bits = len(hashes).bit_length() + 1
        buckets = self._buckets(self._part(hashes))
        self._hashes = hashes[np.argsort(buckets)]
        sizes = np.bincount(buckets, minlength=1 << self._bucket_bits)
        self._starts = np.concatenate(([0], np.cumsum(sizes))).astype(np.int32)
        # Real hashes crowd together, so allow for the bucket that a typical one is in.
        self.work_per_query = len(self._flips) * int(sizes @ sizes) // len(hashes)

    def candidates(self, queries: Hashes) -> tuple[Ints, Hashes]:
        """Return pairs of a query's position and a stored hash that may be near it."""
        buckets = self._buckets(self._part(queries)[:, None] ^ self._flips).ravel()
        starts = self._starts[buckets]
        sizes = self._starts[buckets + 1] - starts
        probes = np.repeat(np.arange(len(buckets)), sizes)
        rows = np.arange(len(probes)) + (starts + sizes - np.cumsum(sizes))[probes]
        return probes // len(self._flips), self._hashes[rows]

    def _part(self, hashes: Hashes) -> Hashes:
        return (hashes >> self._lowest) & self._mask

    def _buckets(self, parts: Hashes) -> Ints:
        return ((parts * _GOLDEN) >> np.uint64(BITS - self._bucket_bits)).astype(np.intp)


def _cheapest_split(size: int, radius: int) -> int:
    """Return the number of parts that makes a query cheapest, or 0 if a scan is cheaper."""

    def cost(parts: int) -> float:
        if not parts:
            return size / _LOOKUP_COST
        width = BITS // parts
        probes = sum(comb(width, flips) for flips in range(radius // parts + 1))
        return parts * probes * (1 + size / (1 << width))

    return min(range(min(radius + 1, 8) + 1), key=cost)


def _blocks(positions: Ints, pairs_each: int) -> list[Ints]:
    size = max(1, _PAIRS_AT_ONCE // max(pairs_each, 1))
    return [positions[start : start + size] for start in range(0, len(positions), size)]
