"""A site's records, parted exactly as they were in the real run."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedaudit.data.copies import units_with_copies
from fedaudit.data.dataset import Dataset
from fedaudit.data.load import dataset_of, with_tokenizer
from fedaudit.data.naming import fold, plural
from fedaudit.data.remembered import remembered
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.catalogue import VALIDATION, Catalogue
from fedaudit.data.sources.opening import open_source
from fedaudit.data.splitting import Selection
from fedaudit.data.store import Store, digest_of
from fedaudit.data.targets import in_order
from fedaudit.models.factory import ModelFactory
from fedaudit.models.transformer import pretrained_of, tokenizer_of
from fedaudit.site.spec import SiteSpec
from fedaudit.support.arrays import Bools
from fedaudit.support.errors import Fault, InputError, raise_faults, suggest
from fedaudit.tasks.registry import make_task, task_class
from fedaudit.tasks.task import Task


def load_site_records(spec: SiteSpec, site: str | None, store: Path) -> Dataset:
    """Read what the site trained on as `train`, and what it held out as `test`."""
    raise_faults(_drawing_faults(spec.data))
    # The model must get the columns as it got them in training, so none is scaled unasked.
    settings = spec.data.model_copy(update={"standardize": spec.data.standardize or False})
    arrays, reads = Store(store), task_class(spec.task, spec.base).reads

    def load() -> Dataset:
        with open_source(settings, spec.base, arrays, reads) as catalogue:
            text, notes = pretrained_of(spec.model, spec.data, spec.base), list[str]()
            catalogue = with_tokenizer(catalogue, tokenizer_of(text, spec.data))
            if spec.site.classes and reads == "class":
                labels = in_order(catalogue.labels, spec.site.classes, "site.classes")
                catalogue = replace(catalogue, labels=labels, has_listed_classes=True)
            selection = _own_split(catalogue, _at_site(catalogue, site), notes)
            return _without_copies(dataset_of(catalogue, selection, spec.data, arrays, notes))

    return remembered(spec.data, spec.base, arrays, ["site", site, spec.site.classes, reads], load)


def task_and_model(spec: SiteSpec, dataset: Dataset) -> tuple[Dataset, ModelFactory]:
    """Return the model of the spec's task, and the records with that task's strata."""
    task, dataset = site_task(spec, dataset)
    return dataset, ModelFactory.for_data(spec.model, spec.base, dataset, task)


def site_task(spec: SiteSpec, dataset: Dataset) -> tuple[Task, Dataset]:
    """Return the spec's task, and the records with that task's strata."""
    _require_cells(dataset, spec.site.min_cell)
    reads, text = (
        task_class(spec.task, spec.base).reads,
        pretrained_of(spec.model, spec.data, spec.base),
    )
    if reads == "class" and dataset.num_classes < 2:
        cause = "the site's records have one class"
        raise InputError.at("site.classes", cause, "List the label of each of the outputs")
    return make_task(spec.task, spec.base, dataset, vocabulary=text.vocabulary if text else 0)


def _require_cells(dataset: Dataset, least: int) -> None:
    unit = "record" if dataset.groups is None else "group"
    for part, records in (("trained on", dataset.train), ("held out", dataset.test)):
        if (count := len(np.unique(dataset.units[records]))) < least:
            cause = f"the site {part} {plural(count, unit)}, fewer than site.min_cell, {least}"
            raise InputError.at("data.source", cause, "Audit a run with more")


def _without_copies(dataset: Dataset) -> Dataset:
    """Leave out held-out copies of training records, since they are members."""
    units = units_with_copies(dataset)
    is_copy = np.isin(units[dataset.test], units[dataset.train])
    if not is_copy.any():
        return dataset
    note = f"Left out: {plural(int(is_copy.sum()), 'held-out record')} equal to training records."
    return replace(
        dataset,
        test=dataset.test[~is_copy],
        warnings=(*dataset.warnings, note),
        fingerprint=digest_of(dataset.fingerprint, "without copies"),
    )


def _drawing_faults(settings: DataSettings) -> Iterator[Fault]:
    if settings.limit is not None:
        cause = "references have to train on all of the site's records"
        yield Fault("data.limit", cause, "Remove it. To judge fewer, set membership.candidates")
    if "test_fraction" in settings.model_fields_set and not settings.inputs:
        cause = "records that are held out now were trained on then, and would hide any leak"
        yield Fault("data.test_fraction", cause, "Remove it, and give the run's own split")


def _at_site(catalogue: Catalogue, site: str | None) -> Bools:
    sites = catalogue.sites
    if sites is None or site is None or len(sites.names) == 1:
        return np.ones(len(catalogue), dtype=np.bool_)
    folded = list(map(fold, sites.names))
    if fold(site) not in folded:
        raise InputError.at("data.site", f"no record is at '{site}'", suggest(site, sites.names))
    here: Bools = sites.indices == folded.index(fold(site))
    return here


def _own_split(catalogue: Catalogue, kept: Bools, notes: list[str]) -> Selection:
    is_test, parts, groups = catalogue.is_test, catalogue.parts, catalogue.groups
    if is_test is None or parts is None or parts.min() == VALIDATION:
        raise InputError.at(
            "data.source",
            "it does not say which records were trained on and which were held out",
            "Give a column in data.split, folders named train and test, or an NPZ file with "
            "x_train, y_train, x_test and y_test. A table with data.inputs needs none of these",
        )
    is_trained = parts == parts.min()
    if catalogue.is_validation is not None:
        kept = kept & ~catalogue.is_validation
        notes.append("Validation records are left out: they may have steered the training.")
    elif parts.max() == VALIDATION:
        notes.append(
            "The held-out records are validation records, which may have steered training."
        )
    if groups is not None and (is_cut := is_test & np.isin(groups, groups[is_trained])).any():
        kept = kept & ~is_cut
        notes.append(
            f"Left out: {plural(int(is_cut.sum()), 'held-out record')} of groups that were "
            "trained on. A group is a non-member only if none of its records was."
        )
    records = np.flatnonzero(kept)
    if is_test[records].all() or not is_test[records].any():
        cause = "the site has no training records, or no held-out records of groups of their own"
        raise InputError.at("data.source", cause, "Hold out whole groups before the run")
    return Selection(records, is_test[records])
