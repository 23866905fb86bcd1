"""What `init` proposes for image files: masks, patients, and the meaning of blank labels."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress

from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.class_folders import GROUP_BY_FOLDER, read_class_folders
from fedaudit.data.sources.manifest import listed_files, mask_header
from fedaudit.data.sources.mask_folders import holds_masks, pair_files
from fedaudit.data.sources.opening import Contents
from fedaudit.data.sources.patients import (
    PATIENT_ID,
    folder_pattern,
    has_patient_ids,
    likely_pattern,
)
from fedaudit.data.sources.tree import Tree
from fedaudit.data.tables.guessing import Choices, Guess, guess_columns
from fedaudit.data.tables.headers import distinct
from fedaudit.data.tables.table import Table
from fedaudit.support.errors import InputError

SEGMENTATION = "segmentation"
_LEAST_GROUP_FOLDERS = 10


def manifest_guesses(
    contents: Contents, table: Table, paths: str, settings: DataSettings, named: Choices
) -> list[Guess]:
    """Guess the keys for a manifest, whose column of images is `paths`."""
    guesses, masks = [], mask_header(table, settings, paths)
    if masks and named.get("task", "" if named.get("label") else SEGMENTATION) == SEGMENTATION:
        guesses = [Guess("mask", masks, "by its name"), _segmentation()]
        named = {"label": "", **named, "task": SEGMENTATION}
    guesses += guess_columns(table, paths, named)
    chosen = {**named, **{guess.key: guess.value for guess in guesses}}
    if "group" in chosen:
        return guesses
    names = listed_files(contents.tree, posixpath.dirname(contents.table_name), table, paths, [])
    if found := _patient_guesses(contents.tree, names):
        return guesses + found
    label = table.find(name) if isinstance(name := chosen.get("label"), str) else None
    pattern = folder_pattern(names, len(distinct(table, label)) if label else 0)
    if pattern and (masks or chosen.get("label")):  # Otherwise the folders are the classes.
        guesses.append(Guess("group_pattern", pattern, "the images lie in many folders"))
    return guesses


def folder_guesses(contents: Contents, settings: DataSettings, named: Choices) -> list[Guess]:
    tree, images = contents.tree, list(contents.images)
    guesses, folders = [], 0
    task = named.get("task") or (SEGMENTATION if holds_masks(tree, images, settings) else "")
    if task == SEGMENTATION:
        guesses.append(_segmentation())
        images = [files[0] for files in pair_files(images).images.values()]
        folders = len({posixpath.dirname(name) for name in images})
    else:
        by_folder = settings.model_copy(update={"group": GROUP_BY_FOLDER})
        with suppress(InputError):
            groups = read_class_folders(tree, images, by_folder, []).groups
            folders = 0 if groups is None else groups.max() + 1
    if "group" in named:
        return guesses
    if _LEAST_GROUP_FOLDERS <= folders < len(images):
        return [*guesses, Guess("group", GROUP_BY_FOLDER, "from the folders that hold the images")]
    return guesses + _patient_guesses(tree, images)


def _segmentation() -> Guess:
    return Guess("task", SEGMENTATION, "each image has a mask")


def _patient_guesses(tree: Tree, names: Sequence[str]) -> list[Guess]:
    if names and has_patient_ids(tree, names):
        return [Guess("group", PATIENT_ID, "DICOM files share it")]
    pattern = likely_pattern(names)
    return [Guess("group_pattern", pattern, "it recurs in the paths")] if pattern else []
