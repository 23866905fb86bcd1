"""No training record changes how another is encoded, or else the data set says so."""

import itertools
from contextlib import suppress

import numpy as np
import pytest

from fedaudit.checks.registry import flags_before
from fedaudit.data.settings import DataSettings
from fedaudit.federation.guarantee import NoGuarantee
from fedaudit.questions.guarantees import arm_guarantees
from fedaudit.support.errors import InputError
from tests.data.samples import as_csv, write
from tests.helpers import plan

COLUMNS = [
    ["yes", "no"],
    ["f"],
    ["1", "2.0", "2"],
    ["72 kg", "80 kg", "not done"],
    ["1.5", "2.25"],
    ["1,500", "2,250"],
    ["None"],
    [""],
    ["A", "B"],
    ["428", "428.0", "V45", "E11"],
    ["2024-02-01", "2023-01-05"],
]
ODD_CELLS = ["maybe", "", "t", "7", "1,5", "1.5", "V45", "2020-01-01"]


def table(cells, first, first_label=0):
    """Of 24 rows, the last 12 are for testing, and the first is given."""
    rows = [[cells[row % len(cells)], row % 2, ("train", "test")[row // 12]] for row in range(24)]
    rows[0][:2] = first, first_label
    return as_csv([["a", "label", "split"], *rows])


@pytest.mark.parametrize("for_proof", [True, False])
@pytest.mark.parametrize("cells", COLUMNS, ids=str)
def test_training_records_that_leave_the_encoding_unflagged_agree_on_it(
    tmp_path, load, cells, for_proof
):
    encodings = []
    for first in (cells[0], *ODD_CELLS):
        write(tmp_path, {"t.csv": table(cells, first)})
        with suppress(InputError):
            data = load("t.csv", for_proof=for_proof)
            if not data.fitted_on_training:
                encodings.append(np.array(data.features[1:]))
            elif for_proof:
                assert "data.decimal" in data.fitted_on_training[0]
    assert encodings or cells == ["1,500", "2,250"]  # No test record shows its decimal mark.
    for one, other in itertools.pairwise(encodings):
        np.testing.assert_array_equal(one, other)


def rare_codes(is_rare):
    """Of 400 rows, the last 80 are for testing."""
    codes = [f"Q{row}" if is_rare(row) else f"E{row % 3}" for row in range(400)]
    rows = [[code, row % 2, ("train", "test")[row >= 320]] for row, code in enumerate(codes)]
    return codes, {"t.csv": as_csv([["icd", "label", "split"], *rows])}


def test_each_category_has_an_input_of_its_own_which_voids_an_epsilon(tmp_path, load):
    codes, files = rare_codes(lambda row: row % 8 == 0)
    write(tmp_path, files)
    data = load("t.csv")
    (column,) = data.encoding.columns
    assert data.features.tolist() == [[code == own for own in column.categories] for code in codes]
    assert "columns icd" in data.fitted_on_training[0]
    assert (data.blurred_share, data.warnings) == (0, ())


@pytest.mark.parametrize(
    ("is_rare", "width", "blurred"),
    [(lambda row: row % 8 == 0, 3 + 80, (0.02, 0.08)), (lambda row: row < 40, 3, (0.125, 0.125))],
    ids=["also among the held-out records", "in training alone"],
)
def test_for_a_proof_unlisted_categories_still_reach_the_model_apart(
    tmp_path, load, is_rare, width, blurred
):
    codes, files = rare_codes(is_rare)
    write(tmp_path, files)
    data = load("t.csv", for_proof=True)
    assert (data.input_shape, data.fitted_on_training) == ((width,), ())
    assert len(np.unique(data.features, axis=0)) == len(set(codes))
    assert np.abs(data.features).sum(axis=1).min() >= 1
    assert blurred[0] <= data.blurred_share <= blurred[1]
    assert "Q" not in data.encoding.model_dump_json()


@pytest.mark.parametrize("cells", [["01/02/2024", "03/04/2024"], ["2024-02-01", "2023-01-05"]])
def test_only_training_dates_showing_the_order_is_flagged(tmp_path, load, cells):
    write(tmp_path, {"t.csv": table(cells, "21/08/2024")})
    assert "data.date_order" in load("t.csv", for_proof=True).fitted_on_training[0]
    assert not load("t.csv", for_proof=True, date_order="dmy").fitted_on_training


def test_a_report_counts_the_listed_categories_and_classes():
    settings = DataSettings(source="t.csv", categories={"icd": ["Q8", "E1"]}, classes=["Q8", "x"])
    assert "Q8" not in str(settings.for_report())
    assert settings.for_report()["categories"] == {"icd": "2 listed"}


def test_a_class_that_only_training_records_have_is_flagged(tmp_path, load):
    write(tmp_path, {"t.csv": table(["1", "2"], "1", first_label=2)})
    assert "data.classes" in load("t.csv").fitted_on_training[0]
    assert not load("t.csv", classes=[0, 1, 2]).fitted_on_training


def test_only_an_arm_with_an_epsilon_is_encoded_for_a_proof(tmp_path):
    write(tmp_path, {"t.csv": table(["yes", "no"], "maybe")})
    spec = {
        "data": {"source": str(tmp_path / "t.csv")},
        "federation": {"clients": 2},
        "defenses": [{"name": "central-dp", "clip_norm": 1.0, "noise_multiplier": 1.0}],
    }
    plain, private = (own.arm for own in plan(spec).arms)
    assert (plain.dataset.input_shape, private.dataset.input_shape) == ((3,), (1,))
    assert not isinstance(arm_guarantees(private), NoGuarantee)


@pytest.mark.parametrize("for_proof", [True, False])
def test_categories_that_share_inputs_bar_a_pass_by_measurement(tmp_path, for_proof):
    write(tmp_path, rare_codes(lambda row: row < 40)[1])
    arm = (
        plan(
            {"data": {"source": str(tmp_path / "t.csv"), "for_proof": for_proof}, "membership": {}}
        )
        .arms[0]
        .arm
    )
    assert ("own-inputs" in [flag.check for flag in flags_before(arm)]) == for_proof
