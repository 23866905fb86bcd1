"""Many trials as jobs, and their outputs as scores."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedaudit.attacks.participation.attack import ParticipationAttack
from fedaudit.attacks.participation.registry import ATTACKS
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.participation.pairs import TargetPair
from fedaudit.questions.participation.trials import ParticipationTrials, signal_name
from fedaudit.questions.recipe import Recipe
from fedaudit.stats.ranking import Ranking
from fedaudit.support.arrays import Bools, Floats

_MOST_TRIALS_IN_A_JOB = 10
_RECORDS_IN_A_JOB = 400_000
_COST_BESIDE_MLP = 50


@dataclass(frozen=True, eq=False)
class Played:
    """One attack on one target."""

    attack: ParticipationAttack
    pair: TargetPair
    signals: Floats
    """A row for each trial with the target, then one for each without, in the same order."""
    calibration: Floats

    @property
    def truth(self) -> Bools:
        return _first_half(len(self.signals))

    @property
    def calibration_truth(self) -> Bools:
        return _first_half(len(self.calibration))

    @cached_property
    def scores(self) -> Floats:
        return self.attack.scores(self.signals, self.calibration, self.calibration_truth)

    @property
    def calibration_scores(self) -> Floats:
        return self.attack.scores(self.calibration, self.calibration, self.calibration_truth)

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.scores, self.truth)

    @property
    def unreadable(self) -> int:
        """The judged federations that gave a signal which is no number."""
        return int(np.count_nonzero(~np.isfinite(self.signals).all(axis=1)))


class Sample:
    """Trials like `pattern`: some to judge, and others on which the attacks are fitted."""

    def __init__(self, pattern: ParticipationTrials, judged: int, calibration: int) -> None:
        self._pairs = pattern.pairs
        self._parts = _Part(pattern, range(judged)), _Part(pattern, range(-1, -1 - calibration, -1))

    def jobs(self) -> list[Job]:
        return [job for part in self._parts for job in part.jobs()]

    def played(self, outputs: Outputs) -> list[Played]:
        return [
            Played(attack, pair, *(part.signals(outputs, pair, attack) for part in self._parts))
            for pair in self._pairs
            for attack in ATTACKS
        ]


class _Part:
    """The federations with everybody present serve all the pairs at once."""

    def __init__(self, pattern: ParticipationTrials, numbers: range) -> None:
        size = _trials_in_a_job(pattern.recipe)
        self._present = [
            replace(pattern, numbers=tuple(numbers[start : start + size]))
            for start in range(0, len(numbers), size)
        ]
        self._absent = {
            pair: [replace(job, pairs=(pair,), absent=True) for job in self._present]
            for pair in pattern.pairs
        }

    def jobs(self) -> list[ParticipationTrials]:
        return [job for jobs in (self._present, *self._absent.values()) for job in jobs]

    def signals(self, outputs: Outputs, pair: TargetPair, attack: ParticipationAttack) -> Floats:
        jobs = self._present + self._absent[pair]
        return np.concatenate([outputs[job][signal_name(pair, attack.name)] for job in jobs])


def _first_half(count: int) -> Bools:
    return np.arange(count) < count // 2


def _trials_in_a_job(recipe: Recipe) -> int:
    federation = recipe.federation
    records = sum(recipe.client_sizes) * federation.rounds * federation.local_epochs
    cost = records * (1 if recipe.model.settings.kind == "mlp" else _COST_BESIDE_MLP)
    return int(np.clip(_RECORDS_IN_A_JOB // cost, 1, _MOST_TRIALS_IN_A_JOB))
