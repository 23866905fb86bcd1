"""NumPy archives with Keras keys, MedMNIST keys, or plain `x` and `y`."""

import re
import tokenize

import numpy as np

from fedaudit.data.naming import as_text, fold, listing, number_ids
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.arrays import ArrayFeatures, LazyArray, class_labels, joined_names
from fedaudit.data.sources.catalogue import (
    FEATURE_KEYS,
    LABEL_KEYS,
    PARTS,
    Catalogue,
    parts_named,
)
from fedaudit.data.sources.tree import Archive, reading
from fedaudit.support.arrays import Array
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults


def read_npz(archive: Archive, settings: DataSettings) -> Catalogue:
    parts = {part: keys for part, keys in _parts(archive).items() if set(keys) & set(FEATURE_KEYS)}
    if not parts or ("" in parts and len(parts) > 1):
        names = [name.removesuffix(".npy") for name in archive.names]
        raise InputError.at(
            archive.path,
            f"its arrays are named {listing(names)}",
            "Name them x and y; or x_train, y_train, x_test and y_test; "
            "or train_images, train_labels, test_images and test_labels",
        )
    faults: list[Fault] = []
    features: list[LazyArray] = []
    columns: dict[str, list[Array]] = {"label": [], "group": [], "site": []}
    for part, keys in parts.items():
        with collect_into(faults):
            features.append(_array(archive, _features_entry(keys)))
            for role, found in columns.items():
                with collect_into(faults):
                    found += _column(archive, part, keys, role, settings, features[-1].shape[0])
    raise_faults(faults)
    notes: list[str] = []
    wanted = {
        *LABEL_KEYS,
        *(_key(name) for name in (settings.label, settings.group, settings.site) if name),
    }
    read = {name for keys in parts.values() for key, name in keys.items() if key in wanted}
    read |= set(map(_features_entry, parts.values()))
    if unread := [name.removesuffix(".npy") for name in archive.names if name not in read]:
        notes.append(f"These arrays of the archive were not read: {listing(unread)}.")
    ids = [as_text(value) for values in columns["group"] for value in values.tolist()]
    return Catalogue(
        "an NPZ archive",
        ArrayFeatures(features, settings, archive.whole_digest),
        joined_names(columns["label"]),
        groups=number_ids(ids, notes) if ids else None,
        sites=joined_names(columns["site"]) if columns["site"] else None,
        parts=np.repeat(parts_named(list(parts)), [x.shape[0] for x in features]),
        notes=tuple(notes),
        used_keys=frozenset({"label"}),
    )


def further_arrays(archive: Archive) -> list[str]:
    """The names of arrays that every part has besides its features and labels."""
    parts = [set(keys) for keys in _parts(archive).values() if set(keys) & set(FEATURE_KEYS)]
    return sorted(set.intersection(*parts) - {*FEATURE_KEYS, *LABEL_KEYS}) if parts else []


def _parts(archive: Archive) -> dict[str, dict[str, str]]:
    """The entries by part and then by key: `x_train` and `train_x` are key `x` of part `train`."""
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


def _column(
    archive: Archive, part: str, keys: dict[str, str], role: str, settings: DataSettings, count: int
) -> list[Array]:
    given: str | None = getattr(settings, role)
    if given is None and role != "label":
        return []
    wanted = (_key(given),) if given else LABEL_KEYS
    name = next((keys[key] for key in wanted if key in keys), None)
    if name is None:
        key = f"{wanted[0]}_{part}" if part else wanted[0]
        raise InputError.at(
            archive.path,
            f"it has no array '{key}' with the {role} of each record",
            f"Add it, or set data.{role} to one of: {', '.join(keys)}",
        )
    array = _array(archive, name)
    if array.shape[0] != count:
        cause = f"it has {array.shape[0]:,} values, for {count:,} records"
        raise InputError.at(array.place, cause, "Give one for each record")
    return [class_labels(array.whole(), array.place, role)]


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
