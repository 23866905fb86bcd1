import numpy as np
import pytest

from fedaudit.data.hash_index import HashIndex, distinct
from fedaudit.data.phash import NO_HASHES, pack


def around(hashes, distances, rng):
    flips = rng.random((len(hashes), 64)).argsort(axis=1) < np.asarray(distances)[:, None]
    return hashes ^ pack(flips)


@pytest.mark.parametrize("size", [1, 50, 20_000])
@pytest.mark.parametrize("radius", [0, 1, 2, 3, 4, 5, 8, 16])
def test_it_agrees_with_a_scan_on_both_sides_of_the_radius(size, radius):
    rng = np.random.default_rng(radius)
    stored = rng.integers(0, 1 << 64, size, dtype=np.uint64)
    # Half of them crowd around one hash, as those of like images do.
    stored[::2] = around(np.full(len(stored[::2]), stored[0]), [7] * len(stored[::2]), rng)
    sources = rng.choice(stored, 150)
    queries = around(sources, rng.integers(max(radius - 1, 0), radius + 3, 150), rng)
    close = np.bitwise_count(queries[:, None] ^ stored) <= radius
    index = HashIndex(stored, radius)
    assert 0 < close.any(axis=1).sum() < len(queries)
    assert np.array_equal(index.near(queries), close.any(axis=1))
    assert [index.near(lone)[0] for lone in queries[:, None]] == close.any(axis=1).tolist()
    others = close & (stored != sources[:, None])
    assert np.array_equal(index.near(queries, ignoring=sources), others.any(axis=1))


@pytest.mark.parametrize("radius", [0, 4])
def test_an_empty_list_or_no_query(radius):
    some = np.arange(5000, dtype=np.uint64)
    assert not HashIndex(NO_HASHES, radius).near(some).any()
    assert HashIndex(NO_HASHES, radius).near(some[:1]).tolist() == [False]
    assert HashIndex(some, radius).near(NO_HASHES).shape == (0,)


def test_distinct_keeps_the_highest_bit():
    hashes = np.array([2**64 - 1, 0, 2**64 - 1, 2**64 - 2], dtype=np.uint64)
    assert distinct(hashes).tolist() == [0, 2**64 - 2, 2**64 - 1]
