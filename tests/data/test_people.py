"""One person's records are kept together, or else the user is told that they are not."""

import numpy as np
import pytest

from fedaudit.checks.registry import flags_before
from fedaudit.data.sources.patients import likely_pattern
from fedaudit.data.tables.encoding import ColumnEncoding
from fedaudit.data.tables.inputs_file import InputsFile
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
        *((header, 30) for header in ("Patient #", "PATID", "USUBJID", "NHS Number", "ID")),
        *((header, 30) for header in ("id_patient", "patient_id_hash", "icustay_id", "record_id")),
        *((header, 6) for header in ("Patientennummer", "paciente", "N° patient", "患者ID")),
        *((header, 6) for header in ("patient_id", "anon_patient", "Medical Record No.")),
    ],
)
def test_a_persons_id_is_no_feature_and_is_found(table, header, people):
    data = table({header: ROWS % people})
    assert data.input_shape == (1,)
    assert f'data.group = "{header}"' in data.parted_people


@pytest.mark.parametrize(
    ("columns", "is_parted"),
    [
        ({"patient": ["007", *ROWS[1:]]}, True),
        ({"patient": ["" if row % 2 else row for row in ROWS]}, True),
        ({"patient": ["", "", "unknown", "unknown", *ROWS[4:]]}, False),
        ({"subject": ["law", "history", "physics", "music"] * 30}, False),
        ({"id": ROWS % 60, "split": np.repeat(["train", "test"], 60)}, False),
        (
            dict.fromkeys(("site_id", "ward_id", "diagnosis_id", "patient_type_id"), ROWS % 30),
            False,
        ),
    ],
)
def test_only_a_person_who_recurs_is_found(table, columns, is_parted):
    assert bool(table(columns).parted_people) == is_parted


def test_the_id_of_a_thing_is_only_pointed_out(table):
    assert warned(table({"ward_id": ROWS // 4}), 'data.group = "ward_id"')


def test_only_an_empty_group_says_that_records_are_the_unit(table, tmp_path):
    assert warned(table({"patient": ROWS // 2}, group=""), 'data.group = "patient"')
    for keys, fails in (({"ignore": ["patient"]}, True), ({"group": ""}, False)):
        spec = {"data": {"source": str(tmp_path / "t.csv"), **keys}, "membership": {}}
        flags = flags_before(plan(spec).arms[0].arm)
        assert ("whole-people" in [flag.check for flag in flags]) == fails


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
def test_a_spec_that_parts_a_person_is_found(table, keys, is_parted):
    data = table({"patient": ROWS // 6, "scan": ROWS // 2, "family": ROWS // 12}, **keys)
    assert ('data.group = "patient"' in data.parted_people) == is_parted


@pytest.mark.parametrize(
    ("first", "second", "groups", "warning"),
    [
        ("{}", "{}.0", 60, "joined (60"),
        ("{:03}", "{}.00", 60, "joined (60"),
        ("P{}", "p - 00{}", 60, "joined (60"),
        ("943 476 {:04}", "943476{:04}", 60, "joined (60"),
        ("1,{:03}", "1{:03}", 60, "joined (60"),
        ("02-{:03}", "2_{}", 60, "joined (60"),
        ("1-{}", "{}-1", 119, None),
        ("1.{}", "1{}", 120, None),
        ("{}", "Unknown", 61, "60 records with a group id such as"),
    ],
)
def test_ids_that_were_written_in_two_ways(table, first, second, groups, warning):
    ids = [(first, second)[row % 2].format(row // 2) for row in ROWS]
    data = table({"patient": ids}, group="patient")
    assert data.groups.max() + 1 == groups
    assert warned(data, warning) if warning else not data.warnings


def test_the_held_out_patients_stay_the_same_when_a_spreadsheet_drops_their_zeros(table, tmp_path):
    columns = (ColumnEncoding(name="dose", kind="number"),)
    InputsFile(columns=columns, from_protected_records=False).write(tmp_path / "i.json")
    padded, bare = (
        table(
            {"patient": [form.format(row // 2) for row in ROWS]}, group="patient", inputs="i.json"
        )
        for form in ("{:04}", "{}")
    )
    assert padded.test.tolist() == bare.test.tolist()


def test_a_missing_id_saved_as_text_is_refused(tmp_path, refusal):
    ids = np.array(["a", float("nan"), "b", "c"], dtype=object).astype(str)
    write(tmp_path, {"d.npz": as_npz(x=noise(4, 2), y=ROWS[:4] % 2, patient=ids)})
    assert "record 1 has the group 'nan'" in refusal("d.npz", group="patient")


@pytest.mark.parametrize(("groups", "has_twins"), [(300, True), (75, True), (None, False)])
def test_groups_that_are_not_the_people_leave_twins(tmp_path, groups, has_twins):
    features, rows = np.random.default_rng(0).normal(size=(150, 10)).repeat(2, 0), np.arange(300)
    ids = rows % groups if groups else rows // 2
    write(tmp_path, {"d.npz": as_npz(x=features, y=rows // 2 % 2, row=ids)})
    arm = (
        plan({"data": {"source": str(tmp_path / "d.npz"), "group": "row"}, "membership": {}})
        .arms[0]
        .arm
    )
    assert ("no-near-twins" in [flag.check for flag in flags_before(arm)]) == has_twins


def test_dicom_files_of_one_patient_are_noticed_until_they_are_grouped(tmp_path, load):
    files = {
        f"d/{row // 4}/p{row // 2}/{row}.dcm": as_dicom(pixels, PatientID=f"p{row // 2}")
        for row, pixels in enumerate(noise(8, 4, 4, dtype=np.uint16))
    }
    write(tmp_path, files)
    assert 'data.group = "PatientID"' in load("d").parted_people
    assert not load("d", group="folder").parted_people


def test_patients_are_found_in_arrays_and_in_a_datasets_items(tmp_path, load):
    items = "[(np.ones(2) * n, n % 2, {'patient_id': n // 2}) for n in range(12)]"
    code = f"import numpy as np, torch\ndef f(): return torch.utils.data.Subset({items}, range(12))"
    arrays = as_npz(x=noise(120, 2), y=ROWS % 2, patient_age=ROWS % 9, patient_ids=ROWS // 2)
    write(tmp_path, {"d.npz": arrays, "mine.py": code})
    assert 'data.group = "patient_ids"' in load("d.npz").parted_people
    assert 'data.group = "patient_id"' in load("mine.py:f").parted_people


def test_numbered_patches_are_not_taken_for_the_patients():
    paths = [f"patient{row // 30}/p{row % 30}.png" for row in ROWS]
    assert likely_pattern(paths) == r"patient\d+"
