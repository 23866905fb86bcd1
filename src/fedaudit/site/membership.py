"""The membership game at one site: the real split is the truth, and the recording the target."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedaudit.attacks.attack import Attack, RoundAttack, fitting
from fedaudit.attacks.membership.trajectory import PeerTrajectory
from fedaudit.federation.defense import Defense
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.game import Judgement
from fedaudit.questions.membership.controls import PositiveControl
from fedaudit.questions.membership.findings import Truth, judge_attack
from fedaudit.questions.membership.game import MembershipGame, attacks_of, class_column
from fedaudit.site.approximation import REPLAYED, approximation_of
from fedaudit.site.coverage import can_replay, gaps_of
from fedaudit.site.federations import site_federations
from fedaudit.site.inspection import Inspection
from fedaudit.site.split import SplitCheck
from fedaudit.support.errors import InputError


class SiteMembershipGame(MembershipGame):
    """Adds replayed references, and the checks that a split made by no coin calls for."""

    def __init__(self, inspection: Inspection, defenses: tuple[Defense, ...] = ()) -> None:
        self._inspection = inspection
        self._site = site = inspection.site
        self.settings = site.spec.attacking
        task = site.model.factory.task
        wanted = attacks_of(self.settings, site.spec.base, task)
        is_masked = site.recording.manifest.secure_aggregation
        # Nobody gets a masked update, unless there are two sites and each knows its own.
        if is_masked and site.recording.site_count > 2:
            wanted = tuple(attack for attack in wanted if attack.needs != "updates")
        running = tuple(
            attack
            for attack in fitting(wanted, site.model.factory)
            if not self.why_skipped(attack)
            and (site.sees_others or not isinstance(attack, PeerTrajectory))
        )
        recorded, self._local, replayed = site_federations(
            site, running, defenses, is_exact=inspection.all_means or is_masked
        )
        pool = np.concatenate([site.dataset.train, site.dataset.test])
        positive = PositiveControl(
            replace(site.dataset, train=pool), task, "server", site.spec.seed
        )
        super().__init__(recorded, wanted, self.settings, positive, calibrated_on=self._local)
        self._truth = replace(
            Truth.of(recorded.targets, np.ones((1, len(recorded.candidate_set)), np.bool_)),
            class_column=class_column(site.spec.data, task),
            min_cell=site.spec.site.min_cell,
        )
        self._require_cells()
        self._replays = [
            recorded.score_job(assignment, replayed)
            for assignment in recorded.assignments
            if assignment.attack in replayed.attacks and can_replay(inspection)
        ]
        self._split = SplitCheck(self._local)

    def jobs(self) -> Sequence[Job]:
        return [*super().jobs(), *self._replays, *self._split.jobs]

    def truth(self, outputs: Outputs) -> Truth:
        return self._truth

    def judge(self, outputs: Outputs) -> Judgement:
        site, truth, judgement = self._site, self._truth, super().judge(outputs)
        candidates = self.federations.candidate_set.candidates(site.dataset)
        judgement.gaps += gaps_of(self._inspection, candidates, truth)
        if self._split.judge(judgement, truth, outputs) and self._local.references:
            assignments = self.federations.assignments
            judgement.extend(approximation_of(self._inspection, judgement, assignments))
        return judgement

    def judge_attacks(self, outputs: Outputs, truth: Truth) -> Judgement:
        judgement = super().judge_attacks(outputs, truth)
        for job in self._replays:
            assignment = self.credited(replace(job.assignment, observer="server"))
            name = REPLAYED + assignment.attack.name
            judgement.extend(judge_attack(assignment, outputs[job], truth, name=name))
        return judgement

    def why_skipped(self, attack: Attack) -> str | None:
        site, recording = self._site, self._site.recording
        if reason := super().why_skipped(attack):
            return reason
        if isinstance(attack, RoundAttack) and not recording.entries:
            return "the recording kept no round"
        is_heard = site.index in site.counts and not recording.manifest.global_only
        if attack.needs == "updates" and not is_heard:
            return "the recording holds no update of this site"
        return None

    def _require_cells(self) -> None:
        members, units = self._truth.mask[0], self._truth.units
        fewest = min(len(np.unique(units[side])) for side in (members, ~members))
        if fewest < self._site.spec.site.min_cell:
            cause = "it leaves fewer members or non-members than site.min_cell"
            raise InputError.at("membership.candidates", cause, "Raise it, or remove it")
