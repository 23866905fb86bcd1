import numpy as np
import pytest

from tests.data.samples import as_csv, as_zip, label_names, noise, pet_files, warned, write

PETS = list(pet_files())


def manifest(paths, header="file"):
    rows = [[path, "xy"[row % 2], f"p{row // 2}", "NS"[row // 4]] for row, path in enumerate(paths)]
    return as_csv([[header, "label", "patient", "site"], *rows])


@pytest.mark.parametrize("source", ["d", "d/list.csv", "d.zip"])
def test_the_manifest_decides_order_label_group_and_site(tmp_path, load, source):
    files = pet_files("d/") | {"d/list.csv": manifest(PETS[::-1])}
    write(tmp_path, files | {"d.zip": as_zip(files)})
    data = load(source, group="patient", site="site")
    np.testing.assert_array_equal(data.features, noise(6, 1, 8, 8)[::-1])
    assert label_names(data) == list("xyxyxy")
    assert data.groups.tolist() == [0, 0, 1, 1, 2, 2]
    assert [data.site_names[site] for site in data.sites] == list("NNNNSS")


@pytest.mark.parametrize("form", ["./{}", "../d/{}", "d/{}", "C:\\Users\\ann\\{}", "/mnt/old/{}"])
def test_paths_from_another_folder_or_machine_are_found(tmp_path, load, form):
    write(tmp_path / "d", pet_files() | {"m.csv": manifest(map(form.format, PETS))})
    np.testing.assert_array_equal(load("d/m.csv").features, noise(6, 1, 8, 8))


def test_bare_names_are_found_unless_two_files_have_them(tmp_path, load, refusal):
    write(tmp_path, pet_files() | {"m.csv": manifest("012345", "image_id")})
    np.testing.assert_array_equal(load("m.csv", file="image_id").features, noise(6, 1, 8, 8))
    write(tmp_path, {"dog/0.png": b""})
    assert "row 2: there is no file '0'" in refusal("m.csv", file="image_id")


def test_class_folders_give_the_labels_that_the_manifest_lacks(tmp_path, load):
    rows = [["file", "patient"], *zip(PETS, "aabbcc", strict=True)]
    write(tmp_path, pet_files() | {"m.csv": as_csv(rows)})
    assert label_names(load("m.csv", group="patient")) == ["cat"] * 3 + ["dog"] * 3


def test_unlisted_and_twice_listed_images_are_counted(tmp_path, load):
    write(tmp_path / "d", pet_files() | {"m.csv": manifest([*PETS[:4], PETS[0]])})
    data = load("d")
    assert warned(data, "2 files not in the manifest")
    assert warned(data, "1 row of the manifest: the same file")


def test_two_columns_of_images_need_a_choice(tmp_path, load, refusal):
    rows = [["left", "right", "label"], *zip(PETS, PETS[::-1], "xyxyxy", strict=True)]
    write(tmp_path, pet_files() | {"m.csv": as_csv(rows)})
    assert "Set data.file" in refusal("m.csv")
    np.testing.assert_array_equal(load("m.csv", file="right").features, noise(6, 1, 8, 8)[::-1])


def test_faults_of_rows_and_of_images_come_together(tmp_path, refusal):
    text = manifest([*PETS[:4], "dog/9.png", ""]).replace("1.png,y", "1.png,")
    write(tmp_path, pet_files() | {"m.csv": text, PETS[2]: b"damaged"})
    absent, blank, unlabelled, damaged = refusal("m.csv").splitlines()
    assert "m.csv, row 6: there is no file 'dog/9.png'" in absent
    assert "m.csv, row 7: the path is missing" in blank
    assert "m.csv, row 3, column 'label': the label is missing" in unlabelled
    assert "2.png: it is not an image" in damaged


def test_a_flood_of_faults_is_cut_short_and_counted(tmp_path, refusal):
    write(tmp_path, {"m.csv": as_csv([["file", "label"], *([f"{n}.png", 1] for n in range(80))])})
    assert "it has 30 more faults" in refusal("m.csv").splitlines()[-1]
