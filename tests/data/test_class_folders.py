import numpy as np
import pytest

from tests.data.samples import as_image, as_zip, label_names, noise, pet_files, warned, write

CLUTTER = {
    ".DS_Store": b"\0",
    "cat/.DS_Store": b"\0",
    "cat/._0.png": b"\0",
    "dog/Thumbs.db": b"\0",
    "__MACOSX/cat/0.png": b"\0",
    ".ipynb_checkpoints/0.png": b"\0",
}


@pytest.fixture(params=["folder", "zip"])
def pack(request, tmp_path):
    """Saves files in a folder or a ZIP, and gives its name."""

    def pack(files):
        if request.param == "zip":
            write(tmp_path, {"pets.zip": as_zip(files)})
            return "pets.zip"
        write(tmp_path / "pets", files)
        return "pets"

    return pack


@pytest.mark.parametrize(
    "files",
    [
        pet_files(),
        pet_files("download/pets/"),
        pet_files("train/"),
        pet_files() | CLUTTER,
        {name.replace(".png", ".PNG"): image for name, image in pet_files().items()},
    ],
    ids=["plain", "wrapped", "train alone", "clutter", "upper case"],
)
def test_each_folder_is_a_class(pack, load, files):
    data = load(pack(files))
    np.testing.assert_array_equal(data.features, noise(6, 1, 8, 8))
    assert label_names(data) == ["cat"] * 3 + ["dog"] * 3
    assert not warned(data, "not read")


def test_a_zip_from_windows_may_have_backslashes(tmp_path, load):
    files = {name.replace("/", "\\"): image for name, image in pet_files().items()}
    write(tmp_path, {"pets.zip": as_zip(files)})
    assert load("pets.zip").class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("parts", "held_out"),
    [(["Test", "Train"], 0), (["training", "val"], 1), (["test", "train", "valid"], 0)],
)
def test_folders_above_the_classes_are_the_split(pack, load, parts, held_out):
    data = load(pack({name: png for part in parts for name, png in pet_files(f"{part}/").items()}))
    assert data.class_names == ("cat", "dog")
    assert data.test.tolist() == list(range(6 * held_out, 6 * held_out + 6))
    assert len(data) == 6 * len(parts)


def test_folders_that_only_look_like_a_split_are_not_taken_for_classes(pack, refusal):
    assert "look like a split" in refusal(pack(pet_files("seg_train/") | pet_files("seg_test/")))


def test_unlabelled_test_images_are_refused(pack, refusal):
    message = refusal(pack(pet_files("train/") | {"test/9.png": as_image(noise(8, 8))}))
    assert "9.png: it is in no class folder" in message


def test_folders_inside_the_classes_can_be_groups(pack, load):
    image = as_image(noise(8, 8))
    source = pack({f"{'ab'[n // 4]}/person{n // 2}/{n}.png": image for n in range(8)})
    assert warned(load(source), 'data.group = "folder"')
    assert load(source, group="folder").groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_group_column_needs_a_manifest(pack, refusal):
    assert "no column 'patient'" in refusal(pack(pet_files()), group="patient")


def test_files_that_are_not_read_are_counted_and_not_named(pack, load):
    strays = {"cat/Ann Smith.heic": b"x", "Ann Smith.png": as_image(noise(8, 8))}
    data = load(pack(pet_files() | strays))
    assert warned(data, "1 file other than images: not read (1 .heic)")
    assert warned(data, "1 file beside the class folders: not read (1 .png)")
    assert not warned(data, "Ann")


def test_every_damaged_image_is_named_at_once(pack, refusal):
    damaged = {"cat/a.png": b"", "cat/b.jpg": b"<html>", "dog/c.png": as_image(noise(8, 8))[:70]}
    empty, foreign, cut = refusal(pack(pet_files() | damaged)).splitlines()
    assert "a.png: it is empty" in empty
    assert "b.jpg: it is not an image" in foreign
    assert "c.png: it cannot be decoded" in cut


def test_the_users_files_are_left_as_they_were(tmp_path, pack, load):
    def state():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    source = pack(pet_files() | CLUTTER)
    before = state()
    load(source)
    assert state() == before


def test_a_link_back_up_the_folders_is_not_followed_for_ever(tmp_path, load):
    write(tmp_path / "pets", pet_files())
    (tmp_path / "pets/cat/all").symlink_to(tmp_path / "pets")
    assert len(load("pets")) == 6


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({}, "absent", "there is no file or folder"),
        ({"d/.DS_Store": b""}, "d", "it is empty"),
        ({"d/a.csv": b"a,b\n1,2", "d/b.csv": b"c,d\n1,2"}, "d", "several tables"),
        ({"d.zip": b"PK broken"}, "d.zip", "cannot be read"),
        ({"d.tar.gz": b""}, "d.tar.gz", "Unpack it first"),
        ({"d.png": b""}, "d.png", "one image"),
        ({"d.py": b""}, "d.py", "d.py:FUNCTION"),
    ],
)
def test_a_source_of_no_known_layout_is_refused(tmp_path, refusal, files, source, message):
    write(tmp_path, files)
    assert message in refusal(source)


def test_sites_above_the_classes_are_pointed_out(tmp_path, load):
    write(tmp_path, pet_files("d/north/") | pet_files("d/south/"))
    assert warned(load("d"), "the outer ones were taken as the classes")


@pytest.mark.parametrize("table", ['file,patient\n0.png,"p', "age,patient\n0,p\n1,q\n2,r\n"])
def test_a_table_that_lists_no_images_is_pointed_out(tmp_path, load, table):
    write(tmp_path, pet_files("d/") | {"d/facts.csv": table})
    assert warned(load("d"), "No table beside the images")
