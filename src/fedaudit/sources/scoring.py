"""Turning signals into scores. All fitting is done on the references, and never on a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedaudit.attacks.attack import Attack, Evidence, Signals, scores_of, stacked
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.jobs import FederationJob, QueryJob
from fedaudit.sources.positions import AttackAssignment
from fedaudit.stats.delong import summaries
from fedaudit.stats.ranking import Ranking
from fedaudit.stats.thresholds import class_thresholds
from fedaudit.support.arrays import Array, Bools, Floats, Ints

_PAIR = 2
_SECONDS_A_SCORE, _SECONDS_A_POSITION, _SECONDS_A_HOLDER = 4e-6, 0.015, 6e-4


def score(
    assignment: AttackAssignment,
    targets: Sequence[Signals],
    references: Sequence[Signals],
    mask: Bools,
    candidates: Records,
    candidate_set: CandidateSet,
) -> dict[str, Array]:
    """Return one attack's results for each position `p`. `mask` has a row for each reference.

    `p/scores` has a row for each target and a column for each candidate of the position. Where the
    references allow, `p/guesses` are the attack's yes and no, and `p/calibration` is its AUC on the
    references for each of the position's holders, and `p/exposure` is `Attack.exposure`.
    `details/NAME` are the attack's own figures.
    """
    labels, holders = candidate_set.labels, candidate_set.holders
    results: dict[str, Array] = {}
    details: dict[str, list[float]] = {}
    for index, position in enumerate(assignment.positions):
        at = position.select(holders)
        signals = stacked([*targets, *references], assignment.prefix(index))
        if not signals:
            results[f"{index}/scores"] = np.full((len(targets), len(at)), np.nan)
            continue
        evidence = Evidence(
            *_split(signals, len(targets)),
            mask[:, at],
            labels[at],
            candidates=candidates.take(at),
            units=candidate_set.units[at],
        )
        # A model that diverged gives NaN, which the findings report.
        with np.errstate(all="ignore"):
            scores = scores_of(assignment.attack, evidence, len(targets))
            calibration = _calibrate(assignment.attack, evidence, holders[at])
            if (exposure := assignment.attack.exposure(evidence)) is not None:
                results[f"{index}/exposure"] = np.nan_to_num(exposure)
            for name, value in assignment.attack.details(evidence).items():
                details.setdefault(name, []).append(value)
        if calibration:
            scores = calibration.sign * scores
        for row, output in zip(scores, targets, strict=True):
            _clear_the_silent(row, output["heard"][holders[at]] == 0)
        if calibration:
            results[f"{index}/guesses"] = scores >= calibration.thresholds()[labels[at]]
            results[f"{index}/calibration"] = calibration.aucs(position.holders)
        elif assignment.attack.threshold is not None:
            results[f"{index}/guesses"] = scores > assignment.attack.threshold
        results[f"{index}/scores"] = scores
    return results | {f"details/{name}": np.array(np.mean(x)) for name, x in details.items()}


def _clear_the_silent(scores: Floats, is_silent: Bools) -> None:
    """Clear the candidates of a client that never sent anything, and so trained on nothing."""
    if not is_silent.all():
        scores[is_silent & np.isnan(scores)] = np.nanmin(scores, initial=0) - 1


@dataclass(frozen=True, eq=False)
class _Calibration:
    """References that were scored as targets are, with their masks known."""

    scores: Floats
    mask: Bools
    labels: Ints
    holders: Ints
    classes: int
    sign: int = 1

    def thresholds(self) -> Floats:
        return class_thresholds(self.sign * self.scores, self.mask, self.labels, self.classes)

    def aucs(self, holders: Sequence[int]) -> Floats:
        """Return the AUC on each holder's candidates, or 0.5 where those lack a side."""
        found = summaries(self.sign * self.scores, self.mask, None, self.holders)
        return np.array([found[holder].auc if holder in found else 0.5 for holder in holders])


def has_both_sides(members: Bools) -> bool:
    return bool(members.any() and not members.all())


def _calibrate(attack: Attack, evidence: Evidence, holders: Ints) -> _Calibration | None:
    # A whole pair is held out, since a reference's mask mirrors that of its twin.
    held = min(_PAIR, len(evidence.mask))
    if not held or len(evidence.mask) - held < attack.min_references:
        return None
    pair, others = _split(evidence.references, held)
    held_out = replace(evidence, targets=pair, references=others, mask=evidence.mask[held:])
    scores, mask = scores_of(attack, held_out, held), evidence.mask[:held]
    known = ~np.isnan(scores)
    if not has_both_sides(mask[known]):
        return None
    records = np.nonzero(known)[1]
    calibration = _Calibration(
        scores[known],
        mask[known],
        evidence.labels[records],
        holders[records],
        int(evidence.labels.max()) + 1,
    )
    # Turned only on clear evidence, or noise would hide a leak that lies in the tail alone.
    highest = Ranking(calibration.scores, calibration.mask, records).auc().high
    return replace(calibration, sign=-1) if highest is not None and highest < 0.5 else calibration


def _split(signals: Mapping[str, Array], first: int) -> tuple[Signals, Signals]:
    return (
        {name: array[:first] for name, array in signals.items()},
        {name: array[first:] for name, array in signals.items()},
    )


@dataclass(frozen=True, eq=False)
class ScoreJob(Job):
    """Gives the results of `score`, and for each target which candidates can be `judged`."""

    assignment: AttackAssignment
    targets: tuple[FederationJob | QueryJob, ...]
    references: tuple[FederationJob | QueryJob, ...]

    def needs(self) -> Sequence[Job]:
        return (*self.targets, *self.references)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        candidate_set, first = _training(self.targets[0]).candidate_set, len(self.targets)
        jobs = [_training(job) for job in (*self.targets, *self.references)]
        judged = np.array([job.judged(out["heard"]) for job, out in zip(jobs, inputs, strict=True)])
        mask = (judged & [job.mask for job in jobs])[first:]
        candidates = candidate_set.candidates(jobs[0].recipe.dataset)
        return {
            **score(
                self.assignment, inputs[:first], inputs[first:], mask, candidates, candidate_set
            ),
            "judged": judged[:first],
            "left_out": np.array(sum(output["left_out"].sum() for output in inputs)),
        }

    def effort(self) -> Effort:
        training = _training(self.targets[0])
        judged = sum(
            len(p.select(training.candidate_set.holders)) for p in self.assignment.positions
        )
        seconds = judged * len(self.needs()) * _SECONDS_A_SCORE + sum(
            _SECONDS_A_POSITION + _SECONDS_A_HOLDER * len(position.holders)
            for position in self.assignment.positions
        )
        return Effort(training.recipe, seconds=seconds)


def _training(job: FederationJob | QueryJob) -> FederationJob:
    return job.training if isinstance(job, QueryJob) else job
