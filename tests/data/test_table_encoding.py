"""No training record changes how another is encoded, or else the data set says so."""

import itertools

import numpy as np
import pytest

from fedaudit.federation.guarantee import NoGuarantee
from fedaudit.questions.guarantees import arm_guarantees
from fedaudit.support.errors import InputError
from tests.data.samples import as_csv, write
from tests.helpers import plan

COLUMNS = [
    ["yes", "no"],
    ["ja", "nein"],
    ["f"],
    ["1", "2.0", "2"],
    ["1.5", "2.25"],
    ["1,500", "2,250"],
    ["None"],
    [""],
    ["A", "B"],
    ["428", "428.0", "V45", "E11"],
    ["2024-02-01", "2023-01-05"],
]
ODD_CELLS = ["maybe", "", "t", "7", "1,5", "1.5", "V45", "1e30", "2020-01-01"]


def table(cells, first, first_label=0):
    """Of 24 rows, the last 12 are for testing, and the first is given."""
    rows = [[cells[row % len(cells)], row % 2, ("train", "test")[row // 12]] for row in range(24)]
    rows[0][:2] = first, first_label
    return as_csv([["a", "label", "split"], *rows])


@pytest.mark.parametrize("keys", [{}, {"categorical": ["a"]}], ids=["found", "declared"])
@pytest.mark.parametrize("cells", COLUMNS, ids=str)
def test_training_records_that_leave_the_encoding_unflagged_agree_on_it(
    tmp_path, load, cells, keys
):
    encodings = []
    for first in (cells[0], *ODD_CELLS):
        write(tmp_path, {"t.csv": table(cells, first)})
        try:
            data = load("t.csv", **keys)
        except InputError:
            assert not keys
            continue
        if data.fitted_on_training:
            assert not keys
        else:
            encodings.append(np.array(data.features[1:]))
    assert encodings or cells == ["1,500", "2,250"]  # No test record shows its decimal mark.
    for one, other in itertools.pairwise(encodings):
        np.testing.assert_array_equal(one, other)


def test_a_class_that_only_training_records_have_is_flagged(tmp_path, load):
    write(tmp_path, {"t.csv": table(["1", "2"], "1", first_label=2)})
    assert "data.classes" in load("t.csv").fitted_on_training[0]
    assert not load("t.csv", classes=[0, 1, 2]).fitted_on_training


@pytest.mark.parametrize(
    ("first", "keys", "is_stated"),
    [("yes", {}, True), ("maybe", {}, False), ("maybe", {"categorical": ["a"]}, True)],
)
def test_a_third_word_among_yes_and_no_costs_the_epsilon(tmp_path, first, keys, is_stated):
    write(tmp_path, {"t.csv": table(["yes", "no"], first)})
    spec = {
        "data": {"source": str(tmp_path / "t.csv"), **keys},
        "federation": {"clients": 2},
        "defenses": [{"name": "central-dp", "clip_norm": 1.0, "noise_multiplier": 1.0}],
    }
    claims = arm_guarantees(plan(spec).arms[-1].arm)
    assert isinstance(claims, NoGuarantee) != is_stated
    assert is_stated or "data.categorical" in claims.reason
