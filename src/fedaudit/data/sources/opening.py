"""Recognising a source's layout, and handing it to its reader."""

import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fedaudit.data.agreed_inputs import with_fitted_held_out
from fedaudit.data.dataset import TargetKind
from fedaudit.data.images.files import IMAGE_SUFFIXES, is_image
from fedaudit.data.naming import fold, listing
from fedaudit.data.settings import DataSettings, path_of
from fedaudit.data.sources.arrays import read_digits
from fedaudit.data.sources.catalogue import Catalogue
from fedaudit.data.sources.class_folders import read_class_folders
from fedaudit.data.sources.feature_table import (
    open_table,
    open_tables,
    read_feature_table,
    table_names,
)
from fedaudit.data.sources.idx import idx_part, read_idx
from fedaudit.data.sources.image_sets import unread_note
from fedaudit.data.sources.in_memory import as_npz, as_parquet, is_frame, named_arrays
from fedaudit.data.sources.manifest import file_header, images_beside, path_headers, read_manifest
from fedaudit.data.sources.mask_folders import (
    description_file,
    has_folder_of_masks,
    holds_masks,
    read_mask_folders,
)
from fedaudit.data.sources.npz import read_npz
from fedaudit.data.sources.tree import Archive, Folder, Tree, open_archive, reading
from fedaudit.data.store import Store
from fedaudit.data.tables.inputs_file import InputsFile
from fedaudit.data.tables.label_gaps import settle_labels
from fedaudit.data.tables.reading import read_table
from fedaudit.data.tables.roles import wanted_columns
from fedaudit.data.tables.table import Table
from fedaudit.data.tables.text_column import TextColumn
from fedaudit.data.targets import in_order
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.settings import InMemory
from fedaudit.support.usercode import UserCode, is_code_reference

DIGITS = "digits"
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib", ".p")
_OTHER_ARCHIVES = (".tar.gz", ".tgz", ".tar", ".7z", ".rar", ".bz2", ".xz")
_LAYOUTS = "Give a table, a manifest, an NPZ file, or a folder or ZIP of class folders or IDX files"
_MOST_TABLES_TRIED = 10


@dataclass(frozen=True, eq=False)
class Contents:
    """What is at a path. The first of these that is there decides how it is read."""

    tree: Tree
    npz: Archive | None = None
    idx: tuple[str, ...] = ()
    table: Table | None = None
    table_name: str = ""
    images: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@contextmanager
def open_source(
    settings: DataSettings, base: Path, store: Store, reads: TargetKind = "class"
) -> Iterator[Catalogue]:
    """Open the source that the settings name, and yield its catalogue. No record is decoded."""
    if reads == "mask" and settings.volumes is None:
        settings = settings.model_copy(update={"volumes": not settings.slices})
    inputs = InputsFile.read(path_of(settings.inputs, base)) if settings.inputs else None
    if inputs and inputs.classes and not settings.classes and reads in ("class", "flags"):
        settings = settings.model_copy(update={"classes": list(inputs.classes)})
    given = settings.source.value if isinstance(settings.source, InMemory) else None
    with ExitStack() as stack:
        if settings.source == DIGITS:
            catalogue = read_digits(settings)
        elif (arrays := named_arrays(given)) is not None:
            contents = Contents(Folder(base), npz=stack.enter_context(as_npz(arrays, store)))
            catalogue = replace(_read(contents, settings, reads), layout="a dict of arrays")
        elif (table := open_frame(settings)) is not None:
            catalogue = _read(Contents(Folder(base), table=table), settings, reads, inputs)
        elif is_code_reference(settings.source):
            from fedaudit.data.sources.python_dataset import open_python_dataset

            code = UserCode.read(settings.source, base, "data.source")
            catalogue = stack.enter_context(open_python_dataset(code, settings, store, reads))
        else:
            contents = stack.enter_context(open_contents(settings, base))
            catalogue = _read(contents, settings, reads, inputs)
        raise_faults(_lacks(catalogue, settings, reads))
        yield _as_specified(catalogue, settings, reads, inputs)


def open_frame(settings: DataSettings) -> Table | None:
    """Return the table of a source that is a data frame, or None for any other source."""
    if isinstance(settings.source, InMemory) and is_frame(frame := settings.source.value):
        return read_table(as_parquet(frame), "data.source", wanted_columns(settings))
    return None


def _lacks(catalogue: Catalogue, settings: DataSettings, reads: TargetKind) -> Iterator[Fault]:
    """Yield a fault for each thing that the spec or the task needs and the source lacks."""
    source = f"the source is {catalogue.layout}"
    for role, name, found in (
        ("group", settings.group, catalogue.groups),
        ("site", settings.site, catalogue.sites),
    ):
        if name and found is None:
            remedy = (
                f"List the records in a table or manifest with that column, or remove data.{role}"
            )
            yield Fault(f"data.{role}", f"{source}, with no column '{name}'", remedy)
    if settings.group_pattern and catalogue.groups is None:
        remedy = "Name a column in data.group instead"
        yield Fault("data.group_pattern", f"{source}, with no paths of images", remedy)
    if reads == "mask" and catalogue.masks is None:
        remedy = "Give folders of images and masks, a manifest of both, an NPZ or a dataset"
        yield Fault("task.name", f"{source}, with no masks", remedy)
    if reads == "tokens" and not isinstance(catalogue.features, TextColumn):
        remedy = "Give a table, and name its column in data.text"
        yield Fault("task.name", f"{source}, with no text", remedy)
    if reads in ("flags", "numbers") and catalogue.targets is None:
        remedy = "Use classification, or list the records and their targets in a table"
        yield Fault("task.name", f"{source}, with one class for each record", remedy)


def _as_specified(
    catalogue: Catalogue, settings: DataSettings, reads: TargetKind, inputs: InputsFile | None
) -> Catalogue:
    """Return the catalogue with the classes, groups and split that the spec asks for."""
    if settings.classes and reads == "class":
        is_agreed = inputs and list(inputs.classes) == settings.classes
        key = "the classes of data.inputs" if is_agreed else "data.classes"
        labels = in_order(catalogue.labels, settings.classes, key)
        catalogue = replace(catalogue, labels=labels, has_listed_classes=True)
    if settings.local_ids and catalogue.groups is not None and catalogue.sites is not None:
        groups = catalogue.groups * len(catalogue.sites.names) + catalogue.sites.indices
        catalogue = replace(catalogue, groups=groups)
    if inputs is None:
        return catalogue
    if scale := inputs.target_scale:
        catalogue = replace(catalogue, target_scale=(scale.mean, scale.std))
    return with_fitted_held_out(catalogue, inputs, settings.test_fraction)


@contextmanager
def open_contents(settings: DataSettings, base: Path) -> Iterator[Contents]:
    """Find what is at the source's path, and read its table if it has one."""
    path = path_of(settings.source, base)
    with reading(path):
        is_folder, is_file = path.is_dir(), path.is_file()
    if is_folder:
        yield _search(Folder(path), settings)
    elif not is_file:
        cause = f"there is no file or folder {path}"
        raise InputError.at("data.source", cause, 'Give a path relative to the spec, or "digits"')
    elif path.suffix.lower() in (".zip", ".npz"):
        with open_archive(path) as archive:
            is_npz = all(name.endswith(".npy") for name in archive.names) and archive.names
            yield Contents(archive, npz=archive) if is_npz else _search(archive, settings)
    else:
        yield _single_file(path, settings)


def _read(
    contents: Contents, settings: DataSettings, reads: TargetKind, inputs: InputsFile | None = None
) -> Catalogue:
    tree, table, notes = contents.tree, contents.table, list(contents.notes)
    if contents.npz:
        return read_npz(contents.npz, settings, reads)
    if contents.idx:
        return read_idx(tree, list(contents.idx), settings)
    if table is None:
        if reads == "mask":
            return read_mask_folders(tree, contents.images, settings, notes)
        catalogue = read_class_folders(tree, list(contents.images), settings, notes)
        if any(has(tree, contents.images, settings) for has in (holds_masks, has_folder_of_masks)):
            task = 'The files look like images and their masks. Set task.name = "segmentation".'
            return replace(catalogue, other_task=task)
        return catalogue
    notes += table.notes
    table = settle_labels(table, settings, reads, notes)
    if header := file_header(table, settings, contents.images):
        folder = posixpath.dirname(contents.table_name)
        return read_manifest(
            tree, folder, table, header, settings, list(contents.images), notes, reads, inputs
        )
    if settings.features and (paths := path_headers(table)):
        notes.append(
            f"The model is given the columns alone, and not the images in '{paths[0]}'. For a "
            f'model that takes both, set data.file = "{paths[0]}".'
        )
    return read_feature_table(table, settings, notes, reads, inputs)


def _single_file(path: Path, settings: DataSettings) -> Contents:
    tree, name = Folder(path.parent), path.name.lower()
    if (part := idx_part(name)) is not None:
        with reading(path.parent):
            pair = [file.name for file in path.parent.iterdir() if idx_part(file.name) == part]
        return Contents(tree, idx=tuple(sorted(pair)))
    if name.endswith(_PICKLES):
        cause = "it is a pickle, which can run code when read"
        raise InputError.at(path, cause, "Save the records as NPZ, with numpy.savez, or as a table")
    if name.endswith((*IMAGE_SUFFIXES, ".npy")):
        raise InputError.at(path, "it is one image or array, with no labels", _LAYOUTS)
    if name.endswith(_OTHER_ARCHIVES):
        raise InputError.at(path, "it is an archive other than ZIP", "Unpack it first")
    if name.endswith(".py"):
        raise InputError.at(path, "no function is named", f"Write {path.name}:FUNCTION")
    table = open_table(tree, path.name, settings)
    images = tuple(images_beside(tree, table, settings))
    return Contents(tree, table=table, table_name=path.name, images=images)


def _search(tree: Tree, settings: DataSettings) -> Contents:
    if idx := [name for name in tree.names if idx_part(name) is not None]:
        if len({posixpath.dirname(name) for name in idx}) > len({idx_part(name) for name in idx}):
            raise InputError.at(
                tree.path, "it holds several sets of IDX files", "Name one's folder"
            )
        return Contents(tree, idx=tuple(idx))
    is_picture = {name: is_image(tree, name) for name in tree.names}
    images = tuple(name for name in tree.names if is_picture[name])
    others = [name for name in tree.names if not is_picture[name]]
    tables = table_names(tree, others, settings, plain_text=not images)
    if images:
        read, table = _manifests(tree, tables, images, settings)
        name = read[0] if read else ""
        read += filter(None, [description_file(tree)])
    elif tables:
        name, table, read = tables[0], open_tables(tree, tables, settings), tables
    else:
        cause = (
            f"it holds no image and no table, only {listing(others)}" if others else "it is empty"
        )
        raise InputError.at(tree.path, cause, _LAYOUTS)
    notes = unread_note(
        [other for other in others if other not in read],
        f"other than {'images' if images else 'the table'}",
    )
    if tables and table is None:
        notes.append(
            "No table beside the images could be read as a list of them. If one says whose they "
            "are, name it as data.source, with data.file and data.group."
        )
    return Contents(tree, table=table, table_name=name, images=images, notes=tuple(notes))


def _manifests(
    tree: Tree, tables: list[str], images: tuple[str, ...], settings: DataSettings
) -> tuple[list[str], Table | None]:
    """Return the tables among the images that list them, if any do, and those tables joined."""
    named = [name for name in tables if posixpath.basename(name).lower().startswith("manifest.")]
    faults: list[Fault] = []
    found = {}
    for name in sorted(named or tables, key=lambda name: name.count("/"))[:_MOST_TABLES_TRIED]:
        with collect_into(faults):
            table = open_table(tree, name, settings)
            if file_header(table, settings, images):
                found[name] = table
            elif named:
                cause = "no column holds the paths of images"
                raise InputError.at(table.place, cause, "Name that column in data.file")
    if len(found) > 1:
        return _main_manifests(tree, found, settings)
    if not found and (named or settings.label or settings.group or settings.site or settings.file):
        raise_faults(faults)
    return list(found), next(iter(found.values()), None)


def _main_manifests(
    tree: Tree, found: dict[str, Table], settings: DataSettings
) -> tuple[list[str], Table]:
    """Join like manifests, such as train.csv and valid.csv, and pass over small unlike ones."""
    largest = max(found.values(), key=len)
    columns = set(map(fold, largest.headers))
    alike = [name for name, table in found.items() if set(map(fold, table.headers)) == columns]
    is_main = all(len(found[name]) * 2 < len(largest) for name in found if name not in alike)
    if is_main and len(alike) == 1:
        return alike, largest
    if is_main:
        joined = open_tables(tree, alike, settings)
        files = joined[file_header(joined, settings, tree.names) or joined.headers[1]].tolist()
        origins = joined[joined.headers[0]].tolist()
        rows = {
            (posixpath.dirname(own), file, own) for own, file in zip(origins, files, strict=True)
        }
        # Lists that share files are versions or folds of one list.
        if len({row[:2] for row in rows}) == len(rows):
            return alike, joined
    cause = f"it holds several manifests: {listing(list(found))}"
    raise InputError.at(tree.path, cause, "Name one of them in data.table, or join them")
