"""From signals to scores. All that is fitted is fitted on the references, never on a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedaudit.attacks.membership.attack import Evidence, MembershipAttack, Signals
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.membership.positions import AttackAssignment
from fedaudit.questions.membership.query_job import QueryJob
from fedaudit.questions.membership.signals import prefix, stacked
from fedaudit.questions.membership.training_job import TrainingJob
from fedaudit.stats.ranking import Ranking
from fedaudit.stats.thresholds import class_thresholds
from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.errors import InputError

_PAIR = 2
_SECONDS_A_SCORE = 1e-6


def score(
    watch: AttackAssignment,
    targets: Sequence[Signals],
    references: Sequence[Signals],
    coins: Bools,
    labels: Ints,
    holders: Ints,
) -> dict[str, Array]:
    """One attack's results, for each vantage `v`. `coins` has a row for each reference.

    `v/scores` has a row for each target and a column for each candidate of the vantage. Where the
    references allow, `v/guesses` are the attack's yes and no, and `v/calibration` is its AUC on the
    references for each of the vantage's holders. `details/NAME` are the attack's own figures.
    """
    results: dict[str, Array] = {}
    details: dict[str, list[float]] = {}
    for index, vantage in enumerate(watch.vantages):
        at = vantage.positions(holders)
        signals = stacked([*targets, *references], prefix(watch.attack, index))
        if not signals:
            results[f"{index}/scores"] = np.full((len(targets), len(at)), np.nan)
            continue
        evidence = Evidence(*_split(signals, len(targets)), coins[:, at], labels[at])
        # A model that diverged gives NaN, which the findings report.
        with np.errstate(all="ignore"):
            scores = _scores(watch.attack, evidence, len(targets))
            calibration = _calibrate(watch.attack, evidence, holders[at])
            for name, value in watch.attack.details(evidence).items():
                details.setdefault(name, []).append(value)
        if calibration:
            scores = calibration.sign * scores
            results[f"{index}/guesses"] = scores >= calibration.thresholds()[labels[at]]
            results[f"{index}/calibration"] = np.array(list(map(calibration.auc, vantage.holders)))
        results[f"{index}/scores"] = scores
    return results | {f"details/{name}": np.array(np.mean(x)) for name, x in details.items()}


@dataclass(frozen=True, eq=False)
class _Calibration:
    """References that were scored as targets are, with their coins laid open."""

    scores: Floats
    coins: Bools
    labels: Ints
    holders: Ints
    classes: int
    sign: int = 1

    def thresholds(self) -> Floats:
        return class_thresholds(self.sign * self.scores, self.coins, self.labels, self.classes)

    def auc(self, holder: int) -> float:
        own = self.holders == holder
        if not has_both_sides(self.coins[own]):
            return 0.5
        return Ranking(self.sign * self.scores[own], self.coins[own]).auc().value or 0.0


def has_both_sides(members: Bools) -> bool:
    return bool(members.any() and not members.all())


def _calibrate(attack: MembershipAttack, evidence: Evidence, holders: Ints) -> _Calibration | None:
    # A whole pair is held out, since a reference's coins mirror those of its twin.
    held = min(_PAIR, len(evidence.coins))
    if not held or len(evidence.coins) - held < attack.min_references:
        return None
    rehearsal = Evidence(*_split(evidence.references, held), evidence.coins[held:], evidence.labels)
    scores, coins = _scores(attack, rehearsal, held), evidence.coins[:held]
    known = ~np.isnan(scores)
    if not has_both_sides(coins[known]):
        return None
    records = np.nonzero(known)[1]
    calibration = _Calibration(
        scores[known],
        coins[known],
        evidence.labels[records],
        holders[records],
        int(evidence.labels.max()) + 1,
    )
    # Turned only on clear evidence, or noise would hide a leak that lies in the tail alone.
    highest = Ranking(calibration.scores, calibration.coins, records).auc().high
    return replace(calibration, sign=-1) if highest is not None and highest < 0.5 else calibration


def _scores(attack: MembershipAttack, evidence: Evidence, targets: int) -> Floats:
    scores = np.asarray(attack.score(evidence), dtype=np.float64)
    if scores.shape != (expected := (targets, len(evidence.labels))):
        raise InputError.at(
            "membership.extra_attacks",
            f"{attack.name} gave scores of shape {scores.shape}, and not {expected}",
            "Make `score` give a row for each target and a column for each candidate",
        )
    return scores


def _split(signals: Mapping[str, Array], first: int) -> tuple[Signals, Signals]:
    return (
        {name: array[:first] for name, array in signals.items()},
        {name: array[first:] for name, array in signals.items()},
    )


@dataclass(frozen=True, eq=False)
class ScoreJob(Job):
    """Gives the results of `score`, and for each target which clients were `heard`."""

    watch: AttackAssignment
    targets: tuple[TrainingJob | QueryJob, ...]
    references: tuple[TrainingJob | QueryJob, ...]

    def needs(self) -> Sequence[Job]:
        return (*self.targets, *self.references)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        candidate_set = _training(self.targets[0]).candidate_set
        targets, references = inputs[: len(self.targets)], inputs[len(self.targets) :]
        coins = np.zeros((len(references), len(candidate_set)), dtype=np.bool_)
        for row, job, output in zip(coins, self.references, references, strict=True):
            row[:] = _training(job).coins & (output["heard"] > 0)[candidate_set.holders]
        return {
            **score(
                self.watch, targets, references, coins, candidate_set.labels, candidate_set.holders
            ),
            "heard": np.array([output["heard"] > 0 for output in targets]),
            "left_out": np.array(sum(output["left_out"].sum() for output in inputs)),
        }

    def effort(self) -> Effort:
        training = _training(self.targets[0])
        judged = sum(len(v.positions(training.candidate_set.holders)) for v in self.watch.vantages)
        return Effort(training.recipe, seconds=judged * len(self.needs()) * _SECONDS_A_SCORE)


def _training(job: TrainingJob | QueryJob) -> TrainingJob:
    return job.training if isinstance(job, QueryJob) else job
