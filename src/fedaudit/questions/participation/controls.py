"""Tests of the game itself: it must find nothing in a decoy, and must find a planted client."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedaudit.attacks.participation.registry import ATTACKS
from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import partition
from fedaudit.federation.guarantee import BEYOND_SERVER
from fedaudit.federation.settings import FederationSettings
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.membership.controls import memorising_model
from fedaudit.questions.participation.assignment import ClientAssignment
from fedaudit.questions.participation.pairs import TargetPair
from fedaudit.questions.participation.sample import Played, Sample
from fedaudit.questions.participation.trials import ParticipationTrials
from fedaudit.questions.recipe import Recipe
from fedaudit.questions.results import Control
from fedaudit.support.arrays import Floats
from fedaudit.support.estimate import corrected
from fedaudit.support.seeding import stream

_FALSE_ALARM = 0.01
"""How often the negative control of a sound audit fails by chance."""
_RECORDS = 180
_TRIALS = 10


def negative_control(games: Sequence[Played]) -> Control:
    """The same fitting and judging, where the target is in none of the federations."""
    confidence = corrected(1 - _FALSE_ALARM, len(games))
    alarms = []
    for played in games:
        signals, calibration = (_absent_only(rows) for rows in (played.signals, played.calibration))
        auc = replace(played, signals=signals, calibration=calibration).ranking.auc(confidence)
        if auc.low is not None and auc.high is not None and not auc.low <= 0.5 <= auc.high:
            alarms.append(f"{played.attack.name} (AUC {auc.value:.2f})")
    who = ", ".join(alarms) or f"None of {len(ATTACKS)} attacks"
    detail = f"{who} told apart two halves of the federations without the target."
    return Control(question="participation", kind="negative", held=not alarms, detail=detail)


class PositiveControl:
    """A client with mislabelled records, in a small undefended federation of its own.

    It is not the user's federation, since one that hides its clients is no fault of the audit.
    """

    def __init__(self, dataset: Dataset, seed: int) -> None:
        rng = stream(seed, "participation control")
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
        lows = dict.fromkeys(BEYOND_SERVER, 0.0)
        for played in self._sample.played(outputs):
            low = played.ranking.auc(corrected(0.95, len(ATTACKS))).low or 0.0
            lows[played.attack.observer] = max(lows[played.attack.observer], low)
        missed = [observer for observer, low in lows.items() if low <= 0.5]
        outcome = f"The {' and the '.join(missed)} missed" if missed else "Both observers found"
        detail = f"{outcome} a client with mislabelled records in a small undefended federation."
        return Control(question="participation", kind="positive", held=not missed, detail=detail)


def _absent_only(rows: Floats) -> Floats:
    without = np.split(rows, 2)[1]
    return without[: len(without) // 2 * 2]
