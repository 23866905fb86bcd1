"""Loading the `Dataset` that the `[data]` table of a spec describes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from fedaudit.data.coded_rows import CodedRows
from fedaudit.data.dataset import Dataset, TargetKind
from fedaudit.data.images.masks import mask_classes
from fedaudit.data.limits import MAX_CLASSES
from fedaudit.data.naming import count_look_alikes, listing, plural
from fedaudit.data.remembered import remembered
from fedaudit.data.settings import PIXEL_KEYS, SOURCE_KEYS, DataSettings
from fedaudit.data.sources.catalogue import Catalogue, Features, Masks
from fedaudit.data.sources.opening import open_source
from fedaudit.data.splitting import Selection, select
from fedaudit.data.store import Store, Stored, digest_of
from fedaudit.data.tables.features import CodedTable, TableFeatures
from fedaudit.data.tables.text_column import TextColumn, Tokenizer
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.installation import software_digest

MOST_DENSE_VALUES = 1 << 23
_FEW_CLASSES = 20
_UNTESTED_CLASS = (
    "A class is in no test record, so training records decide the model's outputs. List all the "
    "classes in data.classes."
)


def load_dataset(
    settings: DataSettings,
    base: Path,
    seed: int,
    store: Path,
    reads: TargetKind = "class",
    tokenizer: Tokenizer | None = None,
) -> Dataset:
    """Read, sample and split the records.

    Args:
        settings: The `[data]` table.
        base: The folder that its paths are relative to.
        seed: Decides the sample and the split.
        store: The folder into which the records are decoded once. Runs may share it.
        reads: The kind of target that the task needs.
        tokenizer: Reads `data.text`.
    """
    arrays = Store(store)

    def load() -> Dataset:
        with open_source(settings, base, arrays, reads) as catalogue:
            catalogue = with_tokenizer(catalogue, tokenizer)
            return split_source(catalogue, settings, seed, arrays, reads)

    return remembered(settings, base, arrays, [seed, reads], load)


def split_source(
    catalogue: Catalogue,
    settings: DataSettings,
    seed: int,
    store: Store,
    reads: TargetKind,
) -> Dataset:
    """Sample, split and decode the records of an open source, as `load_dataset` does."""
    if reads == "class":
        _check_classes(catalogue)
    notes: list[str] = []
    selection = select(catalogue, settings, seed, notes)
    return dataset_of(catalogue, selection, settings, store, notes)


def with_tokenizer(catalogue: Catalogue, tokenizer: Tokenizer | None) -> Catalogue:
    if not isinstance(texts := catalogue.features, TextColumn):
        return catalogue
    return replace(catalogue, features=replace(texts, tokenizer=tokenizer))


def dataset_of(
    catalogue: Catalogue,
    selection: Selection,
    settings: DataSettings,
    store: Store,
    notes: Iterable[str] = (),
) -> Dataset:
    """Decode the selected records of an open source. `notes` join the data set's warnings."""
    records, is_test = selection.records, selection.is_test
    units = records if catalogue.groups is None else catalogue.groups[records]
    decoded, table = list[Stored](), None
    for source in (catalogue.features, *catalogue.extra_features):
        if isinstance(source, TableFeatures):
            table = source.fit(records, is_test, units if settings.for_proof else None)
            decoded.append(_store_table(table, records, store, may_code=not decoded))
        else:
            decoded.append(_decode(source, selection, settings, store))
    features, *extra = decoded
    dataset = _assemble(catalogue, selection, features, store)
    if extra:
        digest = digest_of(dataset.fingerprint, [each.digest for each in extra])
        arrays = tuple(each.array for each in extra)
        dataset = replace(dataset, extra_features=arrays, fingerprint=digest)
    if catalogue.masks:
        dataset = _with_masks(dataset, catalogue.masks, selection, settings, store)
    if table:
        dataset = replace(
            dataset,
            encoding=table.encoding,
            fitted_on_training=(*dataset.fitted_on_training, *table.fitted_on_training),
            blurred_share=table.blurred_share(records[~is_test], units[~is_test]),
            target_scale=catalogue.target_scale,
            table_rows=None if catalogue.rows is None else store.put(catalogue.rows[records]).array,
        )
    if catalogue.with_item_form:
        dataset = catalogue.with_item_form(dataset, selection.records, store)
    warnings = [*catalogue.notes, *_unused_key_notes(catalogue, settings), *notes, *features.notes]
    warnings += [*(note for each in extra for note in each.notes), *dataset.warnings]
    warnings += [*_spelling_notes(dataset), *_class_notes(dataset), *_site_notes(dataset)]
    parted = catalogue.parted_people
    if parted and settings.group == "":  # The spec asks for records, and the reader should know.
        warnings, parted = [*warnings, parted], ""
    fitted = [*dataset.fitted_on_training, *_fitted_outputs(catalogue, dataset)]
    if catalogue.encoding_check:
        fitted += catalogue.encoding_check(selection.records, selection.is_test, features.array)
    return replace(
        dataset,
        warnings=tuple(dict.fromkeys(warnings)),
        fitted_on_training=tuple(fitted),
        parted_people=parted,
        other_task="" if catalogue.has_listed_classes else catalogue.other_task,
        positions=store.put(selection.records.astype(np.int64)).array,
    )


def _fitted_outputs(catalogue: Catalogue, dataset: Dataset) -> list[str]:
    """Return a note if a class that no test record has shows itself by an output of the model."""
    if catalogue.masks:
        return []
    tested = dataset.targets_of(dataset.test)
    if catalogue.targets is not None:
        is_fitted = catalogue.targets.are_found and not tested.any(axis=0).all()
    else:
        is_tested = len(np.unique(tested)) == dataset.num_classes
        is_fitted = not (catalogue.has_listed_classes or is_tested)
    return [_UNTESTED_CLASS] if is_fitted else []


def _check_classes(catalogue: Catalogue) -> None:
    classes = len(catalogue.labels.names)
    if not 2 <= classes <= MAX_CLASSES:
        raise InputError.at(
            "data.label",
            f"the records have {plural(classes, 'class')}, and an audit takes 2 to {MAX_CLASSES:,}",
            'Label each record with its class, or for a measurement set task.name = "regression"',
        )
    if classes > max(_FEW_CLASSES, len(catalogue) / 2):
        raise InputError.at(
            "data.label",
            f"{len(catalogue):,} records have {classes:,} labels, as ids or measurements do",
            'Label each record with a class. For a measurement, set task.name = "regression", or '
            "put it into bands",
        )


def _unused_key_notes(catalogue: Catalogue, settings: DataSettings) -> list[str]:
    unused = SOURCE_KEYS - catalogue.used_keys - catalogue.features.used_keys
    unused = unused.difference(*(extra.used_keys for extra in catalogue.extra_features))
    unused -= {"mask_threshold", "ignore_label", "volumes"} if catalogue.masks else set()
    keys = [f"data.{key}" for key in settings.model_dump(exclude_defaults=True) if key in unused]
    return [f"The source is {catalogue.layout}, with no use for {listing(keys)}."] if keys else []


def _decode(source: Features, selection: Selection, settings: DataSettings, store: Store) -> Stored:
    records = selection.records
    contents = source.key(records, selection.is_test)

    def decode(notes: list[str]) -> Iterator[Array]:
        yield from source.decode(records, selection.is_test, store, notes)
        if source.key(records, selection.is_test) != contents:
            cause = "its files changed while they were being read"
            raise InputError.at("data.source", cause, "Run again when they are complete")

    decoding = settings.model_dump(include={*PIXEL_KEYS, "slices"})
    key = contents and digest_of(contents, decoding, software_digest())
    return store.decode_once(key, len(records), decode)


def _store_table(table: CodedTable, records: Ints, store: Store, *, may_code: bool) -> Stored:
    """Store a table's inputs as they are while that is cheap, and otherwise as codes."""
    count, width = len(records), table.encoding.width
    if not may_code or count * width <= MOST_DENSE_VALUES or width <= 2 * len(table.coders):
        return store.decode_once(None, count, lambda _: table.dense_blocks(records))
    places = store.decode_once(None, count, lambda _: (b.places for b in table.blocks(records)))
    values = store.decode_once(None, count, lambda _: (b.values for b in table.blocks(records)))
    rows = cast(Array, CodedRows(places.array, values.array, width))
    return Stored(rows, digest_of(places.digest, values.digest, width))


def _with_masks(
    dataset: Dataset, masks: Masks, selection: Selection, settings: DataSettings, store: Store
) -> Dataset:
    """Return the data set with its masks as targets, and with the notes on them."""
    records, size = selection.records, dataset.input_shape[1:]
    how = (size, settings.slices, settings.mask_threshold, software_digest())
    key = (contents := masks.key(records)) and digest_of(contents, how)
    values = store.decode_once(key, len(records), partial(masks.decode, records, size))
    notes = list(values.notes)
    titles = masks.titles if settings.mask_threshold is None else {}
    classes = mask_classes(values.array, selection.is_test, settings, titles, notes)
    key = digest_of(values.digest, sorted(classes.index_of.items()))
    targets = store.decode_once(key, len(records), lambda _: classes.indices(values.array))
    return replace(
        dataset,
        targets=targets.array,
        target_names=classes.names,
        fingerprint=digest_of(dataset.fingerprint, targets.digest, len(classes.names)),
        warnings=tuple(notes),
        fitted_on_training=(_UNTESTED_CLASS,) if classes.is_fitted else (),
    )


def _assemble(
    catalogue: Catalogue, selection: Selection, features: Stored, store: Store
) -> Dataset:
    records = selection.records
    indices: dict[str, Ints] = {
        "labels": catalogue.labels.indices[records],
        "train": np.flatnonzero(~selection.is_test),
        "test": np.flatnonzero(selection.is_test),
    }
    site_names: tuple[str, ...] = ()
    if catalogue.groups is not None:
        indices["groups"] = np.unique(catalogue.groups[records], return_inverse=True)[1]
    if catalogue.sites is not None:
        present, indices["sites"] = np.unique(catalogue.sites.indices[records], return_inverse=True)
        site_names = tuple(catalogue.sites.names[site] for site in present)
    stored = {name: store.put(array.astype(np.int64)) for name, array in indices.items()}
    digests = {name: array.digest for name, array in stored.items()}
    targets = catalogue.targets and store.put(catalogue.targets.values[records])
    digests |= {"targets": targets.digest} if targets else {}
    return Dataset(
        features=features.array,
        labels=stored["labels"].array,
        class_names=catalogue.labels.names,
        train=stored["train"].array,
        test=stored["test"].array,
        fingerprint=digest_of(features.digest, digests, len(catalogue.labels.names), site_names),
        groups=stored["groups"].array if "groups" in stored else None,
        sites=stored["sites"].array if "sites" in stored else None,
        site_names=site_names,
        store=store.folder,
        targets=targets.array if targets else None,
        target_names=catalogue.targets.names if catalogue.targets else (),
    )


def _spelling_notes(dataset: Dataset) -> list[str]:
    return [
        f"{count:,} {kind} differ only in their zeros, as codes may, and are kept apart. If they "
        "are the same, spell them alike."
        for kind, names in (("classes", dataset.class_names), ("sites", dataset.site_names))
        if (count := count_look_alikes(names))
    ]


def _class_notes(dataset: Dataset) -> list[str]:
    """Count the classes that a part lacks. They are small, so their names stay out of a report."""
    if dataset.targets is not None:
        return []
    return [
        f"No {part} record is of {absent:,} of the {dataset.num_classes:,} classes."
        for part, records in (("training", dataset.train), ("test", dataset.test))
        if (absent := dataset.num_classes - len(np.unique(dataset.labels[records])))
    ]


def _site_notes(dataset: Dataset) -> list[str]:
    if not (shared := dataset.groups_at_several_sites):
        return []
    groups = len(np.unique(dataset.units))
    return [
        f"Groups with records at several sites ({shared:,} of {groups:,}) are kept "
        "whole, at the site that has most of them. If each site numbers its groups itself, set "
        "data.local_ids = true."
    ]
