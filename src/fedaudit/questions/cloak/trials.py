"""Settings of the cloak put to the test, on the calibration records or on the others.

The candidates and the test records are each cut in two by unit. The tuner sees one half, in a
federation with a mask of its own. What it chose is judged on the other half, in the targets.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedaudit.defenses.augmixcloak.defense import AugMixCloak
from fedaudit.federation.defense import Defense
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.federations import federations_of
from fedaudit.questions.membership.findings import Scored, Truth
from fedaudit.questions.membership.game import PAPER_ATTACKS
from fedaudit.questions.utility import UtilityJob
from fedaudit.sources.federations import Federations
from fedaudit.sources.jobs import FederationJob, QueryJob
from fedaudit.sources.positions import AttackAssignment, AttackerPosition
from fedaudit.sources.scoring import ScoreJob
from fedaudit.stats.rates import bounded_mean
from fedaudit.support.arrays import Bools, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate
from fedaudit.support.seeding import stream
from fedaudit.tasks.classification import is_right

_FEWEST_REFERENCES = 4
_REFERENCES_FOR_AUC = 6
"""Each is queried anew under every setting tried, so not all of the game's are used."""
_UNRESOLVED = Estimate(None, None, None)


@dataclass(frozen=True)
class Outcome:
    figures: dict[str, Estimate]
    """For each attack, the unaware attacker's F1 or the aware one's AUC, as the aim is."""
    accuracy_loss: Estimate

    def distance(self, aim: str) -> float:
        """Return the distance from chance: the sum for F1 scores, and the largest for AUCs."""
        gaps = [abs((figure.value or 0.0) - 0.5) for figure in self.figures.values()]
        return sum(gaps) if aim == "f1" else max(gaps)


class CloakTrials:
    def __init__(self, arm: Arm, cloaks: Sequence[AugMixCloak], *, calibrating: bool) -> None:
        self._arm, self._calibrating = arm, calibrating
        self._aim = cloaks[0].aim
        federations = federations_of(arm)
        self._candidate_set = federations.candidate_set
        self._trainings = federations.decoys if calibrating else federations.targets
        self._assignments = self._assignments_in(federations)
        stacks = [with_cloak(arm.query_defenses, cloak) for cloak in cloaks]
        without = tuple(d for d in arm.query_defenses if not isinstance(d, AugMixCloak))
        self._bare = [UtilityJob(training, without) for training in self._trainings]
        self._served = [[UtilityJob(job, stack) for job in self._trainings] for stack in stacks]
        attacker = self._unaware if self._aim == "f1" else self._aware
        self._scores = attacker(federations, stacks)

    def jobs(self) -> list[Job]:
        scores = dict.fromkeys(job for jobs, _ in self._scores for job in jobs)
        return [*scores, *self._bare, *(job for jobs in self._served for job in jobs)]

    def outcomes(self, outputs: Outputs) -> list[Outcome]:
        """Return an outcome for each of the cloaks."""
        return [
            Outcome(
                {job.assignment.attack.name: self._figure(job, outputs, rows) for job in jobs},
                self._accuracy_loss(served, outputs),
            )
            for (jobs, rows), served in zip(self._scores, self._served, strict=True)
        ]

    def _assignments_in(self, federations: Federations) -> tuple[AttackAssignment, ...]:
        """Return the outsider's attacks. As in the paper, each client is asked about its own."""
        place = f"{self._arm.place}.tune"
        if federations.reference_count < _FEWEST_REFERENCES:
            raise InputError.at(
                place,
                "the tuner needs the membership attacks, and reference models to calibrate them on",
                f"Give a [membership] table with reference_models of {_FEWEST_REFERENCES} or more",
            )
        own = tuple(
            AttackerPosition(int(holder), (int(holder),))
            for holder in np.unique(self._candidate_set.holders)
        )
        assignments = tuple(
            assignment
            if self._arm.spec.federation.has_server
            else replace(assignment, positions=own)
            for assignment in federations.assignments
            if assignment.observer == "outsider"
            and (self._aim == "auc" or assignment.attack.name in PAPER_ATTACKS)
        )
        if not assignments:
            cause = "membership.skip leaves no attack to tune against"
            raise InputError.at(place, cause, "Skip fewer of the outsider's attacks")
        return assignments

    def _unaware(
        self, federations: Federations, stacks: Sequence[tuple[Defense, ...]]
    ) -> list[tuple[list[ScoreJob], slice]]:
        """Return the jobs of an attacker who calibrates once, on undefended federations."""
        undefended = replace(
            federations, recipe=replace(federations.recipe, defenses=()), query_defenses=()
        )
        targets = tuple(job for stack in stacks for job in self._queries(self._trainings, stack))
        references = self._queries(undefended.references, ())
        jobs = [ScoreJob(assignment, targets, references) for assignment in self._assignments]
        each = len(self._trainings)
        return [(jobs, slice(start, start + each)) for start in range(0, len(targets), each)]

    def _aware(
        self, federations: Federations, stacks: Sequence[tuple[Defense, ...]]
    ) -> list[tuple[list[ScoreJob], slice]]:
        plans = []
        for stack in stacks:
            targets = self._queries(self._trainings, stack)
            references = self._queries(federations.references[:_REFERENCES_FOR_AUC], stack)
            plans.append(
                ([ScoreJob(a, targets, references) for a in self._assignments], slice(None))
            )
        return plans

    def _queries(
        self, trainings: Sequence[FederationJob], stack: tuple[Defense, ...]
    ) -> tuple[QueryJob, ...]:
        return tuple(QueryJob(training, stack, self._assignments) for training in trainings)

    def _figure(self, job: ScoreJob, outputs: Outputs, rows: slice) -> Estimate:
        results = outputs[job]
        judged = results["judged"][rows] & self._half(self._candidate_set.units)
        truth = Truth.of(self._trainings, judged, self._arm.client_names)
        scored = Scored.of(job.assignment, results, truth, rows)
        if not scored.is_finished(truth):
            return _UNRESOLVED
        if self._aim == "f1":
            return scored.f1(truth)
        ranking = truth.ranking(scored.scores, scored.covered)
        return ranking.auc() if ranking else _UNRESOLVED

    def _accuracy_loss(self, served: Sequence[UtilityJob], outputs: Outputs) -> Estimate:
        with_it, without = (
            np.mean([is_right(outputs[job]["outcomes"]).mean(axis=0) for job in jobs], axis=0)
            for jobs in (served, self._bare)
        )
        dataset = self._arm.dataset
        units = dataset.units[dataset.test]
        half = self._half(units)
        groups = None if dataset.groups is None else units[half]
        return bounded_mean((without - with_it)[half], (-1, 1), groups)

    def _half(self, units: Ints) -> Bools:
        distinct, of_record = np.unique(units, return_inverse=True)
        order = stream(self._arm.spec.seed, "calibration records").permutation(len(distinct))
        return np.asarray((order % 2 == 0)[of_record] == self._calibrating)


def with_cloak(defenses: Sequence[Defense], cloak: AugMixCloak) -> tuple[Defense, ...]:
    return tuple(cloak if isinstance(defense, AugMixCloak) else defense for defense in defenses)
