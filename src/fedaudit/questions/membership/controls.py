"""Tests of the game itself: it must find nothing in a decoy, and must find planted records."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from fedaudit.attacks.membership.registry import ATTACKS
from fedaudit.data.dataset import Dataset
from fedaudit.data.store import digest_of
from fedaudit.federation.settings import FederationSettings, TopologyName
from fedaudit.jobs.job import Job, Outputs
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings, Normalization
from fedaudit.questions.membership.candidates import CandidateSet
from fedaudit.questions.membership.federations import Federations
from fedaudit.questions.membership.findings import Scored, Truth
from fedaudit.questions.membership.positions import AttackAssignment
from fedaudit.questions.recipe import Recipe
from fedaudit.questions.results import Control
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.estimate import Estimate, corrected
from fedaudit.support.seeding import derive_seed, stream

_FALSE_ALARM = 0.01
"""How often the negative control of a sound audit fails by chance."""
_PLANTED = 240
_CLIENTS = 4
_MOST_COLUMNS, _COMPONENTS = 2048, 64


def negative_control(
    scored: Sequence[tuple[AttackAssignment, Mapping[str, Array]]], truth: Truth
) -> Control:
    """The decoy, which is each attack's last row, judged against the coins of the first target."""
    truth = replace(truth, coins=truth.coins[:1], judged=truth.judged[:1])
    confidence = corrected(1 - _FALSE_ALARM, len(scored))
    alarms, tried = [], 0
    for watch, results in scored:
        decoy = Scored.of(watch, results, truth, slice(-1, None))
        ranking = truth.ranking(decoy.scores, decoy.covered & ~np.isnan(decoy.scores[0]))
        if ranking is None:
            continue
        tried += 1
        auc = ranking.auc(confidence)
        if auc.low is not None and auc.high is not None and not auc.low <= 0.5 <= auc.high:
            alarms.append(f"{watch.attack.name} (AUC {auc.value:.2f})")
    if alarms:
        detail = f"{', '.join(alarms)} found the members in a federation trained on other coins."
    elif tried:
        detail = (
            f"None of {tried} attacks found the members in a federation trained on other coins."
        )
    else:
        detail = "No attack finished on the federation that was trained on other coins."
    held = bool(tried) and not alarms
    return Control(question="membership", kind="negative", held=held, detail=detail)


class PositiveControl:
    """A small undefended network that memorises some of the user's records under random labels.

    It is not the user's model, since one that cannot memorise is no fault of the audit.
    """

    def __init__(
        self, dataset: Dataset, topology: TopologyName, seed: int, skip: Collection[str] = ()
    ) -> None:
        rng = stream(seed, "positive control")
        dataset = _whitened_sample(dataset, seed)
        rows = dataset.train
        labels = rng.integers(dataset.num_classes, size=len(rows))
        candidate_set = CandidateSet(rows, labels, rows % _CLIENTS, rows, (rows[:0],) * _CLIENTS)
        training = FederationSettings(
            clients=_CLIENTS, topology=topology, rounds=8, local_epochs=8, learning_rate=0.003
        )
        sizes = tuple(np.bincount(candidate_set.holders, minlength=_CLIENTS).tolist())
        recipe = Recipe(dataset, memorising_model(dataset, rows), training, sizes)
        self._federations = Federations(
            recipe,
            candidate_set,
            derive_seed(seed, "positive control"),
            reference_count=2,
            attacks=tuple(attack for attack in ATTACKS if attack.name not in skip),
        )
        self._jobs = [(w, self._federations.score_job(w)) for w in self._federations.watches]

    def jobs(self) -> list[Job]:
        return [job for _, job in self._jobs]

    def judge(self, outputs: Outputs) -> Control:
        candidate_set, coins = self._federations.candidate_set, self._federations.coins
        names = [""] * _CLIENTS
        truth = Truth(
            coins,
            np.ones_like(coins),
            candidate_set.labels,
            candidate_set.holders,
            candidate_set.units,
            False,
            names,
            (),
        )
        confidence = corrected(0.95, len(self._jobs))
        best: dict[str, Estimate] = {}
        for watch, job in self._jobs:
            scored = Scored.of(watch, outputs[job], truth, slice(1))
            finished = scored.is_finished(truth)
            ranking = truth.ranking(scored.scores, scored.covered) if finished else None
            auc = ranking.auc(confidence) if ranking else Estimate(0.5, 0.0, 1.0)
            best[watch.observer] = max(auc, best.get(watch.observer, auc), key=lambda e: e.low or 0)
        missed = [observer for observer, auc in best.items() if (auc.low or 0) <= 0.5]
        figures = ", ".join(f"{observer} {auc.value:.2f}" for observer, auc in best.items())
        outcome = f"The {' and the '.join(missed)} missed" if missed else "Every observer found"
        detail = (
            f"{outcome} the members among {len(candidate_set)} records with random labels, "
            f"planted in a small undefended federation (best AUC: {figures})."
        )
        return Control(
            question="membership", kind="positive", held=bool(best) and not missed, detail=detail
        )


@lru_cache(maxsize=1)
def _whitened_sample(dataset: Dataset, seed: int) -> Dataset:
    """Some records by their principal components, each at one scale.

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
    )


def memorising_model(dataset: Dataset, rows: Ints) -> ModelFactory:
    """A small network that can learn any labels for these records."""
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
    return ModelFactory.create(settings, Path(), dataset.input_shape, dataset.num_classes)
