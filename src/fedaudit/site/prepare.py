"""A site's model and records for its own training, exactly as its audit will make them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import nn

from fedaudit.audit.loading import SpecSource, files_of
from fedaudit.audit.spec import spec_model
from fedaudit.audit.spec_document import read_document
from fedaudit.data.agreed_inputs import make_inputs_file, table_features
from fedaudit.data.dataset import Dataset
from fedaudit.data.load import split_source
from fedaudit.data.naming import listing
from fedaudit.data.settings import path_of
from fedaudit.data.sources.opening import open_source
from fedaudit.data.store import Store, digest_of
from fedaudit.data.tables.inputs_file import INPUTS_FILE, InputsFile, TargetScale
from fedaudit.federation.client_dataset import ClientDataset
from fedaudit.federation.records import Records
from fedaudit.jobs.cache import Cache
from fedaudit.models.factory import ModelFactory
from fedaudit.site.records import load_site_records, task_and_model
from fedaudit.site.spec import SiteSpec
from fedaudit.support.arrays import Ints
from fedaudit.support.documents import validated
from fedaudit.support.errors import InputError
from fedaudit.support.usercode import blaming_user_code
from fedaudit.tasks.registry import make_task, task_class
from fedaudit.tasks.regression import Regression

_TABLES = ("seed", "task", "data", "model", "site")


@dataclass(frozen=True, eq=False)
class PreparedSite:
    """What `prepare` returns."""

    model: nn.Module
    """A new network. One seed gives the same starting weights at every site."""
    train_set: ClientDataset
    """The records to train on, as a PyTorch dataset of inputs and targets."""
    test_set: ClientDataset
    """The held-out records. Training on them would spoil the audit."""
    groups: Ints | None
    """The group of each record of `train_set`, or None without `data.group`."""


def prepare(spec: SpecSource, name: str | None = None) -> PreparedSite:
    """Return a site's model and records, exactly as `fedaudit site` makes them from the same spec.

    Args:
        spec: The site's spec, as a path or a dict.
        name: The site, in a table that holds several. By default, `site.name`.

    Returns:
        The `model`, the `train_set` with its `groups`, and the held-out `test_set`.

    Raises:
        InputError: With every fault in the data and the model.
    """
    loaded, cache = _read(spec), Cache()
    name = name or loaded.site.name
    with cache.in_use(), blaming_user_code():
        dataset = load_site_records(loaded, name, cache.data_folder)
        if len(dataset.site_names) > 1:
            cause = f"the records are of several sites: {listing(dataset.site_names)}"
            raise InputError.at("site.name", cause, "Set it to this site's, or pass name=")
        dataset, factory = task_and_model(loaded, dataset)
        train, test = (Records.of(dataset, rows) for rows in (dataset.train, dataset.test))
        return PreparedSite(
            factory.build(loaded.seed),
            ClientDataset(factory, train, fitted_on_training=dataset.fitted_on_training),
            ClientDataset(factory, test),
            train.groups,
        )


def prepare_model(spec: SpecSource) -> nn.Module:
    """Return the model that `prepare` gives each site, for a server that holds no records.

    Args:
        spec: A spec with `data.inputs`, as a path or a dict. Its `data.source` is not read.
    """
    loaded = _read(spec)
    if loaded.data.inputs is None:
        cause = "it is missing, and without records nothing else gives the model's inputs"
        raise InputError.at("data.inputs", cause, "Name a file from `fedaudit inputs`")
    inputs = InputsFile.read(path_of(loaded.data.inputs, loaded.base))
    names = tuple(map(str, loaded.site.classes or loaded.data.classes or inputs.classes))
    rows = np.arange(2)
    features = np.zeros((len(rows), inputs.width), np.float32)
    blank = Dataset(features, rows % 2, names, rows, rows, digest_of(inputs.digest))
    with blaming_user_code():
        if task_class(loaded.task, loaded.base).reads != "class":
            names = names or tuple(loaded.data.labels or ["label"])
            targets = np.zeros((len(rows), len(names)), np.float32)
            blank = replace(
                blank, labels=rows * 0, class_names=("all",), targets=targets, target_names=names
            )
        task, blank = make_task(loaded.task, loaded.base, blank)
        return ModelFactory.for_data(loaded.model, loaded.base, blank, task).build(loaded.seed)


def write_inputs(spec: SpecSource, out: Path, *, all_records: bool = False) -> InputsFile:
    """Write how a spec's table becomes inputs, as `fedaudit inputs` does, and return it.

    Args:
        spec: A spec, as a path or a dict. Any `data.inputs` in it is not used.
        out: The file to write.
        all_records: Whether the training records' categories get inputs too, which voids an ε.
    """
    loaded, cache = _read(spec), Cache()
    own = path_of(loaded.data.inputs, loaded.base) if loaded.data.inputs else None
    INPUTS_FILE.check(out, [path for path in files_of(spec) if path.absolute() != own])
    settings = loaded.data.model_copy(update={"inputs": None, "for_proof": True})
    with cache.in_use(), blaming_user_code():
        store, reads = Store(cache.data_folder), task_class(loaded.task, loaded.base).reads
        if reads == "class" and loaded.site.classes:
            settings = settings.model_copy(update={"classes": loaded.site.classes})
        with open_source(settings, loaded.base, store, reads) as catalogue:
            table_features(catalogue)
            dataset = split_source(catalogue, settings, loaded.seed, store, reads)
            is_new = loaded.model.kind != "own" and not loaded.model.weights
            task, _ = make_task(loaded.task, loaded.base, dataset, from_scratch=is_new)
            scale = (
                TargetScale(mean=task.mean, std=task.std) if isinstance(task, Regression) else None
            )
            inputs = make_inputs_file(catalogue, dataset, settings, scale, all_records=all_records)
    inputs.write(out)
    return inputs


def _read(spec: SpecSource) -> SiteSpec:
    """Read the tables of a spec that decide the model and the records."""
    document, base = read_document(spec)
    tables = {name: document[name] for name in _TABLES if name in document}
    return validated(spec_model(SiteSpec), tables).relative_to(base)
