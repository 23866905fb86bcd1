"""Tests of the game itself: it must find nothing in a decoy, and must find planted records."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedaudit.attacks.attack import fitting
from fedaudit.attacks.membership.registry import ATTACKS
from fedaudit.data.dataset import Dataset
from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.settings import FederationSettings, TopologyName
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.controls import (
    memorising_model,
    negative_control,
    planted_records,
    positive_control,
)
from fedaudit.questions.game import Flag
from fedaudit.questions.membership.findings import Scored, Truth
from fedaudit.questions.results import Control
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.federations import Federations
from fedaudit.sources.positions import AttackAssignment
from fedaudit.sources.recipe import Recipe
from fedaudit.stats.ranking import Ranking
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.estimate import Estimate, corrected
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.tasks.task import Task

_CLIENTS = 4
_SURE = 0.999


def decoy_control(
    scored: Sequence[tuple[AttackAssignment, Mapping[str, Array]]], truth: Truth
) -> Control:
    """Judge the decoy, which is each attack's last row, against the first target's mask."""
    truth = replace(truth, mask=truth.mask[:1], judged=truth.judged[:1])
    rankings = [
        (assignment.attack.name, truth.ranking(decoy.scores, decoy.covered & is_number))
        for assignment, results in scored
        for decoy in [Scored.of(assignment, results, truth, slice(-1, None))]
        for is_number in [~np.isnan(decoy.scores[0])]
    ]
    feat = "found the members in a federation that was trained on other candidates"
    return negative_control("membership", rankings, feat)


def ranks_members_higher(signal: Floats, labels: Ints, members: Bools, units: Ints) -> bool:
    """Tell whether a model surely fits the members better than the others of their class."""
    if not np.isfinite(signal).all():
        return False
    means = np.bincount(labels, signal) / np.maximum(np.bincount(labels), 1)
    return (Ranking(signal - means[labels], members, units).auc(_SURE).low or 0) > 0.5


def unjudged_clients(truth: Truth, question: str) -> Iterator[Flag]:
    """Flag the clients that hold no candidate, or that no round sampled."""
    if not truth.client_names:
        return
    names = np.array(truth.client_names)
    holding, judged = set(truth.holders), set(truth.holders[truth.judged.any(axis=0)])
    if bare := sorted(set(range(len(names))) - holding):
        reason = (
            f"No candidate belongs to {listing(names[bare].tolist())}, whose risk is thus unknown. "
            "Raise membership.candidates."
        )
        yield Flag("every-client-judged", reason, question)
    if unheard := sorted(holding - judged):
        reason = (
            f"No round sampled {listing(names[unheard].tolist())}, whose risk is thus unknown. "
            "Raise federation.rounds or client_fraction, or try another seed."
        )
        yield Flag("every-client-judged", reason, question)


class PositiveControl:
    """A small undefended network that memorises some of the user's records under random labels."""

    def __init__(
        self,
        dataset: Dataset,
        task: Task,
        topology: TopologyName,
        seed: int,
        skip: Collection[str] = (),
    ) -> None:
        rng = stream(seed, "positive control")
        dataset, task = planted_records(dataset, task, seed, rng)
        rows, labels = dataset.train, dataset.labels[dataset.train]
        candidate_set = CandidateSet(rows, labels, rows % _CLIENTS, rows, (rows[:0],) * _CLIENTS)
        training = FederationSettings(
            clients=_CLIENTS, topology=topology, rounds=8, local_epochs=8, learning_rate=0.003
        )
        sizes = tuple(np.bincount(candidate_set.holders, minlength=_CLIENTS).tolist())
        recipe = Recipe(dataset, memorising_model(dataset, rows, task), training, sizes)
        suited = (a for a in ATTACKS if a.suits(task) and a.suits_training(recipe.training))
        self._federations = Federations(
            recipe,
            candidate_set,
            derive_seed(seed, "positive control"),
            reference_count=2,
            attacks=fitting((a for a in suited if a.name not in skip), recipe.model),
        )
        self._jobs = [self._federations.score_job(own) for own in self._federations.assignments]

    def jobs(self) -> list[Job]:
        return list(self._jobs)

    def judge(self, outputs: Outputs) -> Control:
        targets = self._federations.targets
        count = len(targets[0].mask)
        truth = Truth.of(targets, np.ones((1, count), dtype=np.bool_), [""] * _CLIENTS)
        confidence = corrected(0.95, len(self._jobs))
        best: dict[Observer, Estimate] = {}
        for job in self._jobs:
            scored = Scored.of(job.assignment, outputs[job], truth, slice(1))
            finished, observer = scored.is_finished(truth), job.assignment.observer
            ranking = truth.ranking(scored.scores, scored.covered) if finished else None
            auc = ranking.auc(confidence) if ranking else Estimate(0.5, 0.0, 1.0)
            best[observer] = max(auc, best.get(observer, auc), key=lambda e: e.low or 0)
        figures = ", ".join(f"{observer} {auc.value:.2f}" for observer, auc in best.items())
        return positive_control(
            "membership",
            {observer: (auc.low or 0) > 0.5 for observer, auc in best.items()},
            f"the members among {count} records with random labels, planted in a small "
            f"undefended federation (best AUC: {figures})",
        )
