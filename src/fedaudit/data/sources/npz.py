"""NumPy archives with Keras keys, MedMNIST keys, or plain `x` and `y`."""

import re
import tokenize
from contextlib import suppress

import numpy as np

from fedaudit.data.dataset import TargetKind
from fedaudit.data.naming import as_text, fold, listing, number_ids
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.array_targets import (
    ArrayMasks,
    class_labels,
    joined_names,
    read_array_labels,
    used_keys,
)
from fedaudit.data.sources.arrays import ArrayFeatures, LazyArray, further_input
from fedaudit.data.sources.catalogue import (
    FEATURE_KEYS,
    LABEL_KEYS,
    MASK_NAMES,
    PARTS,
    Catalogue,
    parts_named,
    unlabelled,
)
from fedaudit.data.sources.tree import Archive, reading
from fedaudit.data.tables.headers import names_any_id
from fedaudit.data.tables.people import are_recurring_people, parted_message
from fedaudit.support.arrays import Array
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults


def read_npz(archive: Archive, settings: DataSettings, reads: TargetKind = "class") -> Catalogue:
    """Return the catalogue of the records in a NumPy archive, or in named arrays like one."""
    parts = {part: keys for part, keys in _parts(archive).items() if set(keys) & set(FEATURE_KEYS)}
    if not parts or ("" in parts and len(parts) > 1):
        names = [name.removesuffix(".npy") for name in archive.names]
        raise InputError.at(
            archive.path,
            f"its arrays are named {listing(names)}",
            "Name them x and y; or x_train, y_train, x_test and y_test; "
            "or train_images, train_labels, test_images and test_labels",
        )
    arrays = _Arrays(archive, parts)
    features = arrays.first_input
    faults: list[Fault] = []
    notes: list[str] = []
    labels, targets, masks = unlabelled(sum(arrays.counts)), None, None
    digest = archive.whole_digest
    with collect_into(faults):
        if reads == "mask":
            name = settings.mask or next(iter(settings.labels), None)
            masks = ArrayMasks.beside(features, arrays.named(name, "mask"), settings, digest)
        else:
            found = {name or "y": arrays.whole(name, "label") for name in settings.labels or [""]}
            labels, targets = read_array_labels(found, settings, reads, notes)
    columns: dict[str, list[Array]] = {"group": [], "site": []}
    for role, values in columns.items():
        with collect_into(faults):
            if name := getattr(settings, role):
                values += [class_labels(*part, role) for part in arrays.whole(name, role)]
    extra = []
    for name in settings.features or ():
        with collect_into(faults):
            if (further := arrays.named(name, "features"))[0].place != features[0].place:
                extra.append(further_input(further, settings))
    raise_faults(faults)
    if unread := [name.removesuffix(".npy") for name in archive.names if name not in arrays.read]:
        notes.append(f"These arrays of the archive were not read: {listing(unread)}.")
    ids = [as_text(value) for values in columns["group"] for value in values.tolist()]
    groups = number_ids(ids, notes) if ids else None
    return Catalogue(
        "an NPZ archive",
        masks.images(features) if masks else ArrayFeatures(features, settings, digest),
        labels,
        groups=groups.indices if groups else None,
        group_names=groups,
        sites=joined_names(columns["site"]) if columns["site"] else None,
        parts=np.repeat(parts_named(list(parts)), arrays.counts),
        notes=tuple(notes),
        used_keys=used_keys(reads),
        targets=targets,
        masks=masks,
        extra_features=tuple(extra),
        parted_people="" if groups else _ungrouped(archive, arrays),
    )


def _ungrouped(archive: Archive, arrays: "_Arrays") -> str:
    """Return a message if an array that is named like ids shows a person twice."""
    for name in further_arrays(archive):
        if names_any_id(name.removesuffix("s")):
            with suppress(InputError):  # It cannot be data.group either.
                parts = (class_labels(*part).tolist() for part in arrays.whole(name, "group"))
                if are_recurring_people(name, [as_text(value) for part in parts for value in part]):
                    sharing = f"Records share values in the array '{name}'"
                    return parted_message(sharing, "group", f'"{name}"')
    return ""


class _Arrays:
    """An archive's arrays, each as a list with one for each part, and which of them were read."""

    def __init__(self, archive: Archive, parts: dict[str, dict[str, str]]) -> None:
        self._archive, self._parts = archive, parts
        entries = [_features_entry(keys) for keys in parts.values()]
        self.read = set(entries)
        self.first_input = [_array(archive, entry) for entry in entries]
        self.counts = [array.shape[0] for array in self.first_input]

    def named(self, given: str | None, role: str) -> list[LazyArray]:
        """Return the arrays of this name, or else of a usual name for labels or masks."""
        wanted = (_key(given),) if given else MASK_NAMES if role == "mask" else LABEL_KEYS
        found = []
        for (part, keys), count in zip(self._parts.items(), self.counts, strict=True):
            name = next((keys[key] for key in wanted if key in keys), None)
            if name is None:
                key = f"{wanted[0]}_{part}" if part else wanted[0]
                raise InputError.at(
                    self._archive.path,
                    f"it has no array '{key}' with the {role} of each record",
                    f"Add it, or set data.{role} to one of: {', '.join(keys)}",
                )
            self.read.add(name)
            found.append(array := _array(self._archive, name))
            if array.shape[0] != count:
                cause = f"it has {array.shape[0]:,} values, for {count:,} records"
                raise InputError.at(array.place, cause, "Give one for each record")
        return found

    def whole(self, given: str | None, role: str) -> list[tuple[Array, str]]:
        return [(array.whole(), array.place) for array in self.named(given, role)]


def further_arrays(archive: Archive) -> list[str]:
    """Return the names of arrays that every part has besides its features and labels."""
    parts = [set(keys) for keys in _parts(archive).values() if set(keys) & set(FEATURE_KEYS)]
    return sorted(set.intersection(*parts) - {*FEATURE_KEYS, *LABEL_KEYS}) if parts else []


def _parts(archive: Archive) -> dict[str, dict[str, str]]:
    """Sort the entries by part and key: `x_train` and `train_x` are key `x` of `train`."""
    parts: dict[str, dict[str, str]] = {part: {} for part in ("", *PARTS)}
    for name in archive.names:
        words = re.split(r"[_\- ]", fold(name.removesuffix(".npy")))
        part = next((word for word in (words[0], words[-1]) if word in PARTS), "")
        parts[part]["_".join(word for word in words if word != part)] = name
    return parts


def _features_entry(keys: dict[str, str]) -> str:
    return next(keys[key] for key in FEATURE_KEYS if key in keys)


def _key(name: str) -> str:
    return re.sub(r"[\- ]", "_", fold(name))


def _array(archive: Archive, name: str) -> LazyArray:
    place = f"{archive.path}, array '{name.removesuffix('.npy')}'"
    with reading(place), archive.open(name) as file:
        read_header = np.lib.format.read_array_header_2_0
        if np.lib.format.read_magic(file) == (1, 0):
            read_header = np.lib.format.read_array_header_1_0
        try:
            shape, fortran_order, dtype = read_header(file)
        except (SyntaxError, TypeError, tokenize.TokenError) as error:
            raise ValueError("its header is damaged") from error
        offset = file.tell()
    if dtype.hasobject:
        raise InputError.at(
            place,
            "it holds pickled Python objects, which can run code when read",
            "Save it as numbers or text, such as with array.astype(float) or array.astype(str)",
        )
    return LazyArray.streamed(
        place, lambda: archive.open(name), offset, shape, dtype, fortran_order=fortran_order
    )
