"""One person's records are kept together, or else the user is told that they are not."""

import numpy as np
import pytest

from fedaudit.checks.registry import flags_before
from tests.data.samples import as_csv, as_dicom, as_npz, noise, warned, write
from tests.helpers import plan

ROWS = np.arange(120)


@pytest.fixture
def table(tmp_path, load):
    def table(columns, **keys):
        columns = {**columns, "dose": np.random.default_rng(0).normal(size=120), "label": ROWS % 2}
        write(tmp_path, {"t.csv": as_csv([list(columns), *zip(*columns.values(), strict=True)])})
        return load("t.csv", **keys)

    return table


@pytest.mark.parametrize(
    ("header", "people"),
    [
        *((header, 30) for header in ("Patient #", "PATID", "USUBJID", "NHS Number", "owner_id")),
        *((header, 6) for header in ("patient_id", "anon_patient", "Medical Record No.")),
    ],
)
def test_a_persons_id_is_no_feature_and_is_pointed_out(table, header, people):
    data = table({header: ROWS % people})
    assert data.input_shape == (1,)
    assert warned(data, f'data.group = "{header}"')


@pytest.mark.parametrize(("header", "values"), [("patient", 2), ("group", 5), ("PT", 30)])
def test_a_feature_with_a_like_name_stays_one(table, header, values):
    data = table({header: ROWS % values})
    assert (data.input_shape, data.warnings) == ((2,), ())


@pytest.mark.parametrize(
    ("keys", "is_parted"),
    [
        ({"group": "scan"}, True),
        ({"id": "patient"}, True),
        ({"group": "patient"}, False),
        ({"group": "family"}, False),
    ],
)
def test_a_spec_that_parts_a_person_is_pointed_out(table, keys, is_parted):
    data = table({"patient": ROWS // 6, "scan": ROWS // 2, "family": ROWS // 12}, **keys)
    assert warned(data, 'data.group = "patient"') == is_parted


@pytest.mark.parametrize(
    ("first", "second", "groups", "warning"),
    [
        ("{}", "{}.0", 60, None),
        ("1-{}", "{}-1", 119, None),
        ("P{}", "P-{}", 120, "kept apart (60"),
        ("P{}", "P00{}", 120, "kept apart (60"),
        ("{}", "Unknown", 61, "60 records with a group id such as"),
    ],
)
def test_ids_that_were_written_in_two_ways(table, first, second, groups, warning):
    ids = [(first, second)[row % 2].format(row // 2) for row in ROWS]
    data = table({"patient": ids}, group="patient")
    assert data.groups.max() + 1 == groups
    assert warned(data, warning) if warning else not data.warnings


def test_a_missing_id_saved_as_text_is_refused(tmp_path, refusal):
    ids = np.array(["a", float("nan"), "b", "c"], dtype=object).astype(str)
    write(tmp_path, {"d.npz": as_npz(x=noise(4, 2), y=ROWS[:4] % 2, patient=ids)})
    assert "record 1 has the group 'nan'" in refusal("d.npz", group="patient")


def test_groups_of_one_record_each_are_checked_for_twins(tmp_path):
    features, rows = np.random.default_rng(0).normal(size=(150, 10)).repeat(2, 0), np.arange(300)
    write(tmp_path, {"d.npz": as_npz(x=features, y=rows // 2 % 2, row=rows)})
    arm = (
        plan({"data": {"source": str(tmp_path / "d.npz"), "group": "row"}, "membership": {}})
        .arms[0]
        .arm
    )
    assert "no-near-twins" in [flag.check for flag in flags_before(arm)]


def test_dicom_files_of_one_patient_are_noticed_until_they_are_grouped(tmp_path, load):
    files = {
        f"d/{row // 4}/p{row // 2}/{row}.dcm": as_dicom(pixels, PatientID=f"p{row // 2}")
        for row, pixels in enumerate(noise(8, 4, 4, dtype=np.uint16))
    }
    write(tmp_path, files)
    assert warned(load("d"), "8 DICOM files share their PatientID")
    assert not warned(load("d", group="folder"), "PatientID")
