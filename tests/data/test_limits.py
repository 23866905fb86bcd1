import io
import struct
import zipfile
import zlib

import numpy as np
import pytest

from tests.data.samples import (
    ROLES,
    as_csv,
    as_excel,
    as_idx,
    as_image,
    as_npz,
    as_parquet,
    as_zip,
    noise,
    patient_rows,
    pet_files,
    write,
)

CENTRAL_ENTRY = b"PK\x01\x02"


def png_claiming(side):
    png = as_image(noise(8, 8))
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def npy_claiming(*shape):
    file = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def with_field(archive, offset, value):
    """The ZIP with this value at this offset of each entry in its directory."""
    head, *entries = archive.split(CENTRAL_ENTRY)
    start = offset - len(CENTRAL_ENTRY)
    changed = [entry[:start] + value + entry[start + len(value) :] for entry in entries]
    return CENTRAL_ENTRY.join([head, *changed])


@pytest.mark.parametrize("side", [9000, 100_000])
def test_an_image_of_too_many_pixels_is_refused_from_its_header(tmp_path, refusal, side):
    write(tmp_path / "d", pet_files() | {"cat/vast.png": png_claiming(side)})
    assert "80,000,000" in refusal("d")


@pytest.mark.parametrize(
    ("entries", "message"), [(3, "the limit is 2 GiB"), (20, "the limit is 64 GiB")]
)
def test_a_zip_that_would_unpack_too_large_is_refused(tmp_path, refusal, entries, message):
    archive = as_zip({f"{entry % 2}/{entry}.png": b"" for entry in range(entries)})
    write(tmp_path, {"d.zip": with_field(archive, 24, struct.pack("<I", 4_000_000_000))})
    assert message in refusal("d.zip")


def test_a_workbook_that_would_unpack_too_large_is_refused(tmp_path, refusal):
    book = with_field(as_excel(data=patient_rows()), 24, struct.pack("<I", 4_000_000_000))
    write(tmp_path, {"d.xlsx": book})
    assert "the limit is 2 GiB" in refusal("d.xlsx")


def test_an_entry_that_understates_its_size_is_not_read_past_it(tmp_path, refusal):
    write(tmp_path, {"d.zip": with_field(as_zip(pet_files()), 24, struct.pack("<I", 10))})
    assert "Bad CRC" in refusal("d.zip")


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ((10**9, 28, 28), (10**9,), "the limit is 64 GiB"),
        ((10**9, 1), (10**9,), "200,000,000 cells"),
    ],
)
def test_vast_arrays_are_refused_from_their_headers(tmp_path, refusal, images, labels, message):
    write(
        tmp_path,
        {"d.npz": as_zip({"x.npy": npy_claiming(*images), "y.npy": npy_claiming(*labels)})},
    )
    assert message in refusal("d.npz")


def test_images_are_not_scaled_up_past_the_limit(tmp_path, refusal):
    images, labels = as_idx(noise(20_000, 2, 2)), as_idx(np.arange(20_000) % 2)
    write(tmp_path / "d", {"images-idx3-ubyte": images, "labels-idx1-ubyte": labels})
    assert "a smaller data.image_size" in refusal("d", image_size=2048)


@pytest.mark.parametrize("saved", [as_csv, as_parquet, lambda rows: as_excel(data=rows)])
def test_a_table_of_too_many_cells_is_refused(monkeypatch, tmp_path, refusal, saved):
    monkeypatch.setattr("fedaudit.data.limits.MAX_TABLE_CELLS", 100)
    write(tmp_path, {"t.data": saved(patient_rows())})
    assert "more than 100 cells" in refusal("t.data", **ROLES)


@pytest.mark.parametrize(
    "name", ["../x.png", "cat/../../x.png", "..\\x.png", "{}/x.png", "C:x.png"]
)
def test_a_zip_entry_that_points_outside_is_refused(tmp_path, store, refusal, name):
    write(tmp_path, {"in/d.zip": as_zip(pet_files() | {name.format(tmp_path): b""})})
    assert "points outside the archive" in refusal("in/d.zip")
    assert [*tmp_path.rglob("*.png"), *store.iterdir()] == []


def test_a_manifest_in_a_zip_reaches_no_file_outside_it(tmp_path, refusal):
    rows = [["file", "label"], ["../cat/0.png", "a"], [tmp_path / "dog/3.png", "b"]]
    write(tmp_path, pet_files() | {"d.zip": as_zip({"manifest.csv": as_csv(rows)})})
    assert refusal("d.zip").count("there is no file") == 2


def test_a_link_in_a_zip_is_not_followed(tmp_path, refusal):
    write(tmp_path, pet_files() | {"d.zip": as_zip(pet_files())})
    link = zipfile.ZipInfo("cat/link.png")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(tmp_path / "d.zip", "a") as archive:
        archive.writestr(link, str(tmp_path / "cat/0.png"))
    assert "link.png: it is not an image" in refusal("d.zip")


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (with_field(as_zip(pet_files()), 8, b"\x01"), "encrypted"),
        (with_field(as_zip(pet_files()), 10, b"\x09"), "other than Deflate"),
        (as_zip(pet_files() | {"cat/./0.png": b""}), "two entries named"),
    ],
    ids=["encrypted", "Deflate64", "one name twice"],
)
def test_a_zip_that_is_not_plain_is_refused(tmp_path, refusal, archive, message):
    write(tmp_path, {"d.zip": archive})
    assert message in refusal("d.zip")


@pytest.mark.parametrize("key", ["x", "y"])
def test_an_object_array_is_refused(tmp_path, refusal, key):
    arrays = {"x": noise(4, 2), "y": np.arange(4) % 2}
    write(tmp_path, {"d.npz": as_npz(**arrays | {key: arrays[key].astype(object)})})
    assert f"array '{key}': it holds pickled Python objects" in refusal("d.npz")


@pytest.mark.parametrize("name", ["d.pkl", "d.pt", "d.joblib"])
def test_a_pickle_is_refused(tmp_path, refusal, name):
    write(tmp_path, {name: b"\x80\x04N."})
    assert "it is a pickle" in refusal(name)
