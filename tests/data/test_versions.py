import numpy as np
import pytest

from fedaudit.data.settings import DataSettings
from fedaudit.data.versions import hidden_column
from fedaudit.support.errors import InputError
from tests.data.samples import as_csv, write

ROWS = np.arange(160)
COLUMNS = {
    "blood": np.array(["A", "B", "O"])[ROWS % 3],
    "smoker": np.array(["yes", "no"])[ROWS // 7 % 2],
    "crp": ROWS * 1.5,
    "icd": [f"E{row % 40 if row < 40 else row % 32}" for row in ROWS],
    "ward": np.array(["north", "south"])[ROWS // 5 % 2],
    "same": ROWS * 0,
    "label": ROWS // 3 % 4,
}


@pytest.fixture
def hide(tmp_path, load):
    write(tmp_path, {"t.csv": as_csv([list(COLUMNS), *zip(*COLUMNS.values(), strict=True)])})

    def hide(name, reads="class", **keys):
        data = load("t.csv", reads=reads, **keys)
        return hidden_column(data, name, DataSettings(source="t.csv", **keys), tmp_path)

    return hide


@pytest.mark.parametrize(
    ("name", "count", "reads"),
    [("Blood", 3, "class"), ("smoker", 2, "class"), ("label", 4, "class"), ("label", 4, "numbers")],
)
def test_the_true_version_is_the_record_and_the_others_are_not(hide, name, count, reads):
    column, rows = hide(name, reads), ROWS[5:25]
    data, made = column.dataset, column.versions(rows)
    is_same = (made.features == np.repeat(data.features[rows], count, axis=0)).all(axis=1)
    is_same &= made.targets_of(made.train).ravel() == np.repeat(data.targets_of(rows), count)
    assert (is_same.reshape(-1, count) == (column.truth[rows, None] == np.arange(count))).all()


def test_numbers_are_cut_into_bands_that_stand_at_their_medians(hide):
    column = hide("crp", standardize=False)
    assert column.truth.tolist() == (ROWS // 20).tolist()
    np.testing.assert_allclose(column.inputs[1].ravel(), (np.arange(8) * 20 + 10) * 1.5)
    assert column.others(ROWS).shape == (160, column.dataset.input_shape[0] - 1)


def test_the_rarest_categories_have_no_version(hide):
    column = hide("icd")
    assert (column.count, np.flatnonzero(column.truth < 0).tolist()) == (32, list(range(32, 40)))


def test_a_column_that_the_model_is_not_given_has_versions_that_are_all_alike(hide):
    column = hide("ward", ignore=["ward"], limit=100)
    assert column.truth.tolist() == (column.dataset.positions // 5 % 2).tolist()
    assert not column.is_given
    assert len(np.unique(column.versions(ROWS[:1]).features, axis=0)) == 1


@pytest.mark.parametrize(("name", "message"), [("blod", "Use 'blood'"), ("same", "the same")])
def test_a_column_that_cannot_be_hidden_is_refused(hide, name, message):
    with pytest.raises(InputError, match=message):
        hide(name)


def test_a_column_of_several_labels_is_not_taken_for_one_that_the_model_never_sees(tmp_path, load):
    lists = np.array(["HIV|AF", "AF", "HIV"])[ROWS % 3]
    write(tmp_path, {"t.csv": as_csv([["crp", "dx"], *zip(ROWS * 1.5, lists, strict=True)])})
    data = load("t.csv", reads="flags", label="dx")
    with pytest.raises(InputError, match="several labels"):
        hidden_column(data, "dx", DataSettings(source="t.csv", label="dx"), tmp_path)
