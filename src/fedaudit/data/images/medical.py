"""DICOM files and NIfTI volumes, through the `medical` extra."""

import gzip
import io
import math

import numpy as np

from fedaudit.data.images.pixels import OpenImage, windowed
from fedaudit.data.limits import MAX_FILE_BYTES, check_bytes, check_pixels
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError, missing_extra

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
NIFTI_SUFFIXES = (".nii", ".nii.gz")
DICOM_MARK_END = 132

_GZIP_MARK = b"\x1f\x8b"
_NIFTI2_HEADER_BYTES = 540


def has_dicom_mark(content: bytes) -> bool:
    return content[DICOM_MARK_END - 4 : DICOM_MARK_END] == b"DICM"


def open_dicom(content: bytes, place: str, window: list[float] | None) -> OpenImage:
    try:
        import pydicom
        from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
        from pydicom.pixels.utils import pixel_array
    except ImportError:
        raise missing_extra("data.source", "reading DICOM", "medical") from None

    file = pydicom.dcmread(io.BytesIO(content), force=True)
    if "Rows" not in file or "Columns" not in file:
        raise InputError.at(place, "it holds no DICOM image", "Remove it")
    check_pixels(place, file.Rows, file.Columns)
    if "TransferSyntaxUID" not in file.file_meta:
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    colours = file.get("PhotometricInterpretation")

    def slice_at(index: int) -> Array:
        values: Array = pixel_array(file, index=index)
        if colours == "PALETTE COLOR":
            values = apply_color_lut(values, file)
        if values.ndim == 3:
            values = values.transpose(2, 0, 1)[:3]
            return values if values.dtype == np.uint8 else windowed(values, window)
        pixels = windowed(apply_modality_lut(values, file)[None], window)
        return ~pixels if colours == "MONOCHROME1" else pixels

    return OpenImage(
        int(file.get("NumberOfFrames") or 1), slice_at, str(file.get("PatientID") or "")
    )


def open_nifti(content: bytes, place: str, window: list[float] | None) -> OpenImage:
    """Axial slices from the feet up, with the front at the top, however the volume is stored."""
    try:
        import nibabel
    except ImportError:
        raise missing_extra("data.source", "reading NIfTI", "medical") from None

    if content.startswith(_GZIP_MARK):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES + 1)
        check_bytes(place, len(content), MAX_FILE_BYTES)
    sizes = (int.from_bytes(content[:4], "little"), int.from_bytes(content[:4], "big"))
    kind = nibabel.Nifti2Image if _NIFTI2_HEADER_BYTES in sizes else nibabel.Nifti1Image
    image = kind.from_bytes(content)
    shape = (*image.shape, 1, 1)[:3]
    if math.prod(image.shape) != math.prod(shape):
        cause = f"its shape is {image.shape}, which is a series of volumes"
        raise InputError.at(place, cause, "Save one volume in each file")
    if math.prod(shape) > len(content):
        raise InputError.at(place, "it is cut short", "Save or copy it again")
    volume = np.asarray(image.dataobj).reshape(shape)
    if min(shape) > 1:
        axes = nibabel.io_orientation(image.affine)  # type: ignore[no-untyped-call]
        volume = nibabel.apply_orientation(volume, axes)  # type: ignore[no-untyped-call]
    else:
        volume = np.moveaxis(volume, int(np.argmin(shape)), 2)
    check_pixels(place, *volume.shape[:2])
    return OpenImage(
        volume.shape[2], lambda index: windowed(np.rot90(volume[..., index])[None], window)
    )
