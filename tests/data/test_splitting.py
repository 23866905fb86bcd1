import numpy as np
import pytest

from tests.data.samples import as_csv, warned, write


@pytest.fixture
def save(tmp_path):
    def save(label, **columns):
        columns = {"a": np.arange(len(label)), "label": label, **columns}
        write(tmp_path, {"t.csv": as_csv([list(columns), *zip(*columns.values(), strict=True)])})
        return "t.csv"

    return save


def shared_groups(data):
    return np.intersect1d(data.groups[data.train], data.groups[data.test]).tolist()


def test_the_test_set_has_the_mix_of_classes_and_sites_and_follows_the_seed(save, load):
    source = save(np.tile([0] * 9 + [1], 20), site=np.repeat(["N", "S"], [150, 50]))
    data = load(source, site="site")
    strata = np.bincount((2 * data.sites + data.labels)[data.test])
    np.testing.assert_allclose(strata, [27, 3, 9, 1], atol=1)
    assert sorted([*data.train, *data.test]) == list(range(200))
    assert load(source, site="site").test.tolist() == data.test.tolist()
    assert load(source, seed=1, site="site").test.tolist() != data.test.tolist()


def test_a_limit_samples_sorted_classes_evenly_and_counts_the_test_set(save, load):
    data = load(save(np.repeat([0, 1, 2], [150, 49, 1])), limit=40, test_fraction=0.25)
    np.testing.assert_allclose(np.bincount(data.labels), [30, 10, 1], atol=1)
    assert (len(data.train), len(data.test)) == (30, 10)
    assert warned(data, "No test record is of 1 of the 3 classes")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("limit", [None, 90])
def test_a_group_is_never_parted_by_the_split_or_the_limit(save, load, seed, limit):
    rng = np.random.default_rng(seed)
    patients = rng.integers(0, 50, 200)
    source = save(rng.integers(0, 2, 200), patient=patients)
    data = load(source, seed, group="patient", limit=limit, standardize=False)
    rows = data.features[:, 0].astype(int)
    assert shared_groups(data) == []
    assert np.isin(patients, patients[rows]).sum() == len(data) <= (limit or 200)
    assert len(data.test) / len(data) == pytest.approx(0.2, abs=0.06)


def test_a_limit_keeps_the_sources_split(save, load):
    source = save(np.arange(100) % 2, split=np.repeat(["train", "test"], [70, 30]))
    data = load(source, limit=20, standardize=False)
    assert (data.features[data.test] >= 70).sum() == len(data.test) == 6
    assert (data.features[data.train] < 70).sum() == len(data.train) == 14


@pytest.mark.parametrize(
    ("patients", "mending"),
    [((np.arange(40) + 1) // 2, "1 test record moved to"), (np.arange(40) % 20, "split afresh")],
)
def test_a_sources_split_that_parts_groups_is_mended_aloud(save, load, patients, mending):
    split = np.repeat(["train", "test"], [30, 10])
    data = load(save(np.arange(40) % 2, patient=patients, split=split), group="patient")
    assert shared_groups(data) == []
    assert warned(data, mending)


def test_one_id_at_two_sites_is_one_group_unless_ids_are_local(save, load):
    source = save(np.arange(40) % 2, who=np.arange(40) % 10, at=np.repeat(["N", "S"], 20))
    joined, apart = (load(source, group="who", site="at", local_ids=own) for own in (False, True))
    assert (len(set(joined.groups)), len(set(apart.groups))) == (10, 20)
    assert warned(joined, "data.local_ids")
    assert not apart.warnings


@pytest.mark.parametrize(
    ("patients", "limit", "message"),
    [([1] * 8, None, "one group cannot be split"), ([1, 2] * 4, 3, "no room for a whole group")],
)
def test_too_few_groups_are_refused(save, refusal, patients, limit, message):
    assert message in refusal(save([0, 1] * 4, who=patients), group="who", limit=limit)
