"""A table that lists image files, with their labels and perhaps their groups and sites."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from fedaudit.data.images.files import IMAGE_SUFFIXES, ImageFiles, first_faults
from fedaudit.data.naming import Named, fold, listing, name_categories, plural
from fedaudit.data.settings import ROLE_KEYS, DataSettings
from fedaudit.data.sources.catalogue import PARTS, Catalogue
from fedaudit.data.sources.image_sets import (
    below_wrappers,
    image_catalogue,
    split_by_folder,
    unread_note,
)
from fedaudit.data.sources.tree import Tree
from fedaudit.data.tables.roles import named_like, read_roles
from fedaudit.data.tables.table import Table, rows_place
from fedaudit.support.errors import Fault, InputError, collect_into

_FILE_WORDS = ("file", "filepath", "path", "image", "imagepath", "imagefile", "img")
_SAMPLE_ROWS = 200
# When a manifest is refused anyway, so many of its images are tried, to report them with it.
_FILES_TRIED = 2000


def file_header(table: Table, settings: DataSettings, images: Sequence[str]) -> str | None:
    """The column that holds the paths of images, if the table is a manifest.

    It may instead name the `images` that lie beside the table, without their extensions.
    """
    if settings.file:
        return table.require(settings.file, "data.file")
    if settings.features:
        return None
    ignored = {table.find(name) for name in settings.ignore}
    likely = named_like(table, _FILE_WORDS)
    headers = []
    for header in table.headers:
        sample = table[header][:_SAMPLE_ROWS].tolist()
        paths = sum(text.lower().endswith(IMAGE_SUFFIXES) for text in sample)
        if header not in ignored and paths * 2 >= len(sample):
            headers.append(header)
    headers = headers or [h for h in _naming_stems(table, images, likely) if h not in ignored]
    headers = [header for header in headers if header in likely] or headers
    if len(headers) > 1:
        cause = f"the columns {listing([repr(header) for header in headers])} all name images"
        raise InputError.at(table.place, cause, "Set data.file to the one that the model is given")
    return headers[0] if headers else None


def _naming_stems(table: Table, images: Sequence[str], likely: list[str]) -> list[str]:
    names = (fold(posixpath.basename(name)) for name in images)
    stems = Counter(posixpath.splitext(name.removesuffix(".gz"))[0] for name in names)
    headers = []
    for header in table.headers if stems else ():
        sample = table[header][:_SAMPLE_ROWS].tolist()
        found = {text for text in sample if stems[fold(text)] == 1}
        # Any column of small numbers matches files that are numbered.
        if len(found) * 2 > len(sample) and (header in likely or not "".join(found).isdigit()):
            headers.append(header)
    return headers


def read_manifest(
    tree: Tree,
    folder: str,
    table: Table,
    header: str,
    settings: DataSettings,
    images: list[str],
    notes: list[str],
) -> Catalogue:
    """`folder` is the manifest's own within the tree, and it should list all of `images`."""
    faults = list(table.faults)
    finder = _Finder(tree, folder)
    names = []
    for row, text in zip(table.rows.tolist(), table[header].tolist(), strict=True):
        if name := finder.find(text):
            names.append(name)
        else:
            cause = f"there is no file {text!r}" if text else "the path is missing"
            remedy = "Give a path relative to the manifest, or remove the row"
            faults.append(Fault(rows_place(table.place, [row]), cause, remedy))
    faults = first_faults(faults, table.place)
    files = ImageFiles(tree, names, settings)
    paths = below_wrappers([name.split("/") for name in names]) if names else []
    with collect_into(faults):
        roles = read_roles(table, settings, notes, _folder_labels(paths))
    if faults:
        raise InputError(*faults, *first_faults(files.faults(_FILES_TRIED), table.place))
    if roles.parts is None:
        roles = replace(roles, parts=split_by_folder(paths))
    listed = set(names)
    if repeats := len(names) - len(listed):
        notes.append(f"{plural(repeats, 'row')} of the manifest: the same file as an earlier row.")
    notes += unread_note([name for name in images if name not in listed], "not in the manifest")
    catalogue = image_catalogue("a manifest of image files", files, roles, notes)
    return replace(catalogue, used_keys=ROLE_KEYS | {"file"})


def _folder_labels(paths: list[list[str]]) -> Named | None:
    """The classes of images in class folders, for a manifest that only adds groups or sites."""
    paths = [path[1:] if fold(path[0]) in PARTS else path for path in paths]
    if not paths or any(len(path) != 2 for path in paths):
        return None
    labels = name_categories([path[0] for path in paths])
    return labels if len(labels.names) > 1 else None


class _Finder:
    def __init__(self, tree: Tree, folder: str) -> None:
        self._tree, self._folder = tree, folder

    def find(self, text: str) -> str | None:
        path = text.replace("\\", "/")
        if not path:
            return None
        name = self._tree.find(posixpath.normpath(posixpath.join(self._folder, path)))
        return name or self._elsewhere(fold(posixpath.normpath(path)))

    def _elsewhere(self, path: str) -> str | None:
        """The one file meant by a bare name, by a path from further up, or from another machine."""
        is_absolute = bool(re.match(r"/|[a-z]:/", path))
        matches = [
            name
            for name, own in self._by_base_name.get(posixpath.basename(path), [])
            if f"/{own}".endswith(f"/{path}")
            or (f"/{path}".endswith(f"/{own}") and (is_absolute or "/" in own))
        ]
        return matches[0] if len(matches) == 1 else None

    @cached_property
    def _by_base_name(self) -> dict[str, list[tuple[str, str]]]:
        """Each file, and its path from the manifest's folder with and without its extension."""
        index = defaultdict(list)
        for name in self._tree.names:
            own = fold(name.removeprefix(f"{self._folder}/"))
            stems = [own.removesuffix(suffix) for suffix in IMAGE_SUFFIXES if own.endswith(suffix)]
            for spelling in (own, *stems):
                index[posixpath.basename(spelling)].append((name, spelling))
        return index
