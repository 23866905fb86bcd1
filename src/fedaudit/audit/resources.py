"""An audit's data, models and partitions, each made once however many arms share it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from fedaudit.audit.spec import Spec
from fedaudit.data.dataset import Dataset
from fedaudit.data.load import load_dataset
from fedaudit.data.naming import listing, plural
from fedaudit.data.partition import Partition, PartitionSettings, partition
from fedaudit.federation.settings import FederationSettings
from fedaudit.models.factory import ModelFactory
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.seeding import stream

_Made = TypeVar("_Made")
_TRIAL_BATCH = 4


class Resources:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._made: dict[tuple[object, ...], Any] = {}

    def of(self, spec: Spec) -> tuple[Dataset, ModelFactory, Partition]:
        dataset = self.dataset(spec)
        faults = list(_training_faults(spec.federation, dataset))
        for make in (self.model, self.partition):
            with collect_into(faults):
                make(spec)
        raise_faults(faults)
        return dataset, self.model(spec), self.partition(spec)

    def dataset(self, spec: Spec) -> Dataset:
        return self._once(
            ("data", spec.data.model_dump_json(), spec.seed),
            lambda: load_dataset(spec.data, spec.base, spec.seed, self._store),
        )

    def model(self, spec: Spec) -> ModelFactory:
        dataset = self.dataset(spec)

        def make() -> ModelFactory:
            model = ModelFactory.create(
                spec.model, spec.base, dataset.input_shape, dataset.num_classes
            )
            raise_faults(model.check(dataset.inputs(dataset.train[:_TRIAL_BATCH])))
            return model

        shape = (dataset.input_shape, dataset.num_classes)
        return self._once(("model", spec.model.model_dump_json(), shape), make)

    def partition(self, spec: Spec) -> Partition:
        dataset = self.dataset(spec)
        settings = spec.federation.model_dump_json(include=set(PartitionSettings.model_fields))
        shares = self._once(
            ("partition", id(dataset), settings),
            lambda: partition(dataset, spec.federation, stream(spec.seed, "partition")),
        )
        if not spec.federation.has_server and len(shares.records) < 2:
            cause = f"one client cannot form a '{spec.federation.topology}'"
            raise InputError.at("federation.topology", cause, "Use two clients or more")
        return shares

    def _once(self, key: tuple[object, ...], make: Callable[[], _Made]) -> _Made:
        if key not in self._made:
            try:
                self._made[key] = make()
            except InputError as error:
                self._made[key] = error
        if isinstance(self._made[key], InputError):
            raise self._made[key]
        made: _Made = self._made[key]
        return made


def _training_faults(settings: FederationSettings, dataset: Dataset) -> Iterator[Fault]:
    weights = settings.class_weights
    if isinstance(weights, list) and len(weights) != dataset.num_classes:
        yield Fault(
            "federation.class_weights",
            f"it has {plural(len(weights), 'number')}, for {plural(dataset.num_classes, 'class')}",
            f"Give one for each of {listing(dataset.class_names, 20)}, in that order",
        )
    if settings.augment and not dataset.is_images:
        yield Fault("federation.augment", "the records are not images", "Remove it")
