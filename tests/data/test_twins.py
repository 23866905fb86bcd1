import numpy as np
import pytest

from fedaudit.data.twins import twin_warning
from tests.data.samples import as_csv, as_npz, write

RECORDS = 600


@pytest.fixture
def has_twins(tmp_path, load):
    def has_twins(features, **keys):
        order = np.arange(RECORDS)
        write(tmp_path, {"d.npz": as_npz(x=features, y=order // 4 % 2, patient=order // 4)})
        return bool(twin_warning(load("d.npz", **keys), np.random.default_rng(0)))

    return has_twins


@pytest.mark.parametrize("shape", [(20,), (8, 8), (3, 40, 40)])
@pytest.mark.parametrize("jitter", [0, 0.3])
def test_several_records_of_one_patient_are_noticed_until_they_are_grouped(
    has_twins, shape, jitter
):
    rng = np.random.default_rng(0)
    patients = rng.normal(size=(RECORDS // 4, *shape)).repeat(4, axis=0)
    features = patients + jitter * rng.normal(size=patients.shape)
    assert has_twins(features)
    assert not has_twins(features, group="patient")


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(size=(RECORDS, 1)),
        lambda rng: rng.normal(size=(RECORDS, 3)),
        lambda rng: rng.normal(size=(RECORDS, 8, 8)),
        lambda rng: rng.lognormal(size=(RECORDS, 20)),
        lambda rng: rng.integers(0, 2, (RECORDS, 8)),
        lambda rng: rng.normal(size=(RECORDS, 20)) + 50 * rng.integers(0, 3, (RECORDS, 1)),
        lambda rng: np.zeros((RECORDS, 4)),
    ],
    ids=["one column", "three", "images", "skewed", "yes or no", "clusters", "constant"],
)
def test_independent_records_raise_no_alarm(has_twins, draw):
    assert not has_twins(draw(np.random.default_rng(0)))


def test_rows_of_a_few_categories_that_coincide_are_no_twins(tmp_path, load):
    rng = np.random.default_rng(0)
    columns = [rng.choice(list("abcdefgh"), 2000) for _ in range(3)] + [rng.integers(2, size=2000)]
    write(tmp_path, {"t.csv": as_csv([["u", "v", "w", "label"], *zip(*columns, strict=True)])})
    assert not twin_warning(load("t.csv"), rng)
