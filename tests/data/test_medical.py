"""DICOM, NIfTI and TIFF against their specifications, and against each other."""

import struct
from io import BytesIO

import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import get_decoder

from tests.data.samples import as_dicom, as_image, as_nifti, noise, write

STORED = noise(5, 6, 7, dtype=np.uint16) % 2000
WINDOW = [-1000.0, 1000.0]
EXPECTED = np.clip(STORED - 24.0, 0, 2000) / 2000
RESCALE = {"RescaleSlope": 1, "RescaleIntercept": -1024}
AXIAL = [1, 0, 0, 0, 1, 0]


@pytest.fixture
def read(tmp_path, load):
    """What the model is given of each of these files."""

    def read(files, **keys):
        write(
            tmp_path / "d",
            {f"{n % 2}/{n}{name}": content for n, (name, content) in enumerate(files * 2)},
        )
        rows = [f"{n % 2}/{n}{name},{n % 2}" for n, (name, _) in enumerate(files * 2)]
        write(tmp_path / "d", {"m.csv": "\n".join(["file,label", *rows])})
        return load("d", **keys).inputs(np.arange(len(files)))[:, 0]

    return read


def item(**tags):
    found = Dataset()
    found.update(tags)
    return found


def group(macro, **tags):
    return item(**{macro: [item(**tags)]})


def test_a_rescale_in_the_functional_groups_gives_the_pixels_of_classic_ct(read):
    macro = "PixelValueTransformationSequence"
    shared = as_dicom(STORED, SharedFunctionalGroupsSequence=[group(macro, **RESCALE)])
    shifts = np.arange(5, dtype=np.uint16)
    frames = [group(macro, RescaleSlope=1, RescaleIntercept=-1024 - int(n)) for n in shifts]
    own = as_dicom(STORED + shifts[:, None, None], PerFrameFunctionalGroupsSequence=frames)
    files = [(".dcm", content) for content in (as_dicom(STORED[2], **RESCALE), shared, own)]
    np.testing.assert_allclose(read(files, window=WINDOW), [EXPECTED[2]] * 3, atol=1e-4)


def test_frames_are_put_in_the_order_of_their_positions(read):
    order = [3, 0, 4, 1, 2]
    scan = as_dicom(
        STORED[order],
        SharedFunctionalGroupsSequence=[
            group("PlaneOrientationSequence", ImageOrientationPatient=AXIAL)
        ],
        PerFrameFunctionalGroupsSequence=[
            group("PlanePositionSequence", ImagePositionPatient=[0, 0, 2 * z]) for z in order
        ],
        **RESCALE,
    )
    volume = as_nifti(STORED.T - 1024.0, np.diag([-1.0, -1, 2, 1]))
    found = read([(".dcm", scan), (".nii", volume)], window=WINDOW, volumes=True)
    np.testing.assert_allclose(found, [EXPECTED] * 2, atol=1e-4)


@pytest.mark.parametrize(
    "plane", [AXIAL, [1, 0, 0, 0, 0, -1], [0, 1, 0, 0, 0, -1]], ids=["axial", "coronal", "sagittal"]
)
def test_one_slice_is_alike_in_dicom_and_in_nifti_however_it_is_stored(read, plane):
    """DICOM's axes point left and back, and NIfTI's right and forward."""
    along, down = np.reshape(plane, (2, 3))
    affine = np.eye(4)
    affine[:3, :3] = np.array([along, down, np.cross(along, down)]).T * [[-1], [-1], [1]]
    values = STORED[0] - 1024.0
    mirrored = np.concatenate([-along, down]).tolist()
    files = [
        (".dcm", as_dicom(STORED[0], ImageOrientationPatient=plane, **RESCALE)),
        (".dcm", as_dicom(STORED[0, :, ::-1].copy(), ImageOrientationPatient=mirrored, **RESCALE)),
        (".nii", as_nifti(values.T[..., None], affine)),
        (".nii", as_nifti(values[::-1].T[..., None], affine * [1, -1, 1, 1])),
    ]
    np.testing.assert_allclose(read(files, window=WINDOW), [EXPECTED[0]] * 4, atol=1e-4)


def test_padding_is_black_and_no_part_of_the_range(read):
    values = np.array([[-2000, 0], [50, 100]], np.int16)
    file = dcmread(BytesIO(as_dicom(values)))
    file.add_new("PixelPaddingValue", "SS", -2000)
    file.save_as(content := BytesIO())
    np.testing.assert_allclose(
        read([(".dcm", content.getvalue())]), [[[0, 0], [0.5, 1]]], atol=1e-4
    )


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.RLELossless])
def test_lossless_compression_changes_no_pixel(read, syntax):
    values = STORED[0].repeat(8, axis=0).repeat(8, axis=1)
    file = dcmread(BytesIO(plain := as_dicom(values)))
    file.compress(syntax)
    file.save_as(content := BytesIO())
    np.testing.assert_array_equal(*read([(".dcm", plain), (".dcm", content.getvalue())]))


def test_a_compression_with_no_decoder_names_the_one_to_install(tmp_path, refusal):
    if get_decoder(uid.JPEGLosslessSV1).is_available:
        pytest.skip("a decoder for JPEG Lossless is installed")
    file = dcmread(BytesIO(as_dicom(STORED[0])))
    file.compress(uid.RLELossless)
    file.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    file.save_as(content := BytesIO())
    write(tmp_path / "d", dict.fromkeys(["a/1.dcm", "b/2.dcm"], content.getvalue()))
    (line,) = refusal("d").splitlines()
    assert "JPEG Lossless" in line
    assert "pip install pylibjpeg" in line


def tiff(values, *, white_is_zero=False):
    """One uncompressed strip, written from the TIFF 6.0 specification."""
    order = ">" if values.dtype.byteorder == ">" else "<"
    fields = {
        256: values.shape[1],
        257: values.shape[0],
        258: 8 * values.itemsize,
        259: 1,
        262: int(not white_is_zero),
        273: 8,
        278: values.shape[0],
        279: values.nbytes,
        339: "uif".index(values.dtype.kind) + 1,
    }
    head = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + values.nbytes)
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in fields.items()]
    count = struct.pack(f"{order}H", len(entries))
    return b"".join([head, values.tobytes(), count, *entries, bytes(4)])


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
def test_a_tiff_in_which_white_is_zero_is_read_as_a_viewer_shows_it(read, dtype):
    shown = noise(6, 8, dtype=np.dtype(dtype).newbyteorder("="))
    files = [(".tif", tiff((~shown).astype(dtype), white_is_zero=True)), (".png", as_image(shown))]
    np.testing.assert_array_equal(*read(files))


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", "<i4", "<f4"])
def test_signed_and_floating_point_tiffs_are_windowed_in_their_own_values(read, dtype):
    values = np.array([[-100, -50], [0, 100]])
    found = read([(".tif", tiff(values.astype(dtype)))], window=[-100.0, 100.0])
    np.testing.assert_allclose(found[0], (values + 100) / 200, atol=1e-4)


def test_patient_ids_make_the_groups(tmp_path, load, refusal):
    files = {f"{n % 2}/{n}.dcm": as_dicom(STORED[0], PatientID=f"P{n // 2}") for n in range(8)}
    write(tmp_path / "d", files)
    assert 'data.group = "PatientID"' in load("d").parted_people
    assert load("d", group="PatientID").groups.tolist() == [0, 1, 2, 3] * 2
    write(tmp_path, {"d/m.csv": "\n".join(["file", *files])})
    assert load("d", group="PatientID").groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    write(tmp_path, {"d/0/0.dcm": as_dicom(STORED[0])})
    assert "0.dcm: it is no DICOM file with a PatientID" in refusal("d", group="PatientID")
