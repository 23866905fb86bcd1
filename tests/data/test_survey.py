"""What is made of labels, patients and images in less usual forms."""

import numpy as np
import pytest

from fedaudit.data.survey import guess_keys
from tests.data.samples import as_csv, as_image, as_npz, noise, warned, write

ROWS = range(120)


@pytest.fixture
def guess(tmp_path, store):
    def guess(source, files, **named):
        write(tmp_path, files)
        return {each.key: each.value for each in guess_keys(source, tmp_path, named, store)}

    return guess


def labelled(name, cells):
    return {"t.csv": as_csv([["age", name], *([n % 7, cells[n % len(cells)]] for n in ROWS)])}


def manifest(paths, cells=None, labels=(0, 1)):
    rows = ([cell, labels[n // 4 % len(labels)]] for n, cell in enumerate(cells or paths))
    images = {f"set/{path}": as_image(noise(8, 8, seed=n)) for n, path in enumerate(paths)}
    return {"set/list.csv": as_csv([["image", "label"], *rows]), **images}


@pytest.mark.parametrize("name", ["icd9", "drg"])
def test_codes_are_classes(guess, name):
    files = labelled(name, range(600, 625))
    assert guess("t.csv", files, label=name)["task"] == "classification"


@pytest.mark.parametrize("cells", [["Y", "N", ""], ["Checked", "Unchecked", ""], [0, 1, ""]])
def test_a_blank_beside_yes_and_no_is_skipped(guess, cells):
    files = manifest([f"{n}.png" for n in ROWS], labels=cells)
    assert guess("set", files)["blank_labels"] == "skip"


@pytest.mark.parametrize(("values", "meaning"), [([-1, 1], "no"), ([-1, 0, 1], "unknown")])
def test_arrays_of_flags_with_minus_one(guess, values, meaning):
    rng = np.random.default_rng(0)
    files = {"a.npz": as_npz(x=rng.random((120, 5)), y=rng.choice(values, (120, 4)))}
    assert guess("a.npz", files) == {"task": "multi-label", "uncertain_labels": meaning}


@pytest.mark.parametrize(
    "path",
    ["LIDC-{:04}/slice_{}.png", "TCGA-A0-{:04}_tile{}.png", "x/{:x}f/{}.png", "crop224/p{}_{}.png"],
)
def test_patients_in_paths(guess, load, path):
    found = guess("set", manifest([path.format(*divmod(n, 4)) for n in ROWS]))
    groups = load("set", group_pattern=found["group_pattern"]).groups
    assert groups.tolist() == [n // 4 for n in ROWS]


def test_many_class_folders_are_not_people(guess):
    files = manifest([f"kind{n // 4}x/{n}.png" for n in ROWS], labels=range(30))
    assert "group_pattern" not in guess("set", files)


def test_ids_whose_zeros_a_spreadsheet_dropped(tmp_path, load):
    write(tmp_path, manifest([f"img/{n:04}.png" for n in ROWS], cells=list(ROWS)))
    np.testing.assert_array_equal(load("set").features[17, 0], noise(8, 8, seed=17))


def test_a_sites_missing_image_is_not_taken_from_another_site(tmp_path, refusal):
    files = manifest([f"img/{n}.png" for n in range(20)])
    sites = {f"set/{site}/{name[4:]}": files[name] for name in files for site in ("north", "south")}
    del sites["set/north/img/7.png"]
    write(tmp_path, sites)
    assert "there is no file 'img/7.png'" in refusal("set")


def test_a_folder_of_masks_is_no_class_in_silence(tmp_path, load):
    mask = np.pad(np.full((4, 4), 255, np.uint8), 2)
    write(tmp_path, {f"set/photos/{n}_a.png": as_image(noise(8, 8, seed=n)) for n in range(20)})
    write(tmp_path, {f"set/1st_manual/{n}_b.png": as_image(np.roll(mask, n)) for n in range(20)})
    assert "images and their masks" in load("set").other_task


def test_codes_that_reach_255_are_not_scaled_in_silence(tmp_path, load):
    codes = np.random.default_rng(0).integers(0, 250, (120, 20, 10))
    write(tmp_path, {"a.npz": as_npz(x=codes, y=np.arange(120) % 2)})
    assert warned(load("a.npz"), "data.images = false")
