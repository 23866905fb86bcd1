"""Tests of the game itself: it must find nothing in a decoy, and must find a planted client."""

from collections.abc import Sequence
from dataclasses import replace

from fedaudit.attacks.attack import Signals
from fedaudit.attacks.participation.registry import ATTACKS
from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import partition
from fedaudit.federation.guarantee import BEYOND_SERVER
from fedaudit.federation.settings import FederationSettings
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.controls import (
    memorising_model,
    negative_control,
    positive_control,
    with_classes,
)
from fedaudit.questions.participation.assignment import ClientAssignment
from fedaudit.questions.participation.pairs import TargetPair
from fedaudit.questions.participation.sample import Played, Sample
from fedaudit.questions.participation.trials import ParticipationTrials
from fedaudit.questions.results import Control
from fedaudit.sources.recipe import Recipe
from fedaudit.support.estimate import corrected
from fedaudit.support.seeding import stream
from fedaudit.tasks.task import Task

_RECORDS = 180
_TRIALS = 10


def decoy_control(games: Sequence[Played]) -> Control:
    """Repeat the fitting and judging where the target is in none of the federations."""
    decoys = (
        replace(p, judged=_absent_only(p.judged), calibration=_absent_only(p.calibration))
        for p in games
    )
    feat = "told apart two halves of the federations without the target"
    return negative_control("participation", [(d.attack.name, d.ranking) for d in decoys], feat)


class PositiveControl:
    """A client with mislabelled records, in a small undefended federation of its own."""

    def __init__(self, dataset: Dataset, task: Task, seed: int) -> None:
        rng, dataset = stream(seed, "participation control"), with_classes(dataset, task, seed)
        pool = rng.permutation(dataset.train)[:_RECORDS]
        federation = FederationSettings(
            clients=2,
            records_per_client=max(1, len(pool) // 3),
            rounds=2,
            local_epochs=8,
            learning_rate=0.003,
        )
        shared = partition(dataset, federation, rng, pool)
        sizes = tuple(map(len, shared.records))
        recipe = Recipe(dataset, memorising_model(dataset, pool), federation, sizes)
        pair = TargetPair(0, 1, ClientAssignment(dataset, federation, shared).has_stand_in(0))
        pattern = ParticipationTrials(recipe, (), shared, (pair,), 1.0, seed, mislabels_target=True)
        self._sample = Sample(pattern, _TRIALS, _TRIALS)

    def jobs(self) -> list[Job]:
        return self._sample.jobs()

    def judge(self, outputs: Outputs) -> Control:
        found = dict.fromkeys(BEYOND_SERVER, False)
        for played in self._sample.played(outputs):
            auc = played.ranking and played.ranking.auc(corrected(0.95, len(ATTACKS)))
            found[played.observer] |= bool(auc and (auc.low or 0) > 0.5)
        plant = "a client with mislabelled records in a small undefended federation"
        return positive_control("participation", found, plant)


def _absent_only(trials: Sequence[Signals]) -> Sequence[Signals]:
    without = trials[len(trials) // 2 :]
    return without[: len(without) // 2 * 2]
