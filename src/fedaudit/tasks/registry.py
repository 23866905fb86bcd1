"""Making the task that the `[task]` table names."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fedaudit.data.dataset import Dataset
from fedaudit.data.store import digest_of
from fedaudit.support.errors import InputError, suggest
from fedaudit.support.usercode import UserCode, blaming_user_code, is_code_reference, load_subclass
from fedaudit.tasks.classification import Classification
from fedaudit.tasks.language_model import LanguageModel
from fedaudit.tasks.multi_label import MultiLabel
from fedaudit.tasks.regression import Regression
from fedaudit.tasks.segmentation import Segmentation
from fedaudit.tasks.settings import Normalization, TaskSettings
from fedaudit.tasks.task import Task

TASKS: Mapping[str, type[Task]] = {
    task.name: task
    for task in (Classification, MultiLabel, Regression, Segmentation, LanguageModel)
}


def task_class(settings: TaskSettings, base: Path) -> type[Task]:
    """Return the class that the table names. A user's file is read relative to `base`."""
    if settings.name in TASKS:
        return TASKS[settings.name]
    if not is_code_reference(settings.name):
        remedy = suggest(settings.name, [*TASKS, "file.py:Name"])
        raise InputError.at("task.name", f"there is no task '{settings.name}'", remedy)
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


def make_task(
    settings: TaskSettings,
    base: Path,
    dataset: Dataset,
    *,
    from_scratch: bool = False,
    vocabulary: int = 0,
) -> tuple[Task, Dataset]:
    """Return the task on this data, and the data with the task's strata as its `labels`.

    `from_scratch` says that no code or weights of the user's have fixed the outputs' scale.
    `vocabulary` is that of a language model.
    """
    with blaming_user_code():
        task = task_class(settings, base).for_data(dataset)
        labels, names = task.strata(dataset)
    if isinstance(task, LanguageModel):
        task.vocabulary, dataset = vocabulary, replace(dataset, targets=dataset.features)
    if settings.utility is not None:
        task.utility = settings.utility
        if task.utility not in task.figures:
            cause = f"the task '{task.name}' has no figure '{settings.utility}' on this data"
            raise InputError.at("task.utility", cause, f"Use one of: {', '.join(task.figures)}")
    if isinstance(task, Regression):
        by = from_scratch if settings.normalize is None else settings.normalize
        if dataset.target_scale and (settings.normalize is None or by is True):
            mean, std = map(list, dataset.target_scale)
            by = Normalization(mean=mean, std=std)
        if by:
            task.normalize(None if by is True else by, dataset)
    elif settings.normalize:
        raise InputError.at("task.normalize", "only a regression scales its targets", "Remove it")
    if labels is not dataset.labels:
        dataset = replace(
            dataset,
            targets=dataset.labels if dataset.targets is None else dataset.targets,
            labels=labels,
            class_names=tuple(names),
            fingerprint=digest_of(dataset.fingerprint, labels, list(names)),
        )
    return task, dataset
