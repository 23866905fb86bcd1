"""What the questions' controls share. A sound game finds nothing in a decoy, and finds a plant."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from fedaudit.data.dataset import Dataset
from fedaudit.data.store import digest_of
from fedaudit.federation.guarantee import Observer
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings, Normalization
from fedaudit.questions.results import Control
from fedaudit.stats.ranking import Ranking
from fedaudit.support.arrays import Ints
from fedaudit.support.estimate import corrected
from fedaudit.support.seeding import stream
from fedaudit.tasks.classification import Classification
from fedaudit.tasks.task import Task

_FALSE_ALARM = 0.01
"""How often the negative control of a sound audit fails by chance."""
_PLANTED = 240
_MOST_COLUMNS, _COMPONENTS = 2048, 64
_STAND_IN_CLASSES = ("a", "b", "c", "d")


def negative_control(
    question: str, decoys: Sequence[tuple[str, Ranking | None]], feat: str
) -> Control:
    """Judge each attack's ranking where there is nothing to find. `feat` is what none may do."""
    confidence = corrected(1 - _FALSE_ALARM, len(decoys))
    aucs = [(attack, ranking.auc(confidence)) for attack, ranking in decoys if ranking]
    alarms = [
        f"{attack} (AUC {auc.value:.2f})"
        for attack, auc in aucs
        if auc.low is not None and auc.high is not None and not auc.low <= 0.5 <= auc.high
    ]
    who = ", ".join(alarms) or f"None of {len({attack for attack, _ in aucs})} attacks"
    detail = f"{who} {feat}." if aucs else "No attack finished where there was nothing to find."
    return Control(
        question=question, kind="negative", held=bool(aucs) and not alarms, detail=detail
    )


def positive_control(question: str, found: Mapping[Observer, bool], plant: str) -> Control:
    """Judge whether each observer found what was planted.

    A plant is never put into the user's own federation, since one that hides it is no fault.
    """
    missed = [observer for observer, has_found in found.items() if not has_found]
    outcome = f"The {' and the '.join(missed)} missed" if missed else "Every observer found"
    held = bool(found) and not missed
    return Control(question=question, kind="positive", held=held, detail=f"{outcome} {plant}.")


def memorising_model(dataset: Dataset, rows: Ints, task: Task | None = None) -> ModelFactory:
    """Return a small network that can learn any targets for these records."""
    inputs = dataset.inputs(rows)
    axes = (0, *range(2, inputs.ndim))
    spread = inputs.std(axis=axes, dtype=np.float64)
    scale = Normalization(
        mean=inputs.mean(axis=axes, dtype=np.float64).tolist(),
        std=np.where(spread > 0, spread, 1.0).tolist(),
    )
    # Few features need more width to tell records apart, and many cannot afford it.
    hidden = [128, 128] if inputs[0].size < 256 else [32]
    settings = ModelSettings(hidden=hidden, normalize=scale)
    if task is None or task.has_classes:
        return ModelFactory.create(settings, Path(), dataset.input_shape, dataset.num_classes)
    return ModelFactory.for_data(settings, Path(), dataset, task)


def planted_records(
    dataset: Dataset, task: Task, seed: int, rng: np.random.Generator
) -> tuple[Dataset, Task]:
    """Return some of the user's records with random targets, and the task that memorises them.

    It is the user's own, so that a signal that shows nothing fails the control. A task with
    outputs for every pixel or token does not fit the small network, and classes stand in for it.
    """
    sample = _whitened_sample(dataset, seed)
    if len(task.output_shape(dataset.input_shape)) > 1:
        sample = replace(sample, targets=None, target_names=(), class_names=_STAND_IN_CLASSES)
        task = Classification(_STAND_IN_CLASSES)
    parts = (sample.targets_of(rows) for rows in (sample.train, sample.test))
    drawn = np.concatenate([task.random_targets(part, rng) for part in parts])
    sample = replace(sample, fingerprint=digest_of(sample.fingerprint, drawn))
    if sample.targets is None:
        return replace(sample, labels=drawn), task
    return replace(sample, targets=drawn), task


def with_classes(dataset: Dataset, task: Task, seed: int) -> Dataset:
    """Return data in which a class can be planted: itself, or some under random classes."""
    if task.has_classes:
        return dataset
    sample = _whitened_sample(dataset, seed)
    labels = stream(seed, "stand-in classes").permutation(len(sample)) % len(_STAND_IN_CLASSES)
    return replace(
        sample,
        labels=labels,
        class_names=_STAND_IN_CLASSES,
        targets=None,
        target_names=(),
        fingerprint=digest_of(sample.fingerprint, labels),
    )


@lru_cache(maxsize=1)
def _whitened_sample(dataset: Dataset, seed: int) -> Dataset:
    """Return some records by their principal components, each at one scale.

    Records that are as alike as brain scans would otherwise take far longer to memorise.
    """
    rng = stream(seed, "positive control sample")
    train, test = (rng.permutation(part)[:_PLANTED] for part in (dataset.train, dataset.test))
    rows = np.concatenate([train, test])
    columns = rng.permutation(dataset.features[0].size)[:_MOST_COLUMNS]
    values = np.array([dataset.features[row].ravel()[columns] for row in rows], dtype=np.float64)
    values -= values.mean(axis=0)
    values /= np.where(values.any(axis=0), values.std(axis=0), 1)
    with threadpool_limits(1):  # Or the figures would depend on the number of cores.
        strengths, directions = np.linalg.eigh(values @ values.T)
    count = np.clip(np.count_nonzero(strengths > 1e-9 * strengths[-1]), 1, _COMPONENTS)
    return Dataset(
        (directions[:, -count:] * np.sqrt(len(rows))).astype(np.float32),
        np.asarray(dataset.labels[rows]),
        dataset.class_names,
        train=np.arange(len(train)),
        test=np.arange(len(train), len(rows)),
        fingerprint=digest_of(dataset.fingerprint, "whitened", seed, rows.tolist()),
        targets=None if dataset.targets is None else dataset.targets_of(rows),
        target_names=dataset.target_names,
    )
