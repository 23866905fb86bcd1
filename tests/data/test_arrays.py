import gzip

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.data.samples import as_idx, as_npz, noise, warned, write

IMAGES = noise(12, 6, 5)
LABELS = np.arange(12) % 3


@pytest.fixture
def npz(tmp_path):
    def npz(**arrays):
        write(tmp_path, {"d.npz": as_npz(**arrays)})
        return "d.npz"

    return npz


def test_digits_are_scikit_learns_on_a_scale_to_one(load):
    data, digits = load("digits"), load_digits()
    np.testing.assert_allclose(data.inputs(slice(None))[:, 0], digits.images / 16, atol=0.002)
    np.testing.assert_array_equal(data.labels, digits.target)
    assert not data.warnings


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels test_images test_labels",
        "X_train Y_train X_val Y_val",
    ],
)
def test_an_archives_own_split_is_kept(npz, load, keys):
    arrays = (IMAGES[:9], LABELS[:9], IMAGES[9:], LABELS[9:])
    data = load(npz(**dict(zip(keys.split(), arrays, strict=True))))
    np.testing.assert_array_equal(data.features[:, 0], IMAGES)
    np.testing.assert_array_equal(data.labels, LABELS)
    assert data.test.tolist() == [9, 10, 11]
    assert not data.warnings


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (np.array([3, 7, 12])[LABELS], ("3", "7", "12")),
        (np.array([-1.0, 0.0, 1.0])[LABELS], ("-1", "0", "1")),
        (np.array(["ant", "bee", "cow"])[LABELS], ("ant", "bee", "cow")),
        (np.array([b"ant", b"bee", b"cow"])[LABELS], ("ant", "bee", "cow")),
        (LABELS[:, None], ("0", "1", "2")),
        (np.eye(3)[LABELS], ("0", "1", "2")),
    ],
)
def test_labels_in_any_form_are_labels_0_1_2_under_the_users_names(npz, load, labels, names):
    plain, data = load(npz(x=IMAGES, y=LABELS)), load(npz(x=IMAGES, y=labels))
    np.testing.assert_array_equal(data.labels, LABELS)
    assert (data.fingerprint, data.class_names) == (plain.fingerprint, names)


@pytest.mark.parametrize(
    "stored",
    [
        lambda images: images,
        lambda images: images.transpose(0, 2, 3, 1),
        np.asfortranarray,
        lambda images: images.astype(">i8"),
        lambda images: images.astype(np.float32),
        lambda images: images / 255,
    ],
)
def test_images_in_any_order_and_type_give_the_same_inputs(npz, load, stored):
    images = noise(12, 3, 6, 5)
    data = load(npz(x=stored(images), y=LABELS))
    np.testing.assert_allclose(data.inputs(slice(None)), images / 255, rtol=1e-6)


def test_a_sample_that_spans_blocks_keeps_each_image_with_its_label(monkeypatch, npz, load):
    monkeypatch.setattr("fedaudit.data.sources.arrays._BLOCK_BYTES", 100)
    labels = np.arange(60, dtype=np.uint8) % 3
    data = load(npz(x=labels.repeat(25).reshape(60, 5, 5), y=labels), limit=21, image_size=7)
    assert data.features.shape == (21, 1, 7, 7)
    np.testing.assert_array_equal(data.features[:, 0, 0, 0], data.labels)


def test_rows_are_used_as_they_are_unless_the_spec_standardises_them(npz, load):
    rows = np.random.default_rng(0).normal(500, 50, (12, 2))
    source = npz(x=rows, y=LABELS)
    raw, scaled = load(source), load(source, standardize=True)
    np.testing.assert_allclose(raw.features, rows, rtol=1e-6)
    assert warned(raw, "data.standardize")
    np.testing.assert_allclose(scaled.features[scaled.test].std(axis=0), 1, rtol=1e-5)


def test_further_arrays_are_groups_and_sites_or_else_pointed_out(npz, load):
    source = npz(x=IMAGES, y=LABELS, patient=np.arange(12) // 2, ward=np.repeat(["N", "S"], 6))
    assert warned(load(source), "not read: patient, ward")
    data = load(source, group="patient", site="ward")
    assert (data.groups.tolist(), data.site_names) == ([n // 2 for n in range(12)], ("N", "S"))
    assert not warned(data, "not read")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": IMAGES, "arr_1": LABELS}, "Name them x and y"),
        ({"x": IMAGES}, "no array 'y'"),
        ({"x": IMAGES, "y": LABELS[:11]}, "11 values, for 12 records"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "it is empty"),
        ({"x": IMAGES, "y": LABELS / 2}, "record 1 has the label 0.5"),
        ({"x": IMAGES, "y": np.where(LABELS == 2, np.nan, 1)}, "record 2 has the label nan"),
        ({"x": IMAGES, "y": np.array(["a", "b", " "])[LABELS]}, "record 2 has the label ' '"),
        ({"x": IMAGES, "y": np.ones((12, 3))}, "record 0 is in no class, or in several"),
        ({"x": np.where(LABELS == 2, np.nan, 1), "y": LABELS}, "record 2 holds a NaN"),
        ({"x": IMAGES.astype(str), "y": LABELS}, "not real numbers"),
    ],
)
def test_arrays_that_are_no_data_set_are_refused(npz, refusal, arrays, message):
    assert message in refusal(npz(**arrays))


@pytest.mark.parametrize(("ending", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_idx_files_gzipped_or_not(tmp_path, load, ending, pack):
    files = {
        "t10k-images-idx3-ubyte": IMAGES[9:],
        "t10k-labels-idx1-ubyte": LABELS[9:],
        "train-images-idx3-ubyte": IMAGES[:9],
        "train-labels-idx1-ubyte": LABELS[:9],
    }
    write(tmp_path / "d", {name + ending: pack(as_idx(array)) for name, array in files.items()})
    data = load("d")
    np.testing.assert_array_equal(data.features[:, 0], IMAGES)
    np.testing.assert_array_equal(data.labels, LABELS)
    assert data.test.tolist() == [9, 10, 11]
    assert len(load(f"d/train-images-idx3-ubyte{ending}")) == 9


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images-idx3-ubyte": as_idx(IMAGES)[:-1]}, "cut short"),
        ({"images-idx3-ubyte": b"<html>"}, "not an IDX file"),
        ({"images-idx3-ubyte": as_idx(IMAGES[:5])}, "12 labels, for 5 images"),
        ({}, "its file of images is missing"),
    ],
)
def test_a_broken_idx_pair_is_refused(tmp_path, refusal, files, message):
    write(tmp_path / "d", {"labels-idx1-ubyte": as_idx(LABELS), **files})
    assert message in refusal("d")


def test_two_sets_of_idx_files_in_one_folder_are_refused(tmp_path, refusal):
    for name in ("emnist-digits-train", "emnist-digits-test", "emnist-letters-train"):
        arrays = {"images-idx3-ubyte": IMAGES, "labels-idx1-ubyte": LABELS}
        write(tmp_path / "d", {f"{name}-{end}": as_idx(array) for end, array in arrays.items()})
    assert "emnist-digits, emnist-letters" in refusal("d")


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "records",
    [
        RNG.integers(200, size=(12, 3, 2)),
        RNG.integers(200, size=(12, 10, 5), dtype=np.uint8),
        RNG.integers(5000, size=(12, 16, 16)),
        RNG.integers(30_000, size=(12, 20), dtype=np.uint16),
        RNG.normal(size=(12, 48, 17)).cumsum(axis=1).astype(np.float32),
        RNG.normal(size=(12, 8, 8, 8)).astype(np.float32),
        RNG.integers(-1000, 1000, size=(12, 1, 6, 8, 8), dtype=np.int16),
    ],
    ids=["visits", "bytes", "square", "tokens", "series", "volumes", "ct"],
)
def test_what_is_no_image_reaches_the_model_in_its_own_shape_and_type(npz, load, records):
    given = load(npz(x=records, y=LABELS)).inputs(slice(None))
    np.testing.assert_array_equal(given, records)
    assert given.dtype == (np.float32 if records.dtype.kind == "f" else np.int64)


def test_where_images_and_codes_look_alike_the_spec_decides(npz, load):
    codes = noise(12, 8, 8) % 50
    source = npz(x=codes, y=LABELS)
    assert warned(load(source), "data.images = false")
    np.testing.assert_array_equal(load(source, images=False).inputs(slice(None)), codes)
    pixels = load(source, images=True).features
    assert (pixels.shape[1:], pixels.dtype) == ((1, 8, 8), np.uint8)


@pytest.mark.parametrize("stray", [256, -1, 0.5, 1e6])
@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_one_training_pixel_does_not_change_how_other_records_are_encoded(npz, load, stray, shape):
    images, labels = noise(24, *shape), np.arange(24) % 2
    changed = images.astype(type(stray))
    changed[0, 0, 0] = stray
    plain, data = (
        load(npz(x_train=x[:12], y_train=labels[:12], x_test=x[12:], y_test=labels[12:]))
        for x in (images, changed)
    )
    np.testing.assert_array_equal(data.inputs(slice(1, None)), plain.inputs(slice(1, None)))
    assert warned(data, "1 image were clipped")


def test_flags_and_numbers_keep_their_columns(npz, load, refusal):
    flags = np.array([[1, 0, 1], [0, 0, 0], [np.nan, 1, -1]])[LABELS]
    source = npz(x=IMAGES, y=flags, days=LABELS * 1.5, cost=LABELS * 900)
    assert "data.uncertain_labels" in refusal(source, reads="flags")
    data = load(source, reads="flags", uncertain_labels="yes", classes=["a", "b", "c"])
    np.testing.assert_array_equal(data.targets, np.abs(flags))
    assert data.target_names == ("a", "b", "c")
    data = load(source, reads="numbers", label=["days", "cost"])
    np.testing.assert_array_equal(data.targets, LABELS[:, None] * [1.5, 900])
    assert "record 2 has the label nan" in refusal(source, reads="numbers")


def test_further_arrays_can_be_further_inputs(npz, load):
    source = npz(x=IMAGES, y=LABELS, age=np.arange(12.0), codes=noise(12, 3))
    data = load(source, features=["age", "codes"], image_size=4)
    assert data.input_shape == (1, 4, 4)
    np.testing.assert_array_equal(data.extra_features[0][:, 0], np.arange(12))
    np.testing.assert_array_equal(data.extra_features[1], noise(12, 3))
    assert data.fingerprint != load(source, features=["age"], image_size=4).fingerprint
