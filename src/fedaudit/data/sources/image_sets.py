"""What the readers of image files share: the catalogue, split folders and notes on files."""

import posixpath
from collections import Counter
from dataclasses import replace

import numpy as np

from fedaudit.data.images.files import ImageFiles, MaskFiles
from fedaudit.data.naming import Named, fold, listing, plural
from fedaudit.data.sources.catalogue import PARTS, Catalogue, parts_named
from fedaudit.data.sources.patients import groups_of_files, ungrouped_patients
from fedaudit.data.store import check_decoded_size
from fedaudit.data.tables.roles import Roles
from fedaudit.support.arrays import Ints

_LEAST_BYTES_A_RECORD = 1024


def image_catalogue(
    layout: str, files: ImageFiles, roles: Roles, notes: list[str], masks: MaskFiles | None = None
) -> Catalogue:
    """Make a record of each slice. Without other groups, a volume's slices are a group."""
    slices, groups = files.settings.records_per_file, roles.groups
    check_decoded_size(len(files.names) * slices, _LEAST_BYTES_A_RECORD)
    if groups is None:
        groups = groups_of_files(files.tree, files.names, files.settings, notes)
    parted = roles.parted_people
    if groups is None and not parted:
        known = [roles.labels.indices, roles.sites and roles.sites.indices, roles.parts]
        kinds = np.unique([own for own in known if own is not None], axis=1).shape[1]
        parted = ungrouped_patients(files.tree, files.names, kinds)
    file = np.repeat(np.arange(len(files.names)), slices)
    volumes = file if slices > 1 else None
    return Catalogue(
        layout,
        files,
        Named(roles.labels.indices[file], roles.labels.names),
        groups=volumes if groups is None else groups.indices[file],
        sites=roles.sites and Named(roles.sites.indices[file], roles.sites.names),
        parts=None if roles.parts is None else roles.parts[file],
        notes=tuple(notes),
        targets=roles.targets and replace(roles.targets, values=roles.targets.values[file]),
        masks=masks,
        encoding_check=files.fitted_on_training,
        ids=[(roles.ids or files.names)[index] for index in file.tolist()],
        group_names=groups and Named(groups.indices[file], groups.names),
        rows=None if roles.rows is None else roles.rows[file],
        parted_people=parted,
        other_task=roles.other_task,
    )


def below_wrappers(paths: list[list[str]]) -> list[list[str]]:
    """Strip the leading folders that all the paths share, keeping each file's own folder."""
    shared = 0
    while all(len(path) > shared + 2 and path[shared] == paths[0][shared] for path in paths):
        shared += 1
    return [path[shared:] for path in paths]


def split_by_folder(paths: list[list[str]]) -> Ints | None:
    """Return each file's part, if all lie in folders such as `train` and `test`."""
    tops = [path[0] for path in paths]
    return parts_named(tops) if all(fold(top) in PARTS for top in set(tops)) else None


def unread_note(names: list[str], reason: str) -> list[str]:
    """Count the unread files by their extension, since a file's name may name a person."""
    if not names:
        return []
    suffixes = (posixpath.splitext(name)[1].lower() for name in names)
    kinds = Counter(
        suffix if suffix[1:].isalpha() and len(suffix) < 9 else "other" for suffix in suffixes
    )
    counts = listing([f"{count:,} {kind}" for kind, count in kinds.most_common()])
    return [f"{plural(len(names), 'file')} {reason}: not read ({counts})."]
