import gzip
import json

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import as_csv, as_image, as_nifti, as_npz, as_zip, noise, warned, write

MASKS = noise(6, 8, 8) % 3
IMAGES = MASKS * 100 + noise(6, 8, 8, seed=1) % 20
VOLUMES = noise(6, 7, 6, 5) % 3


@pytest.fixture
def masks(load):
    return lambda source, **keys: load(source, reads="mask", **keys)


def pairs(image, mask, saved=MASKS):
    files = {image.format(n): as_image(pixels) for n, pixels in enumerate(IMAGES)}
    return files | {mask.format(n): as_image(pixels) for n, pixels in enumerate(saved)}


def assert_all_read(data):
    np.testing.assert_allclose(data.inputs(slice(None))[:, 0], IMAGES / 255, rtol=1e-6)
    np.testing.assert_array_equal(data.targets, MASKS)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("Segmentation/img/image{}.jpg", "Segmentation/labels/label{}.PNG"),
        ("scan ({}).png", "scan ({})_mask.png"),
        ("case_{}/imaging.png", "case_{}/segmentation.png"),
        ("imagesTr/lung_00{}_0000.png", "labelsTr/lung_00{}.png"),
        ("Task1-2_Input/ISIC_{}.jpg", "Task1_GroundTruth/ISIC_{}_segmentation.png"),
    ],
)
def test_images_and_masks_are_paired_by_their_paths(tmp_path, masks, image, mask):
    write(tmp_path, {"d.zip": as_zip(pairs(image, mask))})
    assert_all_read(data := masks("d.zip"))
    assert (data.target_names, data.warnings) == (("0", "1", "2"), ())


def with_palette(mask):
    image = Image.fromarray(mask).convert("P")
    image.putpalette([0, 0, 0, 0, 200, 0, 90, 0, 0])
    return image


@pytest.mark.parametrize(
    ("save", "names"),
    [
        (lambda mask: mask * 127, ("0", "127", "254")),
        (lambda mask: mask.astype(np.uint16) * 1000, ("0", "1000", "2000")),
        (lambda mask: np.dstack([mask] * 3), ("0", "1", "2")),
        (with_palette, ("0", "1", "2")),
        (
            lambda mask: np.uint8([[0, 0, 0], [0, 0, 255], [255, 0, 0]])[mask],
            ("0", "#0000ff", "#ff0000"),
        ),
    ],
)
def test_a_mask_gives_the_same_classes_however_it_was_saved(tmp_path, masks, save, names):
    write(tmp_path / "d", pairs("images/{}.png", "masks/{}.png", map(save, MASKS)))
    assert_all_read(data := masks("d"))
    assert data.target_names == names


def test_scaling_keeps_a_mask_on_its_image_and_invents_no_class(tmp_path, masks):
    large = (MASKS // 2 * 2).repeat(3, axis=1).repeat(3, axis=2)
    files = {f"images/{n}.png": as_image(mask * 100) for n, mask in enumerate(large)}
    write(tmp_path / "d", files | {f"masks/{n}.png": as_image(m) for n, m in enumerate(large)})
    data = masks("d", image_size=16)
    expected = [Image.fromarray(mask).resize((16, 16), Image.Resampling.NEAREST) for mask in large]
    assert data.target_names == ("0", "2")
    assert (data.targets * 2 == np.array(expected)).mean() > 0.97
    assert ((data.features[:, 0] > 100) == data.targets).mean() > 0.97


def test_soft_masks_are_pointed_out_until_a_threshold_is_set(tmp_path, masks):
    soft = np.where(MASKS, 255 - noise(6, 8, 8) % 20, noise(6, 8, 8) % 20).astype(np.uint8)
    write(tmp_path / "d", pairs("images/{}.png", "masks/{}.png", soft))
    assert warned(masks("d"), "data.mask_threshold")
    np.testing.assert_array_equal(masks("d", mask_threshold=128).targets, MASKS > 0)


def test_no_image_or_mask_is_dropped_in_silence(tmp_path, masks, refusal):
    write(tmp_path / "d", pairs("images/{}.png", "masks/{}.png", MASKS[:5]))
    assert warned(masks("d"), "1 file with no mask")
    write(tmp_path / "d", {"masks/5.png": as_image(MASKS[0, :4])})
    assert "Save the mask on its image's grid" in refusal("d", reads="mask")
    write(tmp_path / "d", {"masks/9.png": as_image(MASKS[0])})
    assert "9.png: it is a mask of no image" in refusal("d", reads="mask")


def test_train_and_test_folders_are_kept_though_their_files_have_the_same_names(tmp_path, masks):
    train = pairs("train/images/{}.png", "train/masks/{}.png")
    write(tmp_path / "d", train | pairs("val/images/{}.png", "val/masks/{}.png", MASKS[::-1]))
    data = masks("d")
    np.testing.assert_array_equal(data.targets[data.test], MASKS[::-1])


def test_masks_are_never_taken_for_a_class_in_silence(tmp_path, load):
    write(tmp_path / "d", pairs("images/{}.png", "masks/{}.png"))
    assert 'task.name = "segmentation"' in load("d").other_task


def test_a_class_that_only_training_masks_have_voids_epsilon_until_it_is_listed(tmp_path, masks):
    arrays = {"x_train": IMAGES, "y_train": MASKS, "x_test": IMAGES, "y_test": MASKS % 2}
    write(tmp_path, {"d.npz": as_npz(**arrays)})
    assert masks("d.npz").fitted_on_training
    listed = masks("d.npz", classes=[0, 2, 1])
    assert not listed.fitted_on_training
    np.testing.assert_array_equal(listed.targets[:6], np.array([0, 2, 1])[MASKS])


@pytest.fixture
def decathlon(tmp_path):
    """Two modalities, which are the mask and its negative, and masks that are stored mirrored."""
    files = {"dataset.json": json.dumps({"labels": {"0": "background", "1": "head", "2": "tail"}})}
    for n, volume in enumerate(VOLUMES):
        scan = as_nifti(np.stack([volume, 2 - volume], axis=3).astype(np.float32))
        files[f"imagesTr/h_{n}.nii.gz"] = files[f"imagesTs/h_9{n}.nii.gz"] = gzip.compress(scan)
        files[f"labelsTr/h_{n}.nii"] = as_nifti(volume[::-1], np.diag([-1.0, 1, 1, 1]))
    write(tmp_path / "d", files)
    return "d"


@pytest.mark.parametrize(
    ("keys", "shape"), [({}, (6, 2, 5, 6, 7)), ({"slices": 2}, (12, 2, 6, 7))], ids=["3-D", "2-D"]
)
def test_the_decathlons_layout_as_volumes_and_as_slices(masks, decathlon, keys, shape):
    data = masks(decathlon, **keys)
    assert (data.features.shape, data.target_names) == (shape, ("background", "head", "tail"))
    np.testing.assert_allclose(data.inputs(slice(None))[:, 0], data.targets / 2, atol=1e-4)
    np.testing.assert_allclose(data.inputs(slice(None))[:, 1], 1 - data.targets / 2, atol=1e-4)
    assert len(np.unique(data.units)) == 6
    assert warned(data, "6 files with no mask")


def test_a_file_for_each_modality_makes_the_channels(tmp_path, masks, refusal):
    for n, volume in enumerate(VOLUMES):
        scans = {"flair": volume, "t1": 2 - volume, "seg": volume}
        write(tmp_path / "d", {f"B_{n}/B_{n}_{end}.nii": as_nifti(v) for end, v in scans.items()})
    data = masks("d")
    expected = np.stack([data.targets / 2, 1 - data.targets / 2], axis=1)
    np.testing.assert_allclose(data.inputs(slice(None)), expected, atol=1e-4)
    (tmp_path / "d/B_3/B_3_t1.nii").rename(tmp_path / "d/B_3/B_3_t2.nii")
    assert "the same modalities" in refusal("d", reads="mask")


@pytest.mark.parametrize(
    ("header", "keys"), [("mask_path", {}), ("label", {}), ("b", {"mask": "b"})]
)
def test_a_manifest_lists_images_and_masks(tmp_path, masks, header, keys):
    rows = [[f"a{n}.png", f"b{n}.png", f"p{n // 2}"] for n in range(6)]
    files = pairs("a{}.png", "b{}.png") | {"m.csv": as_csv([["a", header, "patient"], *rows])}
    write(tmp_path / "d", files)
    assert_all_read(data := masks("d", group="patient", **keys))
    assert (data.groups.tolist(), data.warnings) == ([0, 0, 1, 1, 2, 2], ())


@pytest.mark.parametrize("images", [IMAGES, IMAGES[:, None] / 255, IMAGES[..., None]])
@pytest.mark.parametrize("saved", [MASKS, MASKS[:, None] * 1.0, np.eye(3)[MASKS]])
def test_arrays_of_images_and_masks_in_any_order_of_axes(tmp_path, masks, images, saved):
    write(tmp_path, {"d.npz": as_npz(images=images, masks=saved)})
    assert_all_read(masks("d.npz"))


def test_arrays_of_volumes_get_a_channel(tmp_path, masks):
    write(tmp_path, {"d.npz": as_npz(x=VOLUMES / 2, y=VOLUMES)})
    data = masks("d.npz")
    np.testing.assert_array_equal(data.features[:, 0] * 2, VOLUMES)
    np.testing.assert_array_equal(data.targets, VOLUMES)


@pytest.mark.parametrize(
    "item",
    [
        "Image.fromarray(x), Image.fromarray(y)",
        "{'image': torch.tensor(x)[None] / 255, 'label': torch.tensor(y)[None].float()}",
    ],
)
def test_a_dataset_gives_images_and_masks(tmp_path, masks, item):
    code = (
        "import numpy as np, torch\nfrom PIL import Image\ndef records():\n"
        f"    pairs = np.uint8({np.stack([IMAGES, MASKS], axis=1).tolist()})\n"
        f"    return [({item}) for x, y in pairs]\n"
    )
    write(tmp_path, {"mine.py": code})
    assert_all_read(masks("mine.py:records"))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (MASKS[:, :5], "no mask for images of shape (8, 8)"),
        (MASKS / 4, "data.mask_threshold"),
        (MASKS * 0, "every pixel of every mask is 0"),
        (np.ones((6, 2, 8, 8)), "a pixel is in none or in several"),
    ],
)
def test_arrays_that_are_no_masks_are_refused(tmp_path, refusal, saved, message):
    write(tmp_path, {"d.npz": as_npz(x=IMAGES, y=saved)})
    assert message in refusal("d.npz", reads="mask")


def with_marks(mark):
    """The masks with their top rows not annotated, as saved and as they should be read."""
    is_marked = np.arange(8)[:, None] < 2
    return np.where(is_marked, mark, MASKS.astype(int)), np.where(is_marked, 3, MASKS)


@pytest.mark.parametrize(("mark", "keys"), [(255, {}), (-100, {}), (7, {"ignore_label": 7})])
def test_pixels_that_are_not_annotated_are_no_class(tmp_path, masks, mark, keys):
    saved, expected = with_marks(mark)
    write(tmp_path, {"d.npz": as_npz(images=IMAGES, masks=saved)})
    data = masks("d.npz", **keys)
    assert (data.target_names, data.fitted_on_training) == (("0", "1", "2"), ())
    np.testing.assert_array_equal(data.targets, expected)
    assert len(masks("d.npz", classes=[0, 1, 2, mark]).target_names) == 4


def test_nnunets_label_ignore_is_no_class(tmp_path, masks):
    labels = {"background": 0, "liver": 1, "lesion": 2, "ignore": 3.0}
    files = pairs("imagesTr/c_{}_0000.png", "labelsTr/c_{}.png", np.uint8(with_marks(3)[0]))
    write(tmp_path / "d", files | {"dataset.json": json.dumps({"labels": labels})})
    assert masks("d").target_names == ("background", "liver", "lesion")


def test_masks_of_1_and_masks_of_255_are_one_class(tmp_path, masks):
    saved = (MASKS > 0) * np.array([1, 255] * 3)[:, None, None]
    write(tmp_path, {"d.npz": as_npz(images=IMAGES, masks=saved)})
    np.testing.assert_array_equal(masks("d.npz").targets, MASKS > 0)


@pytest.mark.parametrize("first", ["scan ({})_mask.png", "scan ({})_mask_0.png"])
def test_several_masks_of_an_image_are_joined(tmp_path, masks, first):
    files = pairs("scan ({}).png", first, MASKS * (MASKS == 1))
    files |= pairs("scan ({}).png", "scan ({})_mask_1.png", MASKS * (MASKS == 2))
    write(tmp_path / "d", files)
    assert_all_read(masks("d"))


@pytest.mark.parametrize(("white", "keys"), [(65535, {}), (4095, {"window": [0, 3000]})])
def test_a_16_bit_pgm_is_read_as_a_png_is(tmp_path, masks, white, keys):
    images = IMAGES.astype(np.uint16) * np.arange(5, 11, dtype=np.uint16)[:, None, None]
    for folder, arrays in (("images", images), ("masks", MASKS.astype(np.uint16))):
        for n, array in enumerate(arrays):
            pgm = b"P5 8 8 %d\n" % white + array.astype(">u2").tobytes()
            write(tmp_path, {f"a/{folder}/{n}.pgm": pgm, f"b/{folder}/{n}.png": as_image(array)})
    one, other = masks("a", **keys), masks("b", **keys)
    assert (one.fingerprint, one.target_names) == (other.fingerprint, other.target_names)
