"""Image files as features of one size, depth and number of channels."""

import hashlib
import posixpath
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from fedaudit.data.images import medical
from fedaudit.data.images.pixels import OpenImage, dim_images_note, resized, with_channels
from fedaudit.data.images.raster import RASTER_SUFFIXES, open_raster
from fedaudit.data.naming import plural
from fedaudit.data.settings import PIXEL_KEYS, DataSettings
from fedaudit.data.sources.tree import Tree, reading
from fedaudit.data.store import Store, check_decoded_size
from fedaudit.support.arrays import Array, Bools, Ints
from fedaudit.support.errors import Fault, InputError, collect_into

IMAGE_SUFFIXES = (*RASTER_SUFFIXES, *medical.DICOM_SUFFIXES, *medical.NIFTI_SUFFIXES)
LARGEST_DEFAULT_SIDE = 224
FAULTS_SHOWN = 50

_SIZE_SAMPLE = 25
_8_TO_16_BITS = 257


def is_image(tree: Tree, name: str) -> bool:
    """Judge by the extension. A file with none, as scanners write, must have DICOM's mark."""
    if name.lower().endswith(IMAGE_SUFFIXES):
        return True
    suffix = posixpath.splitext(name)[1]
    if suffix[1:].isalpha() or posixpath.basename(name).upper() == "DICOMDIR":
        return False
    with reading(tree.place(name)), tree.open(name) as file:
        return medical.has_dicom_mark(file.read(medical.DICOM_MARK_END))


def first_faults(faults: list[Fault], place: object) -> list[Fault]:
    faults = list(dict.fromkeys(faults))
    if len(faults) <= FAULTS_SHOWN:
        return faults
    cause = f"it has {plural(len(faults) - FAULTS_SHOWN, 'more fault')} of these kinds"
    return [*faults[:FAULTS_SHOWN], Fault(str(place), cause, "Mend them in the same way")]


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """Image files as features. Each file gives `settings.slices` consecutive records."""

    tree: Tree
    names: list[str]
    settings: DataSettings
    used_keys = PIXEL_KEYS | {"slices"}

    def key(self, records: Ints) -> str | None:
        # The notes are stored with the pixels, and one of them is only for records with no group.
        digest = hashlib.sha256(records.tobytes() + (b"grouped" if self.settings.group else b""))
        try:
            for file in np.unique(records // self.settings.slices).tolist():
                digest.update(self.tree.digest(self.names[file]).encode())
        except InputError:
            return None  # Decoding reports it, with all the other faults.
        return digest.hexdigest()

    def decode(
        self, records: Ints, is_test: Bools, store: Store, notes: list[str]
    ) -> Iterator[Array]:
        height, width = self._size(records, notes)
        check_decoded_size(len(records), height * width)
        faults: list[Fault] = []
        resizings = 0
        # Depth and colour are known only after the last image, so all wait on disk until then.
        with store.scratch() as file:
            spool = _Spool(file, height, width)
            for image in self._images(records, faults, notes):
                resizings += image.shape[1:] != (height, width)
                spool.add(resized(_simplest(image, self.settings.channels), height, width))
            if faults:
                raise InputError(*first_faults(faults, self.tree.path))
            if resizings and not self.settings.image_size:
                notes.append(
                    f"{plural(resizings, 'image')} of another size: scaled to {width} × {height}. "
                    "Set data.image_size to choose the size."
                )
            notes.extend(dim_images_note(spool.brightest) if spool.is_deep else [])
            yield from spool.replay(self.settings.channels)

    def faults(self, most_files: int) -> list[Fault]:
        """Decode up to `most_files` files, and return their faults."""
        faults: list[Fault] = []
        records = np.arange(min(len(self.names), most_files)) * self.settings.slices
        for _ in self._images(records, faults, []):
            pass
        return faults

    def _size(self, records: Ints, notes: list[str]) -> tuple[int, int]:
        if side := self.settings.image_size:
            return side, side
        sample = records[:: max(1, len(records) // _SIZE_SAMPLE)]
        sizes = Counter(image.shape[1:] for image in self._images(sample, [], []))
        height, width = sizes.most_common(1)[0][0] if sizes else (1, 1)
        scale = min(1, LARGEST_DEFAULT_SIDE / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _images(self, records: Ints, faults: list[Fault], notes: list[str]) -> Iterator[Array]:
        files, positions = np.divmod(records, self.settings.slices)
        distinct, starts = np.unique(files, return_index=True)
        volumes = 0
        patients: Counter[str] = Counter()
        for file, wanted in zip(distinct.tolist(), np.split(positions, starts[1:]), strict=False):
            with collect_into(faults):
                opened, images = self._slices(self.names[file], wanted.tolist())
                volumes += opened.depth > self.settings.slices
                patients[opened.patient] += 1
                yield from images
        if volumes:
            notes.append(
                f"{plural(volumes, 'volume')}: {plural(self.settings.slices, 'slice')} taken from "
                "each. Set data.slices to take more."
            )
        shared = sum(count for patient, count in patients.items() if patient and count > 1)
        if shared and not self.settings.group:
            notes.append(
                f"{shared:,} DICOM files share their PatientID with another. List the files and "
                "their patients in a manifest, and set data.group: otherwise accuracy is "
                "flattered and the risk understated."
            )

    def _slices(self, name: str, positions: Iterable[int]) -> tuple[OpenImage, list[Array]]:
        content, place, slices = self.tree.read(name), self.tree.place(name), self.settings.slices
        try:
            with warnings.catch_warnings(action="ignore"):
                opened = _open(name, content, place, self.settings.window)
                if opened.depth < slices:
                    cause = f"it has {plural(opened.depth, 'slice')}, and data.slices is {slices}"
                    raise InputError.at(place, cause, "Lower data.slices")
                indices = [(index + 1) * opened.depth // (slices + 1) for index in positions]
                return opened, [opened.slice_at(index) for index in indices]
        except InputError:
            raise
        except Exception as error:  # Decoders raise errors of many types on a damaged file.
            cause = f"it cannot be decoded: {' '.join(str(error).split()) or type(error).__name__}"
            raise InputError.at(place, cause, "Save or copy it again, or remove it") from None


def _open(name: str, content: bytes, place: str, window: list[float] | None) -> OpenImage:
    if name.lower().endswith(medical.NIFTI_SUFFIXES):
        return medical.open_nifti(content, place, window)
    if medical.has_dicom_mark(content) or name.lower().endswith(medical.DICOM_SUFFIXES):
        return medical.open_dicom(content, place, window)
    return open_raster(content, place, window)


def _simplest(image: Array, channels: int | None) -> Array:
    """Reduce grey that was saved as colour to grey, and 8 bits that were saved as 16 to 8."""
    if len(image) == 3 and (image == image[0]).all():
        image = image[:1]
    if image.dtype == np.uint16 and not (image % _8_TO_16_BITS).any():
        image = (image // _8_TO_16_BITS).astype(np.uint8)
    return with_channels(image, 1) if channels == 1 else image


class _Spool:
    """Keeps decoded images in a file, and replays them all in one depth and colour mode."""

    def __init__(self, file: IO[bytes], height: int, width: int) -> None:
        self._file, self._size = file, (height, width)
        self._channels = bytearray()
        self._depths = bytearray()
        self.brightest = 0

    @property
    def is_deep(self) -> bool:
        return 2 in self._depths

    def add(self, image: Array) -> None:
        self._file.write(image.tobytes())
        check_decoded_size(1, self._file.tell())
        self._channels.append(len(image))
        self._depths.append(image.itemsize)
        if image.itemsize == 2:
            self.brightest = max(self.brightest, int(image.max()))

    def replay(self, channels: int | None) -> Iterator[Array]:
        channels, is_deep = channels or max(self._channels), self.is_deep
        self._file.seek(0)
        for own, depth in zip(self._channels, self._depths, strict=True):
            content = self._file.read(own * depth * self._size[0] * self._size[1])
            image: Array = np.frombuffer(content, f"u{depth}").reshape(own, *self._size)
            if is_deep and depth == 1:
                image = image.astype(np.uint16) * np.uint16(_8_TO_16_BITS)
            yield with_channels(image, channels)[None]
