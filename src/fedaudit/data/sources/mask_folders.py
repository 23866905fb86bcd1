"""Images and their masks in a folder or an archive, paired by their paths.

Two paths are a pair when they are equal but for words such as `images` and `masks`. That covers
`images/1.png` with `masks/1.png`, `1.png` with `1_mask.png`, and the layouts of the Medical
Segmentation Decathlon, nnU-Net, KiTS and BraTS.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fedaudit.data.images.files import ImageFiles, MaskFiles, first_faults, stem
from fedaudit.data.naming import as_text, fold, listing, number_ids, plural
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.catalogue import PARTS, Catalogue, parts_named, unlabelled
from fedaudit.data.sources.class_folders import GROUP_BY_FOLDER
from fedaudit.data.sources.image_sets import image_catalogue, unread_note
from fedaudit.data.sources.tree import Tree, reading
from fedaudit.data.tables.roles import Roles
from fedaudit.data.text import decode_text
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import Fault, InputError, raise_faults

MASK_WORDS = frozenset(
    {"mask", "masks", "label", "labels", "seg", "segs", "segmentation", "segmentations", "gt"}
    | {"annotation", "annotations", "ann", "anno", "groundtruth", "truth", "trimaps"}
    | {"contour", "contours"}
)
_IMAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "imaging", "input", "inputs", "volume", "volumes"}
    | {"scan", "scans", "ground"}
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_ENDING = re.compile(r"[-_. ][^-_. /]+$")
_DECATHLON_PARTS = {"tr": "train", "ts": "test"}
_MASKS_SAMPLED = 5
_LAYOUT = "Name a mask as its image, in a folder masks/ beside images/, or list both in a manifest"

Key = tuple[str, ...]


@dataclass(frozen=True)
class Pairs:
    """Masks with their images. For each mask, `images` has one file, or one for each modality."""

    images: dict[str, list[str]]
    lone_masks: list[str]
    lone_images: list[str]
    further_masks: dict[str, list[str]]
    """For an image's first mask, its others, such as one for each further lesion."""


def pair_files(names: Sequence[str]) -> Pairs:
    """Pair each mask among these files with its image."""
    # A word in every path, as in Segmentation/images/1.png, marks nothing.
    marks = {name: sum(word in MASK_WORDS for word in _words(stem(name))) for name in names}
    fewest = min(marks.values())
    masks = [name for name in names if marks[name] > fewest]
    images = [name for name in names if marks[name] == fewest]
    further = _numbered_masks(masks, images)
    joined = {name for others in further.values() for name in others}
    masks = [name for name in masks if name not in joined]
    paired: dict[str, list[str]] = {}
    for of_mask, of_image in (
        (_key, _key),
        (_key, _key_of_modality),
        (_key_of_file, _key_of_file),
        (_key_without_number, _key),
    ):
        by_mask, by_image = _by_key(masks, of_mask), _by_key(images, of_image)
        for key, (mask, *rivals) in by_mask.items():
            found = by_image.get(key, [])
            if key and not rivals and (len(found) == 1 or (found and of_image is _key_of_modality)):
                paired[mask] = found
        taken = {name for files in paired.values() for name in files}
        masks = [name for name in masks if name not in paired]
        images = [name for name in images if name not in taken]
    return Pairs({name: paired[name] for name in names if name in paired}, masks, images, further)


def _numbered_masks(masks: list[str], images: list[str]) -> dict[str, list[str]]:
    """Return the masks such as `a_mask_1`, each under the first mask of its image."""
    own = {*map(_key, images), *map(_key_of_modality, images)}
    further = {}
    for key, alike in _by_key(masks, _key_without_number).items():
        numbered = [name for name in alike if _key(name) != key and _key(name) not in own]
        plain = [name for name in alike if _key(name) == key]
        if numbered and key and key in own and len(plain) <= 1:
            first, *others = plain + numbered
            further[first] = others
    return further


def holds_masks(tree: Tree, names: Sequence[str], settings: DataSettings) -> bool:
    """Tell whether most files pair up, with masks that are no photographs as in `with_mask/`."""
    pairs = pair_files(names)
    if len(pairs.images) <= len(pairs.lone_masks) or len(pairs.images) * 10 < len(names):
        return False
    masks = list(pairs.images)
    sample = masks[:: max(1, len(masks) // _MASKS_SAMPLED)]
    with suppress(InputError):
        return all(map(ImageFiles(tree, [], settings).looks_like_mask, sample))
    return True  # Loading reports the file, with all the other faults.


def has_folder_of_masks(tree: Tree, names: Sequence[str], settings: DataSettings) -> bool:
    """Tell whether there are two folders of one size, of which just one seems to hold masks."""
    folders = list(_by_key(names, lambda name: (posixpath.dirname(name),)).values())
    if len(folders) != 2 or len(folders[0]) != len(folders[1]):
        return False
    looks_like_mask = ImageFiles(tree, [], settings).looks_like_mask
    with suppress(InputError):
        found = [set(map(looks_like_mask, folder[:_MASKS_SAMPLED])) for folder in folders]
        return {True} in found and {False} in found
    return False


def read_mask_folders(
    tree: Tree, names: Sequence[str], settings: DataSettings, notes: list[str]
) -> Catalogue:
    pairs = pair_files(names)
    if not pairs.images:
        raise InputError.at(tree.path, "none of its images has a mask", _LAYOUT)
    cause = "it is a mask of no image, or one of several masks of an image"
    faults = [Fault(tree.place(name), cause, _LAYOUT) for name in pairs.lone_masks]
    raise_faults(first_faults(faults, tree.path))
    notes += unread_note(pairs.lone_images, "with no mask")
    if joined := sum(map(bool, pairs.further_masks.values())):
        notes.append(f"{plural(joined, 'image')} with several masks: they were joined into one.")
    images = [first for first, *_ in pairs.images.values()]
    modalities = {first: others for first, *others in pairs.images.values() if others}
    _check_modalities(tree, pairs)
    groups = None
    if settings.group == GROUP_BY_FOLDER:
        groups = number_ids(map(posixpath.dirname, images), notes)
    files = ImageFiles(tree, images, settings, has_modalities=True, further_modalities=modalities)
    masks = MaskFiles(files, list(pairs.images), class_titles(tree), pairs.further_masks)
    roles = Roles(unlabelled(len(images)), groups, None, _parts(images))
    return image_catalogue("images and their masks", files, roles, notes, masks)


def description_file(tree: Tree) -> str | None:
    """Return the `dataset.json` of the Decathlon or of nnU-Net."""
    found = [name for name in tree.names if posixpath.basename(name).lower() == "dataset.json"]
    return found[0] if len(found) == 1 else None


def class_titles(tree: Tree) -> dict[int, str]:
    """Return each value's name. The Decathlon lists them by value, and nnU-Net by name."""
    if (name := description_file(tree)) is None:
        return {}
    with reading(tree.place(name)):
        description = json.loads(decode_text(tree.read(name), tree.place(name))[0])
    labels = description.get("labels") if isinstance(description, dict) else None
    titles = {}
    for key, value in labels.items() if isinstance(labels, dict) else ():
        number, title = (key, str(value)) if key.isdecimal() else (as_text(value), key)
        if re.fullmatch(r"-?[0-9]{1,9}", number):
            titles[int(number)] = title
    return titles


def _words(path: str) -> list[str]:
    return [fold(word) for word in _WORD.findall(path)]


def _telling(path: str) -> Key:
    return tuple(w for w in _words(path) if w not in MASK_WORDS and w not in _IMAGE_WORDS)


def _key(name: str) -> Key:
    return _telling(stem(name))


def _key_of_modality(name: str) -> Key:
    """Return the key without an ending such as nnU-Net's `_0001` or BraTS's `_flair`."""
    return _telling(_ENDING.sub("", stem(name)))


def _key_without_number(name: str) -> Key:
    """Return the key without a number that follows the word for a mask, as in `a_mask_2`."""
    *_, word, number = "", "", *_words(stem(name))
    return _key(name)[:-1] if word in MASK_WORDS and number.isdigit() else _key(name)


def _key_of_file(name: str) -> Key:
    return _key(posixpath.basename(name))


def _by_key(names: Sequence[str], key: Callable[[str], Key]) -> dict[Key, list[str]]:
    found = defaultdict(list)
    for name in names:
        found[key(name)].append(name)
    return found


def _check_modalities(tree: Tree, pairs: Pairs) -> None:
    """Refuse scans with different modalities, as a channel has to mean the same in each."""
    endings = {
        mask: [fold(ending) for name in files for ending in _ENDING.findall(stem(name))]
        for mask, files in pairs.images.items()
    }
    wanted = max(endings.values(), key=len)
    if len(wanted) > 1 and (odd := [mask for mask, own in endings.items() if own != wanted]):
        cause = f"its images end in {listing(endings[odd[0]])}, and another's in {listing(wanted)}"
        raise InputError.at(tree.place(odd[0]), cause, "Give every scan the same modalities")


def _parts(images: Sequence[str]) -> Ints | None:
    """Return the split, where every image lies below a folder such as `train` or `imagesTs`."""
    parts = {}
    for folder in {posixpath.dirname(name) for name in images}:
        words = [_DECATHLON_PARTS.get(word, word) for word in _words(folder)]
        if not (named := [word for word in words if word in PARTS]):
            return None
        parts[folder] = named[-1]
    return parts_named([parts[posixpath.dirname(name)] for name in images])
