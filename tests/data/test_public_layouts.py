"""Manifests as public data sets lay them out, read with the keys that `init` proposes."""

import numpy as np
import pytest

from fedaudit.data.sources.patients import likely_pattern
from fedaudit.data.survey import guess_keys
from tests.data.samples import as_csv, as_dicom, as_image, label_names, noise, warned, write

COUNT = 24
PIXELS = noise(COUNT, 8, 8)
PEOPLE = [n // 2 for n in range(COUNT)]


@pytest.fixture
def proposed(tmp_path, store, load):
    """The task and the keys that are guessed for a source, and the data set that they give."""

    def proposed(source):
        keys = {guess.key: guess.value for guess in guess_keys(source, tmp_path, {}, store)}
        task = keys.pop("task")
        reads = {"multi-label": "flags", "regression": "numbers", "segmentation": "mask"}
        return task, keys, load(source, reads=reads.get(task, "class"), **keys)

    return proposed


def pictures(paths):
    return {path: as_image(pixels) for path, pixels in zip(paths, PIXELS, strict=True)}


def test_chexpert(tmp_path, proposed):
    parts = ["train"] * 18 + ["valid"] * 6
    paths = [f"{parts[n]}/patient{n // 2:05}/study{n % 2}/view1_frontal.jpg" for n in range(COUNT)]
    cells = np.array(["1.0", "0.0", "-1.0", ""])[codes := noise(COUNT, 3) % 4]
    rows = [[f"CheXpert-v1.0/{paths[n]}", "Male", 40 + n, *cells[n]] for n in range(COUNT)]
    header = ["Path", "Sex", "Age", "No Finding", "Edema", "Fracture"]
    tables = {"train.csv": as_csv([header, *rows[:18]]), "valid.csv": as_csv([header, *rows[18:]])}
    write(tmp_path / "d", pictures(paths) | tables)
    task, keys, data = proposed("d")
    assert (task, keys["group_pattern"]) == ("multi-label", r"patient\d+")
    np.testing.assert_array_equal(data.features[:, 0], PIXELS)
    np.testing.assert_array_equal(data.targets, np.array([1, 0, np.nan, 0])[codes])
    assert (data.groups.tolist(), data.test.tolist()) == (PEOPLE, list(range(18, 24)))
    assert warned(data, "not the columns Sex, Age")


def test_chestxray14(tmp_path, proposed):
    names = [f"{n // 2:08}_{n % 2:03}.png" for n in range(COUNT)]
    findings = ["No Finding", "Edema|Mass", "Mass"] * 8
    rows = [[names[n], findings[n], n % 2, n // 2, (0.143, 0.171)[n % 2]] for n in range(COUNT)]
    header = ["Image Index", "Finding Labels", "Follow-up #", "Patient ID", "Spacing"]
    boxes = [["Image Index", "Finding Label", "x"], [names[1], "Mass", 3], [names[2], "Mass", 4]]
    tables = {"Data_Entry_2017.csv": as_csv([header, *rows]), "BBox_List_2017.csv": as_csv(boxes)}
    paths = [f"images_00{n // 10}/images/{name}" for n, name in enumerate(names)]
    write(tmp_path / "d", pictures(paths) | tables)
    task, _, data = proposed("d")
    assert (task, data.target_names) == ("multi-label", ("Edema", "Mass"))
    assert data.targets.tolist() == [[0, 0], [1, 1], [0, 1]] * 8
    np.testing.assert_array_equal(data.features[:, 0], PIXELS)
    assert data.groups.tolist() == PEOPLE


@pytest.mark.parametrize("source", ["d", "d/HAM10000_metadata.csv"])
def test_ham10000_with_its_folders_twice(tmp_path, proposed, source):
    kinds = ["mel", "mel", "nv", "nv"] * 6
    rows = [[f"HAM_{n // 2:07}", f"ISIC_{n:07}", kinds[n], "histo", 50] for n in range(COUNT)]
    table = as_csv([["lesion_id", "image_id", "dx", "dx_type", "age"], *rows])
    for folder in ("HAM10000_images", "copy_of_images"):
        paths = [f"{folder}_part_{n % 2 + 1}/ISIC_{n:07}.jpg" for n in range(COUNT)]
        write(tmp_path / "d", pictures(paths) | {"HAM10000_metadata.csv": table})
    task, _, data = proposed(source)
    np.testing.assert_array_equal(data.features[:, 0], PIXELS)
    assert (task, label_names(data), data.groups.tolist()) == ("classification", kinds, PEOPLE)


@pytest.mark.parametrize("source", ["d", "d/labels.csv"])
def test_numbers_as_ids_and_rows_with_no_label(tmp_path, proposed, refusal, source):
    rows = [[n, ("ill", "well", "")[n % 3]] for n in range(COUNT)]
    files = pictures([f"batch{n // 12}/{n}.png" for n in range(COUNT)])
    write(tmp_path / "d", files | {"labels.csv": as_csv([["id", "label"], *rows])})
    assert "data.blank_labels" in refusal(source)
    _, _, data = proposed(source)
    np.testing.assert_array_equal(data.features[:, 0], PIXELS[np.arange(COUNT) % 3 < 2])
    assert warned(data, "8 rows with no known label: left out")


def test_a_table_of_features_with_a_row_number_stays_one_beside_numbered_pictures(tmp_path, load):
    rows = [[n, *noise(5, seed=n), n % 2] for n in range(COUNT)]
    files = pictures([f"plots/{n}.png" for n in range(COUNT)])
    write(tmp_path, files | {"t.csv": as_csv([["id", *"abcde", "label"], *rows])})
    assert load("t.csv").input_shape == (5,)


def test_dicom_patients_are_proposed(tmp_path, proposed):
    scans = [as_dicom(PIXELS[n], PatientID=f"x{n // 2}") for n in range(COUNT)]
    write(tmp_path / "d", {f"{n // 12}/{n}.dcm": scan for n, scan in enumerate(scans)})
    assert proposed("d")[2].groups.tolist() == PEOPLE


def test_people_with_and_without_face_masks_are_classes(tmp_path, proposed):
    write(
        tmp_path / "d",
        pictures([f"{('images', 'mask')[n % 2]}/{n // 2}.png" for n in range(COUNT)]),
    )
    assert proposed("d")[0] == "classification"


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ("scans/Patient_{0}/{1}.png", r"Patient_\d+"),
        ("files/p10/p100000{0:02}/s{1}/a.jpg", r"p\d{8}"),
        ("sub-x{0}/anat/sub-x{0}_run-{1}.nii", "sub-[A-Za-z0-9]+"),
        ("CNV/CNV-10{0:03}-{1}.jpeg", r"(\d{3,})[-_]\d+\.\w+$"),
        ("patient{0}{1}.png", None),
        ("group{0}/step{1}.png", None),
    ],
)
def test_a_pattern_is_proposed_only_for_people_who_recur(form, pattern):
    assert likely_pattern([form.format(n, view) for n in range(30) for view in (1, 2)]) == pattern


@pytest.fixture
def with_columns(tmp_path):
    paths = [f"patient{n // 2}/{n}.png" for n in range(COUNT)]
    rows = [[paths[n], 30 + n, "FM"[n % 2], n % 2] for n in range(COUNT)]
    write(tmp_path, pictures(paths) | {"m.csv": as_csv([["path", "age", "sex", "label"], *rows])})
    return "m.csv"


def test_people_in_paths_are_pointed_out_and_a_pattern_has_to_fit_all(with_columns, load, refusal):
    assert r"data.group_pattern = 'patient\d+'" in load(with_columns).parted_people
    assert load(with_columns, group_pattern=r"t(\d+)/").groups.tolist() == PEOPLE
    assert "finds nobody in its path" in refusal(with_columns, group_pattern="patient1")


def test_columns_are_a_second_input_or_else_named_as_unused(with_columns, load):
    assert warned(load(with_columns), "not the columns age, sex")
    assert warned(load(with_columns, features=["age"]), "not the images in 'path'")
    data = load(with_columns, file="path", features=["age", "sex"], standardize=False)
    np.testing.assert_array_equal(data.features[:, 0], PIXELS)
    assert data.extra_features[0].tolist() == [[30 + n, 1 - n % 2, n % 2] for n in range(COUNT)]
    assert not warned(data, "no use for")


def test_a_manifest_gives_measurements(with_columns, load):
    data = load(with_columns, reads="numbers", label="age")
    assert data.targets[:, 0].tolist() == list(range(30, 54))
