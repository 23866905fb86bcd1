"""The membership game, whatever the source of its federations' rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedaudit.attacks.attack import Attack, QueryAttack, RoundAttack, fitting, place_of
from fedaudit.attacks.membership.registry import ATTACKS
from fedaudit.attacks.membership.spread import LossSpread
from fedaudit.attacks.membership.update_reading import UpdateReading
from fedaudit.data.naming import plural
from fedaudit.data.settings import DataSettings
from fedaudit.federation.guarantee import Observer
from fedaudit.jobs.job import Job, Outputs
from fedaudit.jobs.runner import Runner
from fedaudit.questions.game import CoverageGap, Game, Judgement
from fedaudit.questions.membership.blind_spots import blind_spots
from fedaudit.questions.membership.controls import PositiveControl, decoy_control
from fedaudit.questions.membership.findings import Scored, Truth, judge_attack
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.own_attacks import with_own_attacks
from fedaudit.sources.federations import Federations
from fedaudit.sources.positions import AttackAssignment, AttackerPosition
from fedaudit.sources.scoring import ScoreJob
from fedaudit.support.arrays import Floats
from fedaudit.support.errors import Fault, raise_faults, suggest
from fedaudit.support.estimate import Estimate
from fedaudit.tasks.task import Task


class MembershipGame(Game):
    """Scores each attack on the targets of `federations`, between a negative and positive control.

    `attacks` are all that were asked for, those that cannot run included. The references are
    those of `calibrated_on`, if the attacker cannot train federations like the targets.
    """

    holds_weights: Observer = "participant"
    """The weakest observer who does."""

    def __init__(
        self,
        federations: Federations,
        attacks: tuple[Attack, ...],
        settings: MembershipSettings,
        positive: PositiveControl,
        client_names: Sequence[str] = (),
        calibrated_on: Federations | None = None,
        class_column: str = "",
    ) -> None:
        self._class_column, model = class_column, federations.recipe.model
        self.unfit = [
            f"{attack.name} does not apply: {reason}."
            for attack in attacks
            if attack.observer_in(federations.protocol) and (reason := attack.why_unfit(model))
        ]
        self._reads_steps = any(isinstance(attack, UpdateReading) for attack in attacks)
        attacks = fitting(attacks, model)
        self.federations, self.settings = federations, settings
        self._wanted = replace(federations, attacks=attacks).assignments
        self._positive, self._client_names = positive, client_names
        self.scores: list[tuple[AttackAssignment, ScoreJob]] = [
            (self.credited(assignment), federations.score_job(assignment, calibrated_on))
            for assignment in federations.assignments
            if not self.why_skipped(assignment.attack)
        ]

    def jobs(self) -> Sequence[Job]:
        return [*(job for _, job in self.scores), *self._positive.jobs()]

    def judge(self, outputs: Outputs) -> Judgement:
        judgement = Judgement(controls=[self._positive.judge(outputs)], unfit=list(self.unfit))
        if self.scores:
            judgement.extend(self.judge_attacks(outputs, self.truth(outputs)))
        judgement.gaps += [
            CoverageGap("membership", self.holds_weights, reason, yields_to_proof=True)
            for reason in blind_spots(self.federations.recipe, reads_steps=self._reads_steps)
        ]
        for assignment in map(self.credited, self._wanted):
            if reason := self.why_skipped(assignment.attack):
                who = assignment.observer, assignment.attack.name
                judgement.extend(Judgement.skipped("membership", *who, reason))
        return judgement

    def judge_attacks(self, outputs: Outputs, truth: Truth) -> Judgement:
        scored = [(assignment, outputs[job]) for assignment, job in self.scores]
        judgement = Judgement()
        if len(self.scores[0][1].targets) > len(truth.mask):
            judgement.controls.append(decoy_control(scored, truth))
        exposure = next(iter(self._exposures(outputs, truth)), None)
        for assignment, results in scored:
            more = self.more_metrics(assignment, outputs, truth)
            judgement.extend(judge_attack(assignment, results, truth, more, exposure=exposure))
        if any(results["left_out"] for _, results in scored):
            reason = "Training diverged in a federation that the attacks rely on."
            judgement.gaps.append(CoverageGap("membership", "outsider", reason))
        return judgement

    def exposure(self, runner: Runner) -> Floats:
        """Each candidate's, to the attack that it is most exposed to."""
        outputs = runner.run(job for _, job in self.scores)
        found = self._exposures(outputs, self.truth(outputs)) if self.scores else []
        return np.max(found, axis=0) if found else self.exposure_without_references(runner)

    def exposure_without_references(self, runner: Runner) -> Floats:
        holders = tuple(np.unique(self.federations.candidate_set.holders).tolist())
        spread = AttackAssignment(LossSpread(), "participant", (AttackerPosition(None, holders),))
        job = ScoreJob(spread, (replace(self.federations.targets[0], assignments=(spread,)),), ())
        return np.asarray(np.nan_to_num(runner.run([job])[job]["0/scores"][0]))

    def _exposures(self, outputs: Outputs, truth: Truth) -> list[Floats]:
        rows = slice(len(truth.mask))
        scored = (Scored.of(own, outputs[job], truth, rows) for own, job in self.scores)
        return [each.exposure for each in scored if each.exposure is not None]

    def more_metrics(
        self, assignment: AttackAssignment, outputs: Outputs, truth: Truth
    ) -> Mapping[str, Estimate]:
        return {}

    def truth(self, outputs: Outputs) -> Truth:
        targets = self.federations.targets
        judged = outputs[self.scores[0][1]]["judged"][: len(targets)]
        truth = Truth.of(targets, judged, self._client_names)
        return replace(truth, class_column=self._class_column)

    def credited(self, assignment: AttackAssignment) -> AttackAssignment:
        """With the weakest observer who can work out what the attack reads."""
        return replace(assignment, observer=self.federations.protocol.credited(assignment.observer))

    def why_skipped(self, attack: Attack) -> str | None:
        if attack.name in self.settings.skip:
            return "membership.skip names it"
        if attack.min_references > self.settings.reference_models:
            return f"it needs {plural(attack.min_references, 'reference model')}"
        return None


def attacks_of(settings: MembershipSettings, base: Path, task: Task) -> tuple[Attack, ...]:
    """The built-in attacks and the user's own that suit the task, skipped ones included."""
    kinds: tuple[type[Attack], ...] = (QueryAttack, RoundAttack)
    attacks = with_own_attacks("membership", ATTACKS, settings.extra_attacks, base, kinds)
    names = [attack.name for attack in attacks]
    raise_faults(
        Fault("membership.skip", f"there is no attack '{name}'", suggest(name, names))
        for name in settings.skip
        if name not in names
    )
    raise_faults(
        Fault(
            place_of(attack), f"'{attack.name}' does not suit the task '{task.name}'", "Remove it"
        )
        for attack in attacks
        if attack.origin and not attack.suits(task)
    )
    return tuple(attack for attack in attacks if attack.suits(task))


def class_column(data: DataSettings, task: Task) -> str:
    """The name of the column that holds the classes, if the spec gives one."""
    return data.labels[0] if task.has_classes and data.labels else ""
