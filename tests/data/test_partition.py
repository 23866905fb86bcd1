import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from fedaudit.data.partition import PartitionSettings, partition
from fedaudit.support.errors import InputError
from tests.data.samples import labelled


def share(data, seed=0, pool=None, **keys):
    return partition(data, PartitionSettings(**keys), np.random.default_rng(seed), pool)


def class_counts(data, shared):
    return np.array(
        [np.bincount(data.labels[own], minlength=data.num_classes) for own in shared.records]
    )


def test_iid_shares_sorted_records_evenly():
    data = labelled(np.repeat([0, 1], 2001))
    counts = class_counts(data, share(data))
    assert sorted(counts.sum(axis=1)) == [1000, 1000, 1001, 1001]
    np.testing.assert_allclose(counts, 500, atol=50)


@pytest.mark.parametrize("kind", ["iid", "dirichlet"])
def test_records_beyond_the_clients_sizes_are_spare(kind):
    pool = np.arange(100, 200)
    shared = share(labelled(np.arange(200) % 3), pool=pool, partition=kind, records_per_client=20)
    assert list(map(len, shared.records)) == [20] * 4
    assert sorted(np.concatenate([*shared.records, shared.spare])) == pool.tolist()


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_dirichlets_variance(alpha):
    data = labelled(np.repeat(np.arange(400), 200))
    shares = class_counts(data, share(data, partition="dirichlet", alpha=alpha)) / 200
    assert shares.var() == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.15)


@pytest.mark.parametrize("alpha", [1e-6, 0.5, 1e12])
@pytest.mark.parametrize("each", [None, 1])
def test_dirichlet_gives_each_of_20_clients_one_of_30_records(alpha, each):
    keys = {"partition": "dirichlet", "alpha": alpha, "clients": 20, "records_per_client": each}
    assert min(map(len, share(labelled(np.arange(30) % 3), **keys).records)) >= 1


def test_a_table_of_counts_is_met_exactly():
    counts = [[12, 0, 1], [3, 20, 0], [0, 0, 9]]
    data = labelled(np.arange(60) % 3)
    assert class_counts(data, share(data, partition="table", counts=counts)).tolist() == counts


def test_sites_are_the_clients_under_their_names():
    sites = np.arange(30) % 3
    data = labelled(np.arange(30) % 2, sites=sites)
    shared = share(data, partition="site")
    assert shared.names == ("s0", "s1", "s2")
    assert [sites[own].tolist() for own in shared.records] == [[site] * 10 for site in range(3)]
    assert list(map(len, share(data, partition="site", records_per_client=4).records)) == [4] * 3


def test_a_group_at_two_sites_goes_whole_to_the_one_with_most_of_it():
    data = labelled([0, 1, 0, 1], groups=np.array([0, 0, 0, 1]), sites=np.array([1, 0, 1, 0]))
    assert [sorted(own) for own in share(data, partition="site").records] == [[3], [0, 1, 2]]


@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=30),
    kind=st.sampled_from(["iid", "dirichlet", "site"]),
    clients=st.integers(1, 8),
    each=st.none() | st.integers(1, 12),
    seed=st.integers(0, 99),
)
def test_groups_stay_whole_and_nobody_is_left_out_or_it_is_refused(
    sizes, kind, clients, each, seed
):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    labels = np.random.default_rng(seed).integers(0, 3, len(groups))
    data = labelled(labels, groups, groups % clients)
    try:
        shared = share(data, seed, partition=kind, clients=clients, records_per_client=each)
    except InputError:
        assert len(sizes) < clients or (each or 0) * clients > len(groups)
        return
    parts = [*shared.records, shared.spare]
    assert sorted(np.concatenate(parts)) == list(range(len(groups)))
    assert sum(len(set(groups[part])) for part in parts) == len(sizes)
    assert all(map(len, shared.records))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clients": 31, "partition": "dirichlet"}, "31 clients cannot share 30 records"),
        ({"records_per_client": 8}, "Lower it to 7"),
        ({"partition": "table", "counts": [[1, 1]]}, "a column for each of c0, c1, c2"),
        ({"partition": "table", "counts": [[11, 1, 11]]}, "(?s)class 'c0'.*class 'c2'"),
        ({"partition": "site"}, "Set data.site"),
    ],
)
def test_an_impossible_partition_says_what_to_change(keys, message):
    with pytest.raises(InputError, match=message):
        share(labelled(np.arange(30) % 3), **keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"counts": [[1]]}, "not used"),
        ({"partition": "table"}, "counts is missing"),
        ({"partition": "table", "counts": [[1]], "clients": 2}, "counts has 1 row"),
        ({"partition": "table", "counts": [[1], [1, 2]]}, "differ in length"),
        ({"partition": "table", "counts": [[1], [0]]}, "holds no record"),
    ],
)
def test_a_table_of_counts_that_contradicts_itself_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        PartitionSettings(**keys)
