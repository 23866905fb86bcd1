"""DICOM files and NIfTI volumes, through the `medical` extra.

Both are turned to the radiologist's view, so a scan gives the same slices in either format.
Sections that are cited are those of DICOM PS3.3.
"""

import gzip
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import permutations
from types import ModuleType
from typing import IO, Any, Self

import numpy as np

from fedaudit.data.images.pixels import OpenImage, windowed
from fedaudit.data.limits import MAX_FILE_BYTES, check_bytes, check_pixels
from fedaudit.support.arrays import Array, Floats
from fedaudit.support.errors import InputError, missing_extra

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
NIFTI_SUFFIXES = (".nii", ".nii.gz")
DICOM_MARK_END = 132

_GZIP_MARK = b"\x1f\x8b"
_NIFTI2_HEADER_BYTES = 540
_MOST_MODALITIES = 16

_LEFT, _BACK, _HEAD = range(3)
_RAS_TO_LPS = np.array([-1, -1, 1])
# By the direction across the slices: where the slices, the rows and the columns run, and whether
# the rows run against their direction.
_VIEWS = {
    _HEAD: ((_HEAD, _BACK, _LEFT), False),
    _BACK: ((_BACK, _HEAD, _LEFT), True),
    _LEFT: ((_LEFT, _HEAD, _BACK), True),
}


@dataclass(frozen=True)
class _Turn:
    """How a stored volume becomes slices, rows and columns as a radiologist sees them."""

    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    @classmethod
    def of(cls, directions: Floats, shape: tuple[int, ...]) -> Self:
        """Find the turn, given each stored axis's direction in DICOM's terms: left, back, head.

        A volume is cut axially, and a single slice stays in its own plane.
        """
        nearness = np.abs(directions) / (np.linalg.norm(directions, axis=1, keepdims=True) + 1e-12)
        along = max(permutations(range(3)), key=lambda axes: nearness[axes, (0, 1, 2)].sum())
        view, is_head_up = _VIEWS[along.index(shape.index(1)) if 1 in shape else _HEAD]
        axes = tuple(along[direction] for direction in view)
        flips = (directions[axes, view] < 0) ^ (False, is_head_up, False)
        return cls(axes, tuple(flips.tolist()))

    @property
    def unless_none(self) -> Self | None:
        return None if self == _Turn() else self

    def __call__(self, volume: Array) -> Array:
        """Turn an array that has channels before its three stored axes."""
        turned = volume.transpose(0, *(axis + 1 for axis in self.axes))
        return np.flip(turned, tuple(axis for axis, flip in enumerate(self.flips, 1) if flip))


def has_dicom_mark(content: bytes) -> bool:
    return content[DICOM_MARK_END - 4 : DICOM_MARK_END] == b"DICM"


def is_dicom(name: str, content: bytes) -> bool:
    return has_dicom_mark(content) or name.lower().endswith(DICOM_SUFFIXES)


def _pydicom() -> ModuleType:
    try:
        import pydicom.pixels
    except ImportError:
        raise missing_extra("data.source", "reading DICOM", "medical") from None
    return pydicom


def dicom_patient(file: IO[bytes]) -> str:
    """Return the file's PatientID, read without its pixels."""
    tags = ["PatientID"]
    header = _pydicom().dcmread(file, force=True, stop_before_pixels=True, specific_tags=tags)
    return str(header.get("PatientID") or "").strip()


def open_dicom(content: bytes, place: str) -> OpenImage:
    pydicom = _pydicom()
    file = pydicom.dcmread(io.BytesIO(content), force=True)
    if "Rows" not in file or "Columns" not in file:
        raise InputError.at(place, "it holds no DICOM image", "Remove it")
    check_pixels(place, file.Rows, file.Columns)
    if "TransferSyntaxUID" not in file.file_meta:
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    frames = int(file.get("NumberOfFrames") or 1)
    check_bytes(place, frames * file.Rows * file.Columns, MAX_FILE_BYTES)
    order, turn = _geometry(file, frames)
    shape = [(frames, file.Rows, file.Columns)[axis] for axis in turn.axes]

    def stack(indices: list[int]) -> Array:
        return turn(np.stack([_frame(file, index) for index in indices], axis=1))

    whole: Callable[[], Array] = cache(partial(stack, order))

    def slice_at(index: int) -> Array:
        if turn.axes[0] != 0:
            return whole()[:, index]
        return stack([order[-1 - index if turn.flips[0] else index]])[:, 0]

    is_inverted = file.get("PhotometricInterpretation") == "MONOCHROME1"
    return OpenImage(shape[0], slice_at, is_inverted, turn.unless_none)


def _holder(file: Any, index: int, macro: str) -> Any:
    """Return what holds a frame's attributes: its functional groups (C.7.6.16), or the file."""
    own = (file.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1]
    for groups in (*own, *(file.get("SharedFunctionalGroupsSequence") or [])):
        if groups.get(macro):
            return groups.get(macro)[0]
    return file


def _geometry(file: Any, frames: int) -> tuple[list[int], _Turn]:
    """Return the order of the frames and their turn. Frames that are no volume keep their order."""
    stored = list(range(frames))
    plane = _holder(file, 0, "PlaneOrientationSequence").get("ImageOrientationPatient")
    if np.shape(plane) != (6,) or not np.any(normal := np.cross(plane[:3], plane[3:])):
        return stored, _Turn()
    directions = np.array([normal, plane[3:], plane[:3]], dtype=float)
    if "PerFrameFunctionalGroupsSequence" in file:
        holders = (_holder(file, index, "PlanePositionSequence") for index in stored)
        heights = [np.dot(each.get("ImagePositionPatient") or 0, normal).sum() for each in holders]
        if len(set(heights)) == frames:
            shape = (frames, file.Rows, file.Columns)
            return np.argsort(heights).tolist(), _Turn.of(directions, shape)
    turn = _Turn.of(directions, (1, file.Rows, file.Columns))
    return stored, _Turn(turn.axes, (False, *turn.flips[1:]))


def _frame(file: Any, index: int) -> Array:
    pixels = _pydicom().pixels
    try:
        values: Array = pixels.pixel_array(file, index=index)
    except RuntimeError:
        _require_decoder(file)
        raise
    bits = file.get("BitsStored")
    if file.get("PhotometricInterpretation") == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, file)
        bits = 8 * values.itemsize
    if values.ndim == 3:
        values = values.transpose(2, 0, 1)[:3]
        return values if values.dtype == np.uint8 else windowed(values, (0, 2**bits - 1))
    rescale = _holder(file, index, "PixelValueTransformationSequence")
    measured: Array = pixels.apply_modality_lut(values, rescale).astype(np.float64)
    # Padding lies outside the scan, and is no part of the image's range (C.7.5.1.1.2).
    if isinstance(padding := file.get("PixelPaddingValue"), int):
        low, high = sorted([padding, file.get("PixelPaddingRangeLimit", padding)])
        measured[(low <= values) & (values <= high)] = np.nan
    return measured[None]


def _require_decoder(file: Any) -> None:
    """Name the package to install, if the file's compression is what stopped its decoding."""
    pydicom, syntax = _pydicom(), file.file_meta.TransferSyntaxUID
    plugins = set(pydicom.pixels.get_decoder(syntax).available_plugins)
    need = f"DICOM in the transfer syntax '{syntax.name}'"
    if syntax in pydicom.uid.JPEGLSTransferSyntaxes and not plugins:
        raise missing_extra("data.source", need, "medical") from None
    # No extra brings these: one is under the GPL, and the other can crash on a damaged file.
    remedy = "Run: pip install pylibjpeg pylibjpeg-libjpeg (GPL 3)"
    if syntax == pydicom.uid.JPEGExtended12Bit:
        is_lacking = file.get("BitsStored") != 8 and "pylibjpeg" not in plugins
    else:
        is_lacking = syntax.is_compressed and not plugins
        if syntax in pydicom.uid.JPEGTransferSyntaxes:
            remedy += ", or pip install python-gdcm (Apache 2.0)"
        else:
            remedy = "Run: pip install pylibjpeg pylibjpeg-openjpeg"
    if is_lacking:
        raise InputError.at("data.source", f"{need} needs a decoder", remedy) from None


def open_nifti(content: bytes, place: str, *, has_modalities: bool = False) -> OpenImage:
    """Open a NIfTI file. With `has_modalities`, a fourth axis holds the channels."""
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
    if math.prod(image.shape[3:]) > (_MOST_MODALITIES if has_modalities else 1):
        cause = f"its shape is {image.shape}, which is a series of volumes"
        raise InputError.at(place, cause, "Save one volume in each file")
    if math.prod(image.shape) > len(content):
        raise InputError.at(place, "it is cut short", "Save or copy it again")
    stored = np.asarray(image.dataobj).reshape(*shape, -1)
    if stored.dtype.kind == "c":
        raise InputError.at(place, "it holds complex numbers", "Save their magnitude")
    is_colour = stored.dtype.names is not None
    channels = np.stack([stored[name][..., 0] for name in "RGB"]) if is_colour else None
    turn = _Turn.of(image.affine[:3, :3].T * _RAS_TO_LPS, shape)
    volume = turn(np.moveaxis(stored, 3, 0) if channels is None else channels)
    check_pixels(place, *volume.shape[2:])
    dtype = np.uint8 if is_colour else np.float64
    return OpenImage(
        volume.shape[1], lambda index: volume[:, index].astype(dtype), orientation=turn.unless_none
    )
