"""The `[task]` table, and the tasks that it can name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import field_validator

from fedaudit.data.dataset import Dataset
from fedaudit.data.store import digest_of
from fedaudit.support.errors import InputError, suggest
from fedaudit.support.settings import Settings
from fedaudit.support.usercode import UserCode, is_code_reference, load_subclass
from fedaudit.tasks.classification import Classification
from fedaudit.tasks.task import Task

TASKS: Mapping[str, type[Task]] = {task.name: task for task in (Classification,)}


class TaskSettings(Settings):
    """What the model is trained to do."""

    name: str = Classification.name
    """A built-in task, or file.py:Name for a subclass of fedaudit.Task."""

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in TASKS and not is_code_reference(name):
            remedy = suggest(name, [*TASKS, "file.py:Name"])
            raise ValueError(f"there is no task '{name}'. {remedy}")
        return name


def task_class(settings: TaskSettings, base: Path) -> type[Task]:
    """The class that the table names. A user's file is read relative to `base`."""
    if settings.name in TASKS:
        return TASKS[settings.name]
    code = UserCode.read(settings.name, base, "task.name")
    found = load_subclass(code, Task)
    if found.loss is Task.loss and found.record_losses is Task.record_losses:
        lacking = "record_losses or loss"
    elif found.signal is Task.signal and found.record_losses is Task.record_losses:
        lacking = "signal, which a task with no record_losses needs"
    elif not getattr(found, "utilities", None):
        lacking = "utilities"
    else:
        return found
    raise InputError.at(code.place, f"'{code.name}' lacks {lacking}", "Define it")


def make_task(settings: TaskSettings, base: Path, dataset: Dataset) -> tuple[Task, Dataset]:
    """The task on this data, and the data with the task's strata as its `labels`."""
    task = task_class(settings, base).for_data(dataset)
    labels, names = task.strata(dataset)
    if labels is not dataset.labels:
        dataset = replace(
            dataset,
            targets=dataset.labels if dataset.targets is None else dataset.targets,
            labels=labels,
            class_names=tuple(names),
            fingerprint=digest_of(dataset.fingerprint, labels, list(names)),
        )
    return task, dataset
