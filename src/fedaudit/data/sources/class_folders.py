"""A folder of images for each class, with or without train and test folders above them."""

from collections import Counter

from fedaudit.data.images.files import ImageFiles
from fedaudit.data.naming import fold, listing, name_categories, number_ids
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.catalogue import TEST_PARTS, TRAINING_PARTS, Catalogue
from fedaudit.data.sources.image_sets import image_catalogue, split_by_folder, unread_note
from fedaudit.data.sources.tree import Tree
from fedaudit.data.tables.roles import Roles
from fedaudit.support.errors import InputError

GROUP_BY_FOLDER = "folder"
"""As `data.group`, it makes a group of each folder inside a class folder."""


def read_class_folders(
    tree: Tree, images: list[str], settings: DataSettings, notes: list[str]
) -> Catalogue:
    """Return the catalogue of images whose folders name their classes."""
    paths = _below_root(images)
    parts = split_by_folder(list(paths.values()))
    if parts is None:
        _check_no_parts(tree, {path[0] for path in paths.values()})
    else:
        paths = {name: path[1:] for name, path in paths.items()}
    if not paths or any(len(path) < 2 for path in paths.values()):
        loose = next((name for name, path in paths.items() if len(path) < 2), images[0])
        raise InputError.at(
            tree.place(loose),
            "it is in no class folder, and no manifest gives its label",
            "Put the images of each class in a folder, or list them in a manifest.csv",
        )
    notes += unread_note([name for name in images if name not in paths], "beside the class folders")
    groups = None
    if settings.group == GROUP_BY_FOLDER:
        groups = number_ids(_folders(tree, paths), notes)
    elif not settings.has_groups and all(len(path) > 2 for path in paths.values()):
        notes.append(
            "The class folders have folders inside them. If each is one person, set "
            f'data.group = "{GROUP_BY_FOLDER}".'
        )
    if _holds_the_same_folders(list(paths.values())):
        notes.append(
            "Every class folder holds folders of the same names, and the outer ones were taken as "
            "the classes. If they are sites or people, list the images in a manifest."
        )
    roles = Roles(name_categories([path[0] for path in paths.values()]), groups, None, parts)
    layout = "class folders" if parts is None else "class folders under train and test folders"
    return image_catalogue(layout, ImageFiles(tree, list(paths), settings), roles, notes)


def _below_root(images: list[str]) -> dict[str, list[str]]:
    """Split each path, from the first folder that branches. Images above it are left out."""
    paths = {name: name.split("/") for name in images}
    while True:
        paths = {name: path for name, path in paths.items() if len(path) > 1}
        depths = Counter(len(path) > 2 for path in paths.values())
        if len({path[0] for path in paths.values()}) != 1 or depths[True] <= depths[False]:
            return paths
        paths = {name: path[1:] for name, path in paths.items()}


def _holds_the_same_folders(paths: list[list[str]]) -> bool:
    inner: dict[str, set[str]] = {path[0]: set() for path in paths}
    for path in paths:
        inner[path[0]].update(map(fold, path[1:-1]))
    first, *others = inner.values()
    return len(first) > 1 and bool(others) and all(names == first for names in others)


def _check_no_parts(tree: Tree, tops: set[str]) -> None:
    """Refuse folders such as `train_set` and `test_set`, which would be taken for classes."""
    parts = (*TRAINING_PARTS, *TEST_PARTS)
    words = {top: fold(top).replace("-", " ").replace("_", " ").split() for top in sorted(tops)}
    if any(set(own) & set(TRAINING_PARTS) for own in words.values()) and any(
        set(own) & set(TEST_PARTS) for own in words.values()
    ):
        others = [repr(top) for top in words if fold(top) not in parts]
        raise InputError.at(
            tree.path,
            f"its folders look like a split, but it is unclear what is in {listing(others)}",
            "Name the folders train, val and test, and move any others away",
        )


def _folders(tree: Tree, paths: dict[str, list[str]]) -> list[str]:
    if loose := [name for name, path in paths.items() if len(path) < 3]:
        raise InputError.at(
            tree.place(loose[0]),
            f"it is one of {len(loose):,} images directly in a class folder, and has no group",
            "Give each group a folder inside the class folder, or remove data.group",
        )
    return [path[1] for path in paths.values()]
