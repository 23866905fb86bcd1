"""The membership game: each attack is scored on the targets, between two controls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedaudit.attacks.attack import fitting
from fedaudit.attacks.membership.quantile import Quantile
from fedaudit.attacks.membership.registry import ATTACKS, REPLACED
from fedaudit.attacks.membership.spread import LossSpread
from fedaudit.attacks.membership.unmixing import Unmixing
from fedaudit.attacks.membership.update_reading import UpdateReading
from fedaudit.data.copies import has_copies
from fedaudit.data.naming import listing, plural
from fedaudit.jobs.job import Job, Outputs
from fedaudit.jobs.runner import Runner
from fedaudit.questions.arm import Arm
from fedaudit.questions.federations import ensemble_of
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.questions.membership.attacks import attacks_of, why_skipped
from fedaudit.questions.membership.blind_spots import blind_spots
from fedaudit.questions.membership.controls import PositiveControl, decoy_control, unjudged_clients
from fedaudit.questions.membership.findings import Scored, Truth, judge_attack
from fedaudit.questions.membership.sample import CandidateSample
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.membership.sites import with_site_gain
from fedaudit.questions.membership.split import SplitControl
from fedaudit.sources.positions import AttackAssignment, AttackerPosition
from fedaudit.sources.scoring import ScoreJob
from fedaudit.support.arrays import Floats
from fedaudit.support.estimate import Estimate

PAPER_ATTACKS = ("shadow-classifier", "confidence", "entropy", "modified-entropy")
"""The attacks of the AugMixCloak paper, whose attacker does not know of the defence."""
REPLAYED = "replayed-"
"""How the name of an attack begins that is calibrated on replays of the real run."""
PASSED = "passed-"
"""The same for an attack on a site's model that was passed round outside the rounds."""


class MembershipGame(Game):
    def __init__(self, arm: Arm, settings: MembershipSettings) -> None:
        self._arm, self.settings = arm, settings
        offered, ensemble = attacks_of(arm, settings), ensemble_of(arm)
        self.federations = targets = ensemble.targets
        self._sample = CandidateSample(arm, settings, targets)
        self._unfit = [
            f"{attack.name} does not apply: {reason}."
            for attack in offered
            if attack.observer_in(targets.protocol) and (reason := attack.why_unfit(arm.model))
        ]
        self._reads_steps = any(isinstance(attack, UpdateReading) for attack in offered)
        self._wanted = replace(targets, attacks=fitting(offered, arm.model)).assignments
        self.scores: list[tuple[AttackAssignment, ScoreJob]] = [
            (self._credited(assignment), targets.score_job(assignment, ensemble.references))
            for assignment in targets.assignments
        ]
        self._unaware = self._unaware_jobs()
        self.scores += self._past_query_defenses()
        self._replays = [
            targets.score_job(assignment, ensemble.replays)
            for assignment in targets.assignments
            if ensemble.replays and assignment.attack in ensemble.replays.attacks
        ]
        self._passed = [
            (replace(own, observer=observer), held.score_job(own, ensemble.references))
            for observer, held in ensemble.passed
            for own in held.assignments
        ]
        self._split = SplitControl(ensemble.references) if arm.real_run else None
        self._positive = _positive_control(arm, settings)

    def jobs(self) -> Sequence[Job]:
        return [
            *(job for _, job in self.scores),
            *self.federations.targets,
            *self._positive.jobs(),
            *self._unaware.values(),
            *self._replays,
            *(job for _, job in self._passed),
            *(self._split.jobs if self._split else ()),
        ]

    def summary(self) -> Sequence[str]:
        federations, sample, task = self.federations, self._sample, self._arm.model.task
        lines = [
            f"Membership: {plural(sample.size, sample.unit)} tossed in or out, "
            f"{plural(len(federations.assignments), 'attack')}, "
            f"{plural(self.settings.reference_models, 'reference federation')}. "
            + sample.precision()
        ]
        classed = [
            a.name for a in ATTACKS if a.needs_classes and a.observer_in(federations.protocol)
        ]
        if classed and not task.has_classes:
            lines.append(
                f"{listing(classed)} read classes, which {task.name} has not, and are left out."
            )
        return [*lines, *self._unfit]

    def flags(self) -> Sequence[Flag]:
        holder = self._arm.source.credited("participant")
        unread = blind_spots(self.federations.recipe, reads_steps=self._reads_steps)
        return [
            *(Flag("whole-update-read", reason, "membership", holder) for reason in unread),
            *(Flag("sample-size", line, "membership") for line in self._sample.shortfalls()),
        ]

    def warnings(self) -> Sequence[str]:
        warnings = [
            f"membership.skip names {name}, which {REPLACED[name]} has replaced. Remove the name, "
            "or give the new one."
            for name in self.settings.skip
            if name in REPLACED
        ]
        if not self._arm.real_run and has_copies(self._arm.dataset):
            warnings.append(
                "Some records are exactly equal. Each set of them is in or out together, and "
                "counts as one, since leaving out a copy hides nothing."
            )
        return warnings

    def judge(self, outputs: Outputs) -> Judgement:
        judgement = Judgement(controls=[self._positive.judge(outputs)], unfit=list(self._unfit))
        if self.scores:
            judgement.extend(self._judge_attacks(outputs, self.truth(outputs)))
        for assignment in map(self._credited, self._wanted):
            if reason := why_skipped(assignment.attack, self._arm.source, self.settings):
                who = assignment.observer, assignment.attack.name
                judgement.extend(Judgement.skipped("membership", *who, reason))
        return judgement

    def truth(self, outputs: Outputs) -> Truth:
        """Return who really was a member, which only the judge knows."""
        arm, targets = self._arm, self.federations.targets
        judged = outputs[self.scores[0][1]]["judged"][: len(targets)]
        labels = arm.spec.data.labels
        return replace(
            Truth.of(targets, judged, arm.client_names),
            class_column=labels[0] if arm.model.task.has_classes and labels else "",
            min_cell=arm.source.min_cell,
            has_real_sites=arm.has_real_sites,
        )

    def exposure(self, runner: Runner) -> Floats:
        """Return each candidate's exposure to the attack that it is most exposed to."""
        outputs = runner.run(job for _, job in self.scores)
        if self.scores and (found := self._exposures(outputs, self.truth(outputs))):
            return np.asarray(np.max(found, axis=0))
        for own, job in self.scores:
            if isinstance(own.attack, Quantile):
                scores = Scored.of(own, outputs[job], self.truth(outputs), slice(1)).scores[0]
                return np.asarray(np.maximum(np.nan_to_num(scores), 0))
        holders = tuple(np.unique(self.federations.candidate_set.holders).tolist())
        spread = AttackAssignment(LossSpread(), "participant", (AttackerPosition(None, holders),))
        job = ScoreJob(spread, (replace(self.federations.targets[0], assignments=(spread,)),), ())
        return np.asarray(np.nan_to_num(runner.run([job])[job]["0/scores"][0]))

    def _judge_attacks(self, outputs: Outputs, truth: Truth) -> Judgement:
        scored = [(assignment, outputs[job]) for assignment, job in self.scores]
        judgement = Judgement(flags=list(unjudged_clients(truth, "membership")))
        if len(self.scores[0][1].targets) > len(truth.mask):
            judgement.controls.append(decoy_control(scored, truth))
        exposure = next(iter(self._exposures(outputs, truth)), None)
        for assignment, results in scored:
            more = self._unaware_metrics(assignment, outputs, truth)
            own = judge_attack(assignment, results, truth, more, exposure=exposure)
            if type(assignment.attack) is Unmixing:
                own = with_site_gain(
                    own, self.federations, outputs, truth, self._arm.limits("membership")
                )
            judgement.extend(own)
        for job in self._replays:
            # Only the server can tell the other sites' steps from this one's.
            assignment = self._credited(replace(job.assignment, observer="server"))
            name = REPLAYED + assignment.attack.name
            judgement.extend(judge_attack(assignment, outputs[job], truth, name=name))
        for assignment, job in self._passed:
            name = PASSED + assignment.attack.name
            judgement.extend(judge_attack(assignment, outputs[job], truth, name=name))
        if any(results["left_out"] for _, results in scored):
            reason = "Training diverged in a federation that the attacks rely on."
            judgement.flags.append(Flag("training-converged", reason, "membership"))
        if self._split:
            judgement.controls.append(control := self._split.judge(truth, outputs))
            if not control.held:
                # A figure beyond its limit is then no evidence of a leak.
                judgement.gated.clear()
        return judgement

    def _exposures(self, outputs: Outputs, truth: Truth) -> list[Floats]:
        rows = slice(len(truth.mask))
        scored = (Scored.of(own, outputs[job], truth, rows) for own, job in self.scores)
        return [each.exposure for each in scored if each.exposure is not None]

    def _credited(self, assignment: AttackAssignment) -> AttackAssignment:
        """Credit an attack to the weakest observer who can work out what it reads."""
        observer = self.federations.protocol.credited(assignment.observer)
        return replace(assignment, observer=self._arm.source.credited(observer))

    def _unaware_jobs(self) -> dict[AttackAssignment, ScoreJob]:
        """Score the paper's attacks as it does, with references that lack the defences."""
        if self._arm.real_run or not self._arm.defenses:
            return {}
        own = self.federations
        undefended = replace(own, recipe=replace(own.recipe, defenses=()), query_defenses=())
        return {
            assignment: own.score_job(assignment, undefended)
            for assignment, _ in self.scores
            if assignment.attack.name in PAPER_ATTACKS
        }

    def _unaware_metrics(
        self, assignment: AttackAssignment, outputs: Outputs, truth: Truth
    ) -> Mapping[str, Estimate]:
        if (job := self._unaware.get(assignment)) is None:
            return {}
        scored = Scored.of(assignment, outputs[job], truth, slice(len(truth.mask)))
        return {"f1_unaware": scored.f1(truth)}

    def _past_query_defenses(self) -> list[tuple[AttackAssignment, ScoreJob]]:
        """Let whoever holds the weights run the outsider's attacks on them, undefended."""
        if not self.federations.query_defenses:
            return []
        bare = replace(self.federations, query_defenses=())
        return [
            (replace(assignment, observer="participant"), bare.score_job(assignment))
            for assignment in bare.assignments
            if assignment.observer == "outsider"
        ]


def _positive_control(arm: Arm, settings: MembershipSettings) -> PositiveControl:
    dataset, task, seed = arm.dataset, arm.model.task, arm.spec.seed
    if arm.real_run is None:
        return PositiveControl(dataset, task, arm.spec.federation.topology, seed, settings.skip)
    pool = replace(dataset, train=np.concatenate([dataset.train, dataset.test]))
    return PositiveControl(pool, task, "server", seed)
