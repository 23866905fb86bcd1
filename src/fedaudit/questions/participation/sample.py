"""Many trials as jobs, and their outputs as scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedaudit.attacks.attack import Attack, Evidence, Signals, scores_of, stacked
from fedaudit.federation.guarantee import Observer
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.participation.pairs import TargetPair
from fedaudit.questions.participation.trials import ParticipationTrials, signal_prefix
from fedaudit.sources.recipe import Recipe
from fedaudit.stats.ranking import Ranking
from fedaudit.support.arrays import Bools, Floats

_MOST_TRIALS_IN_A_JOB = 10
_RECORDS_IN_A_JOB = 400_000
_COST_BESIDE_MLP = 50


@dataclass(frozen=True, eq=False)
class Played:
    """One attack on one target."""

    attack: Attack
    observer: Observer
    pair: TargetPair
    judged: Sequence[Signals]
    """The signals of each trial with the target, and then of each without, in the same order."""
    calibration: Sequence[Signals]

    @property
    def truth(self) -> Bools:
        return _first_half(len(self.judged))

    @property
    def calibration_truth(self) -> Bools:
        return _first_half(len(self.calibration))

    @cached_property
    def scores(self) -> Floats:
        return self._scores_of(self.judged)

    @property
    def calibration_scores(self) -> Floats:
        return self._scores_of(self.calibration)

    @cached_property
    def ranking(self) -> Ranking | None:
        """The ranking of the trials, or None if the attack has no score for one of them."""
        return None if np.isnan(self.scores).any() else Ranking(self.scores, self.truth)

    @property
    def unreadable(self) -> int:
        """The judged federations that gave a signal which is no number."""
        return sum(not all(np.isfinite(s).all() for s in own.values()) for own in self.judged)

    def _scores_of(self, trials: Sequence[Signals]) -> Floats:
        if not (targets := stacked(trials)):
            return np.full(len(trials), np.nan)
        known, mask = stacked(self.calibration), self.calibration_truth[:, None]
        evidence = Evidence(targets, known, mask, np.zeros(1, dtype=np.int64))
        return scores_of(self.attack, evidence, len(trials))[:, 0]


class Sample:
    """Trials like `pattern`: some to judge, and others on which the attacks are fitted."""

    def __init__(self, pattern: ParticipationTrials, judged: int, calibration: int) -> None:
        self._pattern = pattern
        self._parts = _Part(pattern, range(judged)), _Part(pattern, range(-1, -1 - calibration, -1))

    def jobs(self) -> list[Job]:
        return [job for part in self._parts for job in part.jobs()]

    def played(self, outputs: Outputs) -> list[Played]:
        return [
            Played(attack, observer, pair, *(p.signals(outputs, pair, attack) for p in self._parts))
            for pair in self._pattern.pairs
            for attack in self._pattern.attacks
            if (observer := attack.observer_in(self._pattern.protocol))
        ]


class _Part:
    """A share of the trials. Its federations with everybody present serve all pairs at once."""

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

    def signals(self, outputs: Outputs, pair: TargetPair, attack: Attack) -> list[Signals]:
        prefix, trials = signal_prefix(pair, attack), list[Signals]()
        for job in self._present + self._absent[pair]:
            output = outputs[job]
            own = {n.removeprefix(prefix): output[n] for n in output if n.startswith(prefix)}
            trials += [{n: rows[row] for n, rows in own.items()} for row in range(len(job.numbers))]
        return trials


def _first_half(count: int) -> Bools:
    return np.arange(count) < count // 2


def _trials_in_a_job(recipe: Recipe) -> int:
    federation = recipe.federation
    records = sum(recipe.client_sizes) * federation.rounds * federation.local_epochs
    cost = records * (1 if recipe.model.settings.kind == "mlp" else _COST_BESIDE_MLP)
    return int(np.clip(_RECORDS_IN_A_JOB // cost, 1, _MOST_TRIALS_IN_A_JOB))
