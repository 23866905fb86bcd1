import gzip
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.data.samples import as_dicom, as_image, as_nifti, noise, warned, write

GREY = noise(8, 8)
RAMP = np.arange(64, dtype=np.uint16).reshape(8, 8)


@pytest.fixture
def beside(tmp_path):
    """A source of this file and, in a second class, another like it."""

    def beside(name, content, other=None):
        second = {f"b/{name}": content} if other is None else {"b/other.png": as_image(other)}
        write(tmp_path / "d", {f"a/{name}": content, **second})
        return "d"

    return beside


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return as_image(np.rot90(GREY).copy(), exif=exif)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(
            (f"{mode}.png", as_image(Image.fromarray(GREY).convert(mode)))
            for mode in ("RGB", "RGBA", "LA", "P")
        ),
        ("plain.tif", as_image(GREY, "TIFF")),
        ("deep.png", as_image(GREY.astype(np.uint16) * 257)),
        ("really_a_bmp.jpg", as_image(GREY, "BMP")),
        ("turned.png", turned()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_picture_is_one_record_however_it_was_saved(beside, load, name, content):
    np.testing.assert_array_equal(load(beside(name, content, GREY)).features, [[GREY], [GREY]])


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_keeps_its_colour(beside, load, mode):
    jpeg = as_image(Image.new("RGB", (8, 8), (200, 40, 10)).convert(mode), "JPEG")
    np.testing.assert_allclose(
        load(beside("x.JPEG", jpeg)).features[0, :, 0, 0], [200, 40, 10], atol=3
    )


@pytest.mark.parametrize(("kind", "order"), [("PNG", "<"), ("TIFF", "<"), ("TIFF", ">")])
def test_sixteen_bits_are_kept_and_eight_are_brought_to_their_scale(beside, load, kind, order):
    deep = noise(8, 8, dtype=np.uint16)
    data = load(beside(f"x.{kind}", as_image(deep.astype(f"{order}u2"), kind), GREY))
    np.testing.assert_allclose(data.inputs([0, 1])[:, 0], [deep / 65535, GREY / 255], rtol=1e-6)


def test_dim_sixteen_bit_images_are_pointed_out_until_a_window_is_set(beside, load):
    source = beside("x.png", as_image(RAMP))
    assert warned(load(source), "data.window")
    data = load(source, window=[0.0, 63.0])
    np.testing.assert_allclose(data.inputs([0])[0, 0], RAMP / 63, atol=1e-4)
    assert not warned(data, "data.window")


def test_grey_beside_colour_is_colour_unless_the_spec_says_grey(beside, load):
    colour = noise(8, 8, 3)
    source = beside("x.png", as_image(GREY), colour)
    np.testing.assert_array_equal(load(source).features, [[GREY] * 3, colour.transpose(2, 0, 1)])
    expected = np.asarray(Image.fromarray(colour).convert("L"))
    np.testing.assert_allclose(
        load(source, channels=1).inputs([1])[0, 0], expected / 255, atol=0.005
    )


def test_mixed_sizes_are_scaled_as_pillow_scales_them_and_counted(beside, load):
    large = noise(20, 12)
    source = beside("x.png", as_image(GREY), large)
    expected = np.asarray(Image.fromarray(large).resize((8, 8), Image.Resampling.BILINEAR))
    data = load(source)
    np.testing.assert_allclose(data.inputs([1])[0, 0], expected / 255, atol=0.005)
    assert warned(data, "1 image of another size")
    assert load(source, image_size=5).input_shape == (1, 5, 5)


def test_dicom_is_windowed_in_its_own_units(beside, load):
    scan = as_dicom(RAMP, RescaleSlope=10, RescaleIntercept=-1000)
    data = load(beside("IM0001", scan), window=[-900.0, -500.0])
    expected = np.clip((RAMP * 10.0 - 100) / 400, 0, 1)
    np.testing.assert_allclose(data.inputs([0])[0, 0], expected, atol=1e-4)


def test_dicom_with_white_at_zero_is_inverted(beside, load):
    data = load(beside("x.dcm", as_dicom(RAMP, PhotometricInterpretation="MONOCHROME1")))
    np.testing.assert_allclose(data.inputs([0])[0, 0], 1 - RAMP / 63, atol=1e-4)


@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz", "x.dcm", "x.tif"])
def test_slices_are_evenly_spaced_and_a_volume_is_a_group(beside, load, name):
    stack = np.arange(8, dtype=np.uint16).repeat(4).reshape(8, 2, 2)
    first, *pages = map(Image.fromarray, stack)
    content = {
        "x.nii": as_nifti(stack.T),
        "x.nii.gz": gzip.compress(as_nifti(stack.T)),
        "x.dcm": as_dicom(stack),
        "x.tif": as_image(first, "TIFF", save_all=True, append_images=pages),
    }[name]
    data = load(beside(name, content), slices=3, window=[0.0, 8.0])
    np.testing.assert_allclose(data.inputs([0, 1, 2])[:, 0, 0, 0], [2 / 8, 4 / 8, 6 / 8], atol=1e-4)
    assert data.groups.tolist() == [0, 0, 0, 1, 1, 1]
    assert warned(data, "2 volumes: 3 slices taken from each")


def test_a_volume_gives_the_same_slice_however_its_axes_are_stored(tmp_path, load):
    volume = noise(4, 5, 6)
    affine = np.array([[0, -1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]], float)
    stored = volume[::-1].transpose(2, 0, 1)
    write(tmp_path / "d", {"a/x.nii": as_nifti(volume), "b/x.nii": as_nifti(stored, affine)})
    np.testing.assert_array_equal(*load("d").features)


@pytest.mark.parametrize(
    ("shape", "message"), [((4, 4, 4, 2), "a series of volumes"), ((4, 4, 2), "Lower data.slices")]
)
def test_a_volume_that_cannot_give_the_slices_is_refused(beside, refusal, shape, message):
    assert message in refusal(beside("x.nii", as_nifti(noise(*shape))), slices=3)


@pytest.mark.parametrize(("name", "library"), [("x.dcm", "pydicom"), ("x.nii", "nibabel")])
def test_without_the_extra_it_is_named_once(monkeypatch, beside, refusal, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    assert refusal(beside(name, b"scan")).count("needs the 'medical' extra") == 1


def test_colour_in_one_training_image_voids_epsilon_until_the_spec_gives_channels(tmp_path, load):
    names = ["train/a/1.png", "train/b/2.png", "test/a/3.png", "test/b/4.png"]
    write(tmp_path / "d", dict.fromkeys(names, as_image(GREY)))
    assert not load("d").fitted_on_training
    write(tmp_path / "d", {names[0]: as_image(noise(20, 20, 3))})
    assert "data.channels" in load("d").fitted_on_training[0]
    fixed = load("d", channels=1)
    assert (fixed.fitted_on_training, fixed.input_shape) == ((), (1, 8, 8))
