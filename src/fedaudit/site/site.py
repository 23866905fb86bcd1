"""All that one site has at hand: its records, its model, and a recording."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.naming import listing, plural
from fedaudit.federation.own_loop import load_loop, try_loop
from fedaudit.federation.recording.format import UpdateEntry, tidy_name
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.records import Records
from fedaudit.models.factory import ModelFactory
from fedaudit.models.transformer import pretrained_of
from fedaudit.site.recorded_simulation import simulated_site_records
from fedaudit.site.records import load_site_records
from fedaudit.site.spec import SiteSpec
from fedaudit.sources.recorded.model import FittedModel
from fedaudit.support.errors import InputError
from fedaudit.support.usercode import UserCode
from fedaudit.tasks.registry import make_task, task_class


@dataclass(frozen=True, eq=False)
class Site:
    spec: SiteSpec
    recording: Recording
    index: int
    """Among the recording's sites."""
    dataset: Dataset
    """`train` holds the members and `test` the non-members."""
    model: FittedModel
    own_loop: UserCode | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def open(cls, recording: Recording, spec: SiteSpec, store: Path, name: str | None) -> Self:
        """Read the records, into the folder `store`, and the model."""
        index = _index(recording, name or spec.site.name, "--name" if name else "site.name")
        train = spec.federation.train
        loop = None if train is None else load_loop(train, spec.base)
        if recording.manifest.source == "simulation":
            dataset = simulated_site_records(spec, recording, index, store)
        else:
            dataset = load_site_records(spec, recording.manifest.sites[index], store)
        dataset, model = task_and_model(spec, dataset)
        fitted = FittedModel.of(model, recording, spec.federation.local_layers)
        notes = try_loop(loop, fitted.factory, Records.of(dataset, dataset.train)) if loop else []
        return cls(spec, recording, index, dataset, fitted, loop, tuple(notes))

    @property
    def name(self) -> str:
        return self.recording.manifest.sites[self.index]

    @property
    def updates(self) -> list[UpdateEntry]:
        """This site's own, round by round."""
        entries = self.recording.entries
        return [
            update for entry in entries for update in entry.updates if update.site == self.index
        ]

    @property
    def rounds(self) -> int:
        """From the first recorded model to the last, kept or not."""
        return self.recording.latest.round - self.recording.initial.round

    @property
    def sees_others(self) -> bool:
        """Whether the recording holds the other sites' updates."""
        manifest = self.recording.manifest
        return manifest.share_of is None and not manifest.global_only

    @cached_property
    def counts(self) -> dict[int, float]:
        """The largest weight that each listed site reported."""
        counts: dict[int, float] = {}
        for entry in self.recording.entries:
            for update in entry.updates:
                counts[update.site] = max(update.count, counts.get(update.site, 0))
        return counts

    @property
    def reported_records(self) -> int:
        """The most records that the site said it trained on. 0 if its weight is something else."""
        is_count = self.spec.site.counts_records and self.recording.counts_records
        return int(self.counts.get(self.index, 0)) if is_count else 0


def task_and_model(spec: SiteSpec, dataset: Dataset) -> tuple[Dataset, ModelFactory]:
    """The model of the spec's task, and the records with that task's strata."""
    _require_cells(dataset, spec.site.min_cell)
    reads, text = (
        task_class(spec.task, spec.base).reads,
        pretrained_of(spec.model, spec.data, spec.base),
    )
    if reads == "class" and dataset.num_classes < 2:
        cause = "the site's records have one class"
        raise InputError.at("site.classes", cause, "List the label of each of the outputs")
    task, dataset = make_task(
        spec.task, spec.base, dataset, vocabulary=text.vocabulary if text else 0
    )
    return dataset, ModelFactory.for_data(spec.model, spec.base, dataset, task)


def _index(recording: Recording, name: str | None, place: str) -> int:
    if name is not None:
        return recording.site_index(tidy_name(name), place)
    if recording.manifest.share_of is None:
        remedy = f"Set it, or --name, to one of: {listing(recording.manifest.sites)}"
        raise InputError.at(place, "it is missing, and the recording is not one site's", remedy)
    return recording.manifest.share_of


def _require_cells(dataset: Dataset, least: int) -> None:
    unit = "record" if dataset.groups is None else "group"
    for part, records in (("trained on", dataset.train), ("held out", dataset.test)):
        if (count := len(np.unique(dataset.units[records]))) < least:
            cause = f"the site {part} {plural(count, unit)}, fewer than site.min_cell, {least}"
            raise InputError.at("data.source", cause, "Audit a run with more")
