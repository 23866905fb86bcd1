"""Who holds what, with the target and without."""

import numpy as np
import pytest

from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import PartitionSettings, partition
from fedaudit.questions.participation.assignment import ClientAssignment

COUNTS = [[20, 20, 0], [10, 10, 0], [0, 4, 56]]


def assignment(group_size=None, **keys):
    rows = np.arange(600)
    groups = None if group_size is None else rows // group_size
    dataset = Dataset(
        rows[:, None],
        rows // 200,
        ("a", "b", "c"),
        rows,
        rows[:0],
        "",
        groups,
        rows // 4 % 3,
        ("x", "y", "z"),
    )
    settings = PartitionSettings(**keys)
    return dataset, ClientAssignment(
        dataset, settings, partition(dataset, settings, np.random.default_rng(0))
    )


def draw(cast, seed, stand_in_for=None):
    return cast.draw(np.random.default_rng(seed), stand_in_for)


def test_clients_keep_their_classes_and_get_new_records():
    dataset, cast = assignment(partition="table", counts=COUNTS)
    one, other = draw(cast, 1), draw(cast, 2)
    for clients in (one, other):
        assert [np.bincount(dataset.labels[c], minlength=3).tolist() for c in clients] == COUNTS
    assert len(np.intersect1d(one[2], other[2])) < 30


def test_a_stand_in_has_the_targets_size_the_others_classes_and_nobodys_records():
    dataset, cast = assignment(partition="table", counts=COUNTS)
    present, absent = draw(cast, 1), draw(cast, 1, stand_in_for=2)
    assert np.array_equal(np.concatenate(present[:2]), np.concatenate(absent[:2]))
    assert np.bincount(dataset.labels[absent[2]]).tolist() == [30, 30]
    assert not np.isin(absent[2], np.concatenate(present)).any()


def test_groups_stay_whole():
    dataset, cast = assignment(group_size=4, records_per_client=40)
    for records in draw(cast, 3, stand_in_for=0):
        assert np.unique(dataset.groups[records], return_counts=True)[1].tolist() == [4] * 10


def test_real_sites_keep_their_records_and_lend_a_stand_in_none_of_the_targets():
    dataset, cast = assignment(partition="site", records_per_client=50)
    assert np.array_equal(draw(cast, 1), draw(cast, 2))
    lenders = {tuple(np.unique(dataset.sites[draw(cast, seed, 0)[0]])) for seed in range(20)}
    assert lenders == {(1,), (2,)}


@pytest.mark.parametrize("keys", [{}, {"partition": "site"}, {"records_per_client": 130}])
def test_without_enough_spare_records_there_is_no_stand_in(keys):
    assert not assignment(**keys)[1].has_stand_in(0)
