"""A table that lists image files, with their labels or masks, and perhaps groups and sites."""

import os
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np

from fedaudit.data.dataset import TargetKind
from fedaudit.data.images.files import IMAGE_SUFFIXES, ImageFiles, MaskFiles, first_faults, stem
from fedaudit.data.naming import Named, fold, listing, name_categories, plural
from fedaudit.data.settings import LABEL_GAP_KEYS, ROLE_KEYS, DataSettings
from fedaudit.data.sources.catalogue import PARTS, Catalogue, unlabelled
from fedaudit.data.sources.feature_table import read_columns
from fedaudit.data.sources.image_sets import (
    below_wrappers,
    image_catalogue,
    split_by_folder,
    unread_note,
)
from fedaudit.data.sources.mask_folders import MASK_WORDS
from fedaudit.data.sources.patients import asks_for_patient_id, groups_of_files
from fedaudit.data.sources.tree import Folder, Tree, is_clutter
from fedaudit.data.tables.features import TableFeatures
from fedaudit.data.tables.headers import ID_ENDINGS, header_words, id_headers, named_like
from fedaudit.data.tables.inputs_file import InputsFile
from fedaudit.data.tables.roles import read_roles, role_headers
from fedaudit.data.tables.table import Table, rows_place
from fedaudit.support.errors import Fault, InputError, collect_into

_FILE_WORDS = ("file", "filepath", "path", "image", "imagepath", "imagefile", "img")
_NAMING_WORDS = frozenset({*_FILE_WORDS, *ID_ENDINGS, "name", "filename", "index"})
_SAMPLE_ROWS = 200
_LEAST_TELLING_ID = 6
_MOST_COLUMNS_BESIDE_NUMBERS = 5
_MOST_FOLDERS_SEARCHED = 200
_MOST_ENTRIES_SEARCHED = 500_000
# When a manifest is refused anyway, so many of its images are tried, to report them with it.
_FILES_TRIED = 2000


def file_header(table: Table, settings: DataSettings, images: Sequence[str]) -> str | None:
    """Return the column that holds the paths of images, if the table is a manifest.

    It may instead name the `images` that lie beside the table, without their extensions.
    """
    if settings.file:
        return table.require(settings.file, "data.file")
    if (settings.features or settings.inputs) and not (
        settings.asks_for_pixels or settings.group_pattern
    ):
        return None
    ignored = {table.find(name) for name in (*settings.ignore, settings.mask or "")}
    likely = named_like(table, _FILE_WORDS)
    headers = [header for header in path_headers(table) if header not in ignored]
    headers = [h for h in headers if not _is_named_like_masks(h)] or headers
    if not headers or _is_named_like_masks(headers[0]):
        stems = [h for h in _naming_stems(table, images, likely) if h not in ignored]
        headers = [h for h in stems if not _is_named_like_masks(h)] or headers
    headers = [header for header in headers if header in likely] or headers
    if len(headers) > 1:
        cause = f"the columns {listing([repr(header) for header in headers])} all name images"
        raise InputError.at(table.place, cause, "Set data.file to the one that the model is given")
    return headers[0] if headers else None


def path_headers(table: Table) -> list[str]:
    """Return the columns in which most cells end as the name of an image file does."""
    return [
        header
        for header in table.worded_headers
        if (sample := [text for text in _sample(table, header) if text])
        and sum(text.lower().endswith(IMAGE_SUFFIXES) for text in sample) * 2 >= len(sample)
    ]


def mask_header(table: Table, settings: DataSettings, file: str) -> str | None:
    """Return the column of masks: the spec's, or else the one of paths that is named like masks."""
    if settings.mask:
        return table.require(settings.mask, "data.mask")
    headers = [h for h in path_headers(table) if h != file and _is_named_like_masks(h)]
    return headers[0] if len(headers) == 1 else None


def images_beside(folder: Folder, table: Table, settings: DataSettings) -> list[str]:
    """Return the images near a table, if it lists them by id."""
    ids = [h for h in table.headers if _NAMING_WORDS.intersection(header_words(h))]
    ids = [h for h in ids if h not in map(table.find, [settings.id or "", *settings.ignore])]
    if not ids or settings.file or settings.features or path_headers(table):
        return []
    images = images_near(folder.path)
    likely = named_like(table, _FILE_WORDS)
    headers = set(ids).intersection(_naming_stems(table, images, likely))
    # A wide table of features may have a row number, and numbered pictures nearby.
    if len(table.headers) > _MOST_COLUMNS_BESIDE_NUMBERS:
        headers = {h for h in headers if h in likely or not "".join(_sample(table, h)).isdigit()}
    return images if headers else []


def images_near(folder: Path) -> list[str]:
    """Return the images in and below a folder. The search is bounded, nearest first."""
    images: list[str] = []
    pending, room = deque([""]), _MOST_ENTRIES_SEARCHED
    for _ in range(_MOST_FOLDERS_SEARCHED):
        if not pending:
            break
        prefix = pending.popleft()
        with suppress(OSError), os.scandir(folder / prefix) as entries:
            for entry in islice(entries, room):
                room -= 1
                if entry.name.lower().endswith(IMAGE_SUFFIXES):
                    images += [] if is_clutter(entry.name) else [prefix + entry.name]
                elif entry.is_dir() and not is_clutter(entry.name):
                    pending.append(f"{prefix}{entry.name}/")
    return images


def _sample(table: Table, header: str) -> list[str]:
    sample: list[str] = table[header][:: max(1, len(table) // _SAMPLE_ROWS)].tolist()
    return sample


def _is_named_like_masks(header: str) -> bool:
    return not MASK_WORDS.isdisjoint(header_words(header))


def _without_padding(name: str) -> str | None:
    """Return the id of `0012.png` as a spreadsheet saves it."""
    match = re.fullmatch(r"0+([0-9]+)", stem(posixpath.basename(name)))
    return match[1] if match else None


def _naming_stems(table: Table, images: Sequence[str], likely: list[str]) -> list[str]:
    stems = {fold(stem(posixpath.basename(name))) for name in images}
    stems.update(filter(None, map(_without_padding, images)))
    shares = {}
    for header in table.headers if stems else ():
        sample = _sample(table, header)
        found = {text for text in sample if fold(re.split(r"[/\\]", text)[-1]) in stems}
        is_named = header in likely or not _NAMING_WORDS.isdisjoint(header_words(header))
        # Any column of small numbers matches files that are numbered.
        if found and (is_named or not "".join(found).isdigit()):
            # Long ids match by no accident, even if only a part of the images was downloaded.
            is_telling = is_named and min(map(len, found)) >= _LEAST_TELLING_ID
            if len(found) > len(sample) / (20 if is_telling else 2):
                shares[header] = len(found)
    return [header for header, share in shares.items() if share == max(shares.values())]


def listed_files(
    tree: Tree, folder: str, table: Table, header: str, faults: list[Fault]
) -> list[str]:
    """Return the files that a column names. `folder` is the manifest's own within the tree."""
    origins = table[table.origin].tolist() if table.origin else [""] * len(table)
    finder, names = _Finder(tree, {posixpath.dirname(origin) for origin in set(origins)}), []
    for row, text, origin in zip(table.rows.tolist(), table[header].tolist(), origins, strict=True):
        found = finder.find(text, posixpath.dirname(origin) if origin else folder)
        if len(found) == 1:
            names += found
            continue
        cause = f"there is no file {text!r}" if text else "the path is missing"
        if found:
            cause += f" as such, and it may mean any of {listing(found, 3)}"
        place = rows_place(tree.place(origin) if origin else table.place, [row])
        faults.append(
            Fault(place, cause, "Give a path relative to the manifest, or remove the row")
        )
    return names


def read_manifest(
    tree: Tree,
    folder: str,
    table: Table,
    header: str,
    settings: DataSettings,
    images: list[str],
    notes: list[str],
    reads: TargetKind,
    inputs: InputsFile | None = None,
) -> Catalogue:
    """Read a manifest that lies in the tree's `folder`, and should list all of `images`."""
    faults = list(table.faults)
    names = listed_files(tree, folder, table, header, faults)
    files = ImageFiles(tree, names, settings, has_modalities=reads == "mask")
    masked, masks = mask_header(table, settings, header), None
    if reads == "mask":
        if masked is None:
            remedy = f"Set data.mask to one of: {listing(table.headers, 40)}"
            raise InputError.at(table.place, "no column is named as the masks", remedy)
        masks = MaskFiles(files, listed_files(tree, folder, table, masked, faults))
    faults = first_faults(faults, table.place)
    paths = below_wrappers([name.split("/") for name in names]) if names else []
    columns, groups, by_column = None, None, settings
    if settings.group_pattern or (asks_for_patient_id(settings) and not table.find("PatientID")):
        by_column = settings.model_copy(update={"group": None})
        with collect_into(faults):
            groups = groups_of_files(tree, names, settings, notes)
    with collect_into(faults):
        labels = unlabelled(len(table)) if masks else _folder_labels(paths)
        described = _without(table, masked) if masks else table
        roles = read_roles(described, by_column, notes, labels, reads, None if faults else groups)
    with collect_into(faults):
        columns = _columns(table, by_column, inputs, {header, masked}, notes)
    if faults:
        raise InputError(*faults, *first_faults(files.faults(_FILES_TRIED), table.place))
    if roles.parts is None:
        roles = replace(roles, parts=split_by_folder(paths))
    if repeats := len(names) - len(set(names)):
        notes.append(f"{plural(repeats, 'row')} of the manifest: the same file as an earlier row.")
    listed = {*names, *(masks.names if masks else ())}
    notes += unread_note([name for name in images if name not in listed], "not in the manifest")
    catalogue = image_catalogue("a manifest of image files", files, roles, notes, masks)
    keys = ROLE_KEYS | LABEL_GAP_KEYS | ({"file", "mask"} if masks else {"file"})
    return replace(catalogue, used_keys=keys, extra_features=(columns,) if columns else ())


def _without(table: Table, header: str | None) -> Table:
    """Return the table without the masks' column, which may be named `label`."""
    kept = [place for place, own in enumerate(table.headers) if own != header]
    return replace(table, headers=tuple(table.headers[n] for n in kept), cells=table.cells[:, kept])


def _columns(
    table: Table,
    settings: DataSettings,
    inputs: InputsFile | None,
    paths: set[str | None],
    notes: list[str],
) -> TableFeatures | None:
    """Read the model's second input, if the spec asks for one, or point out unused columns."""
    if settings.features or inputs:
        rows = np.repeat(np.arange(len(table)), settings.records_per_file)
        return read_columns(table.take(rows), settings, inputs, notes)
    taken = {*paths, *role_headers(table, settings), *map(table.find, settings.ignore)}
    taken.update(id_headers(table))
    if unused := [header for header in table.headers if header not in taken]:
        notes.append(
            f"The model is given the images alone, and not the columns {listing(unused, 12)}. For "
            "a model that takes columns as a second input, name the paths' column in data.file "
            "and list them in data.features. Or else list them in data.ignore."
        )
    return None


def _folder_labels(paths: list[list[str]]) -> Named | None:
    """Return the classes of images in class folders, where the manifest gives none."""
    paths = [path[1:] if fold(path[0]) in PARTS else path for path in paths]
    if not paths or any(len(path) != 2 for path in paths):
        return None
    labels = name_categories([path[0] for path in paths])
    return labels if len(labels.names) > 1 else None


class _Finder:
    def __init__(self, tree: Tree, manifest_folders: set[str]) -> None:
        self._tree = tree
        self._manifest_folders = manifest_folders

    def find(self, text: str, folder: str) -> list[str]:
        """Return the files that a cell may mean. Copies of one file count once."""
        path = text.replace("\\", "/")
        if not path:
            return []
        if name := self._tree.find(posixpath.normpath(posixpath.join(folder, path))):
            return [name]
        found = self._elsewhere(fold(posixpath.normpath(path)), fold(folder))
        found = [name for name in found if not self._is_foreign(name, path, folder)]
        are_copies = len(found) == 2 and len(set(map(self._tree.digest, found))) == 1
        return found[:1] if are_copies else found

    def _is_foreign(self, name: str, path: str, folder: str) -> bool:
        """Tell whether a file belongs to another site, whose folder the cell does not name."""
        parents = map(str, PurePosixPath(name).parents)
        owner = next((parent for parent in parents if parent in self._manifest_folders), folder)
        return not f"{folder}/".startswith(f"{owner}/") and owner not in path

    def _elsewhere(self, path: str, folder: str) -> list[str]:
        """Find a file by its bare name, or by a path from further up or another machine."""
        is_absolute, parts = bool(re.match(r"/|[a-z]:/", path)), path.split("/")
        for start in range(len(parts) if is_absolute else max(1, len(parts) - 1)):
            rest = "/".join(parts[start:])
            if exact := self._by_ending.get(f"//{posixpath.join(folder, rest)}"):
                return exact
            if start == 0 and rest in self._by_ending:
                return self._by_ending[rest]
        return self._by_number.get(path, [])

    @cached_property
    def _by_number(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self._tree.names:
            if number := _without_padding(name):
                index[number].append(name)
        return index

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """Each file under every ending of its path, with and without its extension.

        Its whole path is there once more, after two slashes.
        """
        index = defaultdict(list)
        for name in self._tree.names:
            for spelling in {fold(name), fold(stem(name))}:
                index[f"//{spelling}"].append(name)
                parts = spelling.split("/")
                for start in range(len(parts)):
                    index["/".join(parts[start:])].append(name)
        return index
