"""Image files as features of one size, depth and number of channels, and their masks."""

import hashlib
import math
import posixpath
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO

import numpy as np

from fedaudit.data.images import medical
from fedaudit.data.images.masks import mask_values
from fedaudit.data.images.pixels import (
    OpenImage,
    dim_images_note,
    resized,
    resized_mask,
    with_channels,
)
from fedaudit.data.images.raster import RASTER_SUFFIXES, mask_of, open_raster, values_of
from fedaudit.data.naming import listing, plural
from fedaudit.data.settings import PIXEL_KEYS, DataSettings
from fedaudit.data.sources.tree import Tree, reading
from fedaudit.data.store import Store, check_decoded_size, digest_of
from fedaudit.support.arrays import Array, Bools, Ints
from fedaudit.support.errors import Fault, InputError, collect_into

IMAGE_SUFFIXES = (*RASTER_SUFFIXES, *medical.DICOM_SUFFIXES, *medical.NIFTI_SUFFIXES)
LARGEST_DEFAULT_SIDE = 224
LARGEST_DEFAULT_VOLUME_SIDE = 96
FAULTS_SHOWN = 50

_SIZE_SAMPLE = 25
_8_TO_16_BITS = 257
_ASPECT_TOLERANCE = 0.02
_COMMON_VALUES, _COMMON_SHARE = 16, 0.8


def is_image(tree: Tree, name: str) -> bool:
    """Tell whether a file is an image, by its extension or, if it has none, by DICOM's mark."""
    if name.lower().endswith(IMAGE_SUFFIXES):
        return True
    suffix = posixpath.splitext(name)[1]
    if suffix[1:].isalpha() or posixpath.basename(name).upper() == "DICOMDIR":
        return False
    with reading(tree.place(name)), tree.open(name) as file:
        return medical.has_dicom_mark(file.read(medical.DICOM_MARK_END))


def stem(name: str) -> str:
    """Return the path without its extension, if that is an image's."""
    suffix = next((suffix for suffix in IMAGE_SUFFIXES if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)]


def first_faults(faults: list[Fault], place: object) -> list[Fault]:
    faults = list(dict.fromkeys(faults))
    if len(faults) <= FAULTS_SHOWN:
        return faults
    cause = f"it has {plural(len(faults) - FAULTS_SHOWN, 'more fault')} of these kinds"
    return [*faults[:FAULTS_SHOWN], Fault(str(place), cause, "Mend them in the same way")]


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """Image files as features. Each file gives `settings.records_per_file` consecutive records."""

    tree: Tree
    names: list[str]
    settings: DataSettings
    has_modalities: bool = False
    """Whether the fourth axis of a NIfTI file holds channels, and not time."""
    further_modalities: Mapping[str, list[str]] = field(default_factory=dict)
    """For a scan in several files, those that hold its channels after the first file's."""
    used_keys = PIXEL_KEYS | {"slices", "volumes"}

    def key(self, records: Ints, is_test: Bools) -> str | None:
        settings = self.settings
        how = (settings.volumes, self.has_modalities)
        is_sized = settings.image_size and not settings.volumes
        names = _files_of(records, self.names, settings)
        further = [other for name in names for other in self.further_modalities.get(name, ())]
        contents = _digest(self.tree, names + further)
        return contents and digest_of(contents, records, how, is_sized or is_test)

    def decode(
        self, records: Ints, is_test: Bools, store: Store, notes: list[str]
    ) -> Iterator[Array]:
        size = self._size(records[is_test])
        check_decoded_size(len(records), math.prod(size))
        faults: list[Fault] = []
        resizings = 0
        # Depth and colour are known only after the last image, so all wait on disk until then.
        with store.scratch() as file:
            spool = _Spool(file, size)
            for image in self._images(records, faults, notes, len(size)):
                resizings += image.shape[1:] != size
                spool.add(resized(_simplest(image, self.settings.channels), size))
            if faults:
                raise InputError(*first_faults(faults, self.tree.path))
            if resizings and not self.settings.image_size:
                notes.append(
                    f"{plural(resizings, 'image')} of another size: scaled to "
                    f"{' × '.join(map(str, size[::-1]))}. Set data.image_size to choose the size."
                )
            notes.extend(dim_images_note(spool.brightest) if spool.is_deep else [])
            yield from spool.replay(self.settings.channels)

    def faults(self, most_files: int) -> list[Fault]:
        """Decode up to `most_files` files, and return their faults."""
        faults: list[Fault] = []
        records = np.arange(min(len(self.names), most_files)) * self.settings.records_per_file
        for _ in self._images(records, faults, []):
            pass
        return faults

    def fitted_on_training(self, records: Ints, is_test: Bools, features: Array) -> list[str]:
        """Return a note if only training images have colour, which gives all three channels."""
        if self.settings.channels or features.shape[1] != 3:
            return []
        if any((features[row] != features[row, :1]).any() for row in np.flatnonzero(is_test)):
            return []
        return ["Only training images have colour, and so decide the channels. Set data.channels."]

    def looks_like_mask(self, name: str) -> bool:
        """Tell whether a few values fill most of the file's middle slice."""
        with decoding(self.tree.place(name)):
            opened = self.open(name)
            counts = np.unique(opened.slice_at(opened.depth // 2), return_counts=True)[1]
        return bool(np.sort(counts)[-_COMMON_VALUES:].sum() >= _COMMON_SHARE * counts.sum())

    def fewest_slices(self) -> int:
        """Return the fewest slices that any of a sample of the files has."""
        depths = []
        for name in self.names[:: max(1, len(self.names) // _SIZE_SAMPLE)]:
            with collect_into([]), decoding(self.tree.place(name)):
                depths.append(self.open(name).depth)
        return min(depths, default=1)

    def _size(self, test: Ints) -> tuple[int, ...]:
        """Return the size for all images. Only test records are measured, as an ε requires."""
        side = self.settings.image_size
        if side and not self.settings.volumes:
            return side, side
        sample = test[:: max(1, len(test) // _SIZE_SAMPLE)]
        sizes = [image.shape[1:] for image in self._images(sample, [], [])] or [(1, 1)]
        size, largest = Counter(sizes).most_common(1)[0][0], LARGEST_DEFAULT_SIDE
        if volumes := [size for size in sizes if len(size) == 3]:
            # Volumes are often cropped one by one, so that no size is common.
            size, largest = tuple(np.median(volumes, axis=0)), LARGEST_DEFAULT_VOLUME_SIDE
        scale = min(1, largest / max(size))
        return tuple(side or max(1, round(length * scale)) for length in size)

    def _images(
        self, records: Ints, faults: list[Fault], notes: list[str], axes: int | None = None
    ) -> Iterator[Array]:
        volumes = 0
        for file, positions in _by_file(records, self.settings):
            name = self.names[file]
            with collect_into(faults):
                with decoding(place := self.tree.place(name)):
                    opened = self.open(name)
                    found = _records_of(opened, positions, self.settings, place)
                    images = [opened.pixels(values, self.settings.window) for values in found]
                if axes and images[0].ndim != axes + 1:
                    cause = "it is a flat image among volumes, or a volume among flat images"
                    raise InputError.at(place, cause, "Keep one kind, or set data.slices = 1")
                volumes += images[0].ndim == 3 and opened.depth > self.settings.records_per_file
                yield from images
        if volumes:
            notes.append(
                f"{plural(volumes, 'volume')}: {plural(self.settings.records_per_file, 'slice')} "
                "taken from each. Set data.slices to take more, or data.volumes = true to keep "
                "them whole."
            )

    def open(self, name: str, *, as_mask: bool = False) -> OpenImage:
        first = self._open_file(name, as_mask)
        others = [
            self._open_file(other, as_mask) for other in self.further_modalities.get(name, ())
        ]
        if not others:
            return first
        if any(_sides(other) != _sides(first) for other in others):
            cause = "the files of its modalities differ in size"
            raise InputError.at(self.tree.place(name), cause, "Resample them to one grid")
        files = (first, *others)
        return replace(first, slice_at=lambda at: np.concatenate([f.slice_at(at) for f in files]))

    def _open_file(self, name: str, as_mask: bool) -> OpenImage:
        content, place = self.tree.read(name), self.tree.place(name)
        if name.lower().endswith(medical.NIFTI_SUFFIXES):
            has_modalities = self.has_modalities and not as_mask
            return medical.open_nifti(content, place, has_modalities=has_modalities)
        if medical.is_dicom(name, content):
            return medical.open_dicom(content, place)
        read = mask_of if as_mask else partial(values_of, window=self.settings.window)
        return open_raster(content, place, read)


@dataclass(frozen=True, eq=False)
class MaskFiles:
    """A file of masks for each of the image files, sliced and scaled as its image is."""

    images: ImageFiles
    names: list[str]
    titles: Mapping[int, str] = field(default_factory=dict)
    further: Mapping[str, list[str]] = field(default_factory=dict)
    """For an image's first mask, the others that are joined to it. The highest value prevails."""

    def key(self, records: Ints) -> str | None:
        settings = self.images.settings
        names = _files_of(records, self.names, settings)
        files = [own for name in names for own in (name, *self.further.get(name, ()))]
        contents = _digest(self.images.tree, files)
        return contents and digest_of(contents, "masks", records, settings.volumes)

    def decode(self, records: Ints, size: tuple[int, ...], notes: list[str]) -> Iterator[Array]:
        faults: list[Fault] = []
        turned = 0
        for file, positions in _by_file(records, self.images.settings):
            with collect_into(faults):
                layers = []
                for name in (self.names[file], *self.further.get(self.names[file], ())):
                    masks, is_turned = self._masks(name, self.images.names[file], positions)
                    turned += is_turned
                    layers.append([resized_mask(mask, size) for mask in masks])
                yield np.max(layers, axis=0)
        if faults:
            raise InputError(*first_faults(faults, self.images.tree.path))
        if turned:
            notes.append(
                f"{plural(turned, 'mask')} with another orientation than the image's: each file "
                "was turned as its own header says. If the masks were saved without their "
                "images' affines, save them again."
            )

    def _masks(self, name: str, image_name: str, positions: list[int]) -> tuple[list[Array], bool]:
        settings, place = self.images.settings, self.images.tree.place(name)
        with decoding(place):
            image = self.images.open(image_name)
            mask = self.images.open(name, as_mask=True)
            own, wanted = _sides(mask), _sides(image)
            if own[0] != wanted[0] or not math.isclose(
                own[1] / own[2], wanted[1] / wanted[2], rel_tol=_ASPECT_TOLERANCE
            ):
                cause = f"its slices, height and width are {own}, and its image's {wanted}"
                raise InputError.at(place, cause, "Save the mask on its image's grid")
            found = _records_of(mask, positions, settings, place)
            masks = [mask_values(values[0], settings, place) for values in found]
        return masks, mask.orientation != image.orientation


@contextmanager
def decoding(place: str) -> Iterator[None]:
    """Report whatever a decoder raises as a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # Decoders raise errors of many types on a damaged file.
        cause = f"it cannot be decoded: {' '.join(str(error).split()) or type(error).__name__}"
        raise InputError.at(place, cause, "Save or copy it again, or remove it") from None


def _sides(opened: OpenImage) -> tuple[int, ...]:
    return opened.depth, *opened.slice_at(0).shape[1:]


def _files_of(records: Ints, names: list[str], settings: DataSettings) -> list[str]:
    return [names[file] for file in np.unique(records // settings.records_per_file).tolist()]


def _digest(tree: Tree, names: list[str]) -> str | None:
    digest = hashlib.sha256()
    try:
        for name in names:
            digest.update(tree.digest(name).encode())
    except InputError:
        return None  # Decoding reports it, with all the other faults.
    return digest.hexdigest()


def _by_file(records: Ints, settings: DataSettings) -> Iterator[tuple[int, list[int]]]:
    """Return each file that the records come from, and their positions among its records."""
    files, positions = np.divmod(records, settings.records_per_file)
    distinct, starts = np.unique(files, return_index=True)
    for file, wanted in zip(distinct.tolist(), np.split(positions, starts[1:]), strict=False):
        yield file, wanted.tolist()


def _records_of(
    opened: OpenImage, positions: list[int], settings: DataSettings, place: str
) -> list[Array]:
    """Return the whole volume, or else these of its evenly spaced slices."""
    if settings.volumes and opened.depth > 1:
        return [np.stack([opened.slice_at(index) for index in range(opened.depth)], axis=1)]
    if opened.depth < (slices := settings.records_per_file):
        cause = f"it has {plural(opened.depth, 'slice')}, and data.slices is {slices}"
        raise InputError.at(place, cause, "Lower data.slices")
    return [opened.slice_at((at + 1) * opened.depth // (slices + 1)) for at in positions]


def _simplest(image: Array, channels: int | None) -> Array:
    """Reduce grey that was saved as colour to grey, and 8 bits that were saved as 16 to 8."""
    if len(image) == 3 and (image == image[0]).all():
        image = image[:1]
    if image.dtype == np.uint16 and not (image % _8_TO_16_BITS).any():
        image = (image // _8_TO_16_BITS).astype(np.uint8)
    return with_channels(image, 1) if channels == 1 else image


class _Spool:
    """Keeps decoded images in a file, and replays them all in one depth and colour mode."""

    def __init__(self, file: IO[bytes], size: tuple[int, ...]) -> None:
        self._file, self._size = file, size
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
        if len(counts := set(self._channels)) > 1 and counts != {1, 3}:
            cause = f"its images have {listing(sorted(counts))} channels"
            raise InputError.at("data.source", cause, "Give every scan the same modalities")
        channels, is_deep = channels or max(counts), self.is_deep
        self._file.seek(0)
        for own, depth in zip(self._channels, self._depths, strict=True):
            content = self._file.read(own * depth * math.prod(self._size))
            image: Array = np.frombuffer(content, f"u{depth}").reshape(own, *self._size)
            if is_deep and depth == 1:
                image = image.astype(np.uint16) * np.uint16(_8_TO_16_BITS)
            yield with_channels(image, channels)[None]
