"""An audit's data, models and partitions, each made once however many arms share it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fedaudit.audit.spec import Spec
from fedaudit.data.dataset import Dataset
from fedaudit.data.load import load_dataset
from fedaudit.data.partition import Partition, PartitionSettings, partition
from fedaudit.federation.local_layers import local_names
from fedaudit.federation.network import Network
from fedaudit.federation.own_loop import load_loop, loop_for, try_loop
from fedaudit.federation.records import Records
from fedaudit.models.factory import ModelFactory
from fedaudit.models.transformer import pretrained_of, tokenizer_of
from fedaudit.questions.secrets import with_secrets
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.seeding import stream
from fedaudit.support.settings import InMemory
from fedaudit.support.usercode import UserCode
from fedaudit.tasks.registry import make_task, task_class
from fedaudit.tasks.task import Task

_Made = TypeVar("_Made")


class Resources:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._made: dict[tuple[object, ...], Any] = {}

    def of(self, spec: Spec) -> tuple[Dataset, ModelFactory, Partition, UserCode | None]:
        # First, as a file that hangs on import often holds the model and the data too.
        loop = self._own_loop(spec)
        task, dataset = self.task(spec)
        faults: list[Fault] = []
        if spec.federation.augment and not dataset.is_images:
            faults.append(Fault("federation.augment", "the records are not images", "Remove it"))
        with collect_into(faults):
            task.weighted(spec.federation.class_weights, lambda: dataset.targets_of(dataset.test))
        with collect_into(faults):
            task.smoothed(spec.federation.label_smoothing)
        for make in (self.model, self.partition):
            with collect_into(faults):
                make(spec)
        raise_faults(faults)
        model, shares = self.model(spec), self.partition(spec)
        raise_faults(model.input_faults())
        if patterns := spec.federation.local_layers:
            local_names(Network(model, 0), patterns)
        key = ("trains", id(model), spec.federation.model_dump_json(exclude_unset=True))
        if loop := loop or self._once(key, lambda: loop_for(None, model, spec.federation)):
            largest = Records.of(dataset, max(shares.records, key=len))
            self._once(("trial", id(loop), id(model)), lambda: try_loop(loop, model, largest))
        return dataset, model, shares, loop

    def _own_loop(self, spec: Spec) -> UserCode | None:
        if (name := spec.federation.train) is None:
            return None
        key = "loop", id(name) if isinstance(name, InMemory) else name
        return self._once(key, lambda: load_loop(name, spec.base))

    def task(self, spec: Spec) -> tuple[Task, Dataset]:
        reads = self._once(
            ("reads", spec.task.name), lambda: task_class(spec.task, spec.base).reads
        )
        text = self._once(
            ("text", spec.model.name, spec.data.text),
            lambda: pretrained_of(spec.model, spec.data, spec.base),
        )
        loaded = self._once(
            ("data", spec.data.model_dump_json(), spec.seed, reads, text),
            lambda: load_dataset(
                spec.data, spec.base, spec.seed, self._store, reads, tokenizer_of(text, spec.data)
            ),
        )
        from_scratch = spec.model.kind != "own" and not spec.model.weights
        # A function that gets a dataset's own items trains on targets that are not scaled.
        from_scratch &= not (spec.federation.train and loaded.item_form)

        def made() -> tuple[Task, Dataset]:
            words = text.vocabulary if text and reads == "tokens" else 0
            task, dataset = make_task(
                spec.task, spec.base, loaded, from_scratch=from_scratch, vocabulary=words
            )
            if text and words and spec.task.secrets:
                dataset = with_secrets(dataset, text, spec.task.secrets, spec.seed)
            return task, dataset

        return self._once(("task", id(loaded), spec.task.model_dump_json(), from_scratch), made)

    def dataset(self, spec: Spec) -> Dataset:
        return self.task(spec)[1]

    def model(self, spec: Spec) -> ModelFactory:
        task, dataset = self.task(spec)
        return self._once(
            ("model", spec.model.model_dump_json(), id(task)),
            lambda: ModelFactory.for_data(spec.model, spec.base, dataset, task),
        )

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
