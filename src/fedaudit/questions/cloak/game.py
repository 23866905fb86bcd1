"""Whom an arm's gate fires on, what that costs them, and how far its tuning flattered it."""

import base64
from collections.abc import Sequence

import numpy as np

from fedaudit.defenses.augmixcloak.defense import AugMixCloak
from fedaudit.defenses.augmixcloak.inputs import require_pixels
from fedaudit.jobs.job import Job, Output, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.cloak.jobs import FAR_MEMBERS, KINDS, MEMBERS, GateJob, PictureJob
from fedaudit.questions.cloak.trials import CloakTrials
from fedaudit.questions.cloak.tuning import ALPHAS, MEAN_COUNTS, Tuner
from fedaudit.questions.federations import federations_of
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.questions.membership.findings import intervals_of
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.participation.settings import ParticipationSettings
from fedaudit.questions.results import Finding
from fedaudit.stats.metrics import ScoreMetrics
from fedaudit.stats.ranking import Ranking
from fedaudit.stats.rates import proportion
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Picture, Table

Row = list[str | int | float | Estimate | None]

LOOKUP = "hash-list"
_GATE_NAMES_SITES = (
    "The gate tells an outsider who holds one of a site's records whether the site took part, as "
    "two-query shows for membership. The participation attacks do not try that."
)


class CloakGame(Game):
    def __init__(self, arm: Arm, cloak: AugMixCloak) -> None:
        _require_pixels(arm)
        self._arm, self._cloak = arm, cloak
        targets = federations_of(arm).targets
        self._gates = [GateJob(target, cloak, arm.query_defenses) for target in targets]
        self._pictures = [PictureJob(targets[0], cloak)] if cloak.picture else []
        sides = (True, False) if cloak.tune else ()
        self._trials = [CloakTrials(arm, [cloak], calibrating=side) for side in sides]

    def jobs(self) -> Sequence[Job]:
        return [*self._gates, *self._pictures, *(job for t in self._trials for job in t.jobs())]

    def tuning(self) -> Tuner | None:
        return Tuner(self._arm, self._cloak) if self._cloak.tune else None

    def summary(self) -> Sequence[str]:
        if not self._cloak.tune:
            return ()
        settings = len(ALPHAS) * len(MEAN_COUNTS)
        return (f"The tuner first tries {settings} settings of the cloak on calibration records.",)

    def flags(self) -> Sequence[Flag]:
        if self._cloak.reach is None or not self._arm.spec.table(ParticipationSettings):
            return ()
        return [Flag("site-not-given-away", _GATE_NAMES_SITES, "participation")]

    def warnings(self) -> Sequence[str]:
        if not self._pictures:
            return ()
        return ["The report shows some test images, as picture = true asks. Share it as data."]

    def judge(self, outputs: Outputs) -> Judgement:
        asked = {
            name: np.concatenate([outputs[job][name] for job in self._gates])
            for name in outputs[self._gates[0]]
        }
        judgement = Judgement(exhibits=[self._gate_table(asked)])
        if self._cloak.reach is not None and self._arm.spec.table(MembershipSettings):
            judgement.extend(self._judge_lookup(asked))
        if self._trials:
            judgement.exhibits.append(self._tuning_table(outputs))
        judgement.exhibits += [
            Picture(
                id="cloak-picture",
                title="Images before and after the cloak",
                caption="Test images, changed as they would be if the gate fired on them.",
                png_base64=base64.b64encode(outputs[job]["png"].tobytes()).decode(),
            )
            for job in self._pictures
        ]
        return judgement

    def _judge_lookup(self, asked: Output) -> Judgement:
        """Judge the attack of whoever is sent a hash list and looks each candidate up in it."""
        dataset = self._arm.dataset
        kept = asked["kind"] != KINDS.index(FAR_MEMBERS)
        members = asked["kind"][kept] == KINDS.index(MEMBERS)
        if members.all() or not members.any():
            return Judgement()
        units = dataset.units[asked["rows"][kept]]
        ranking = Ranking(asked["listed"][kept].astype(np.float64), members, units)
        finding = Finding(
            question="membership",
            observer=self._arm.protocol.recipient("updates"),
            attack=LOOKUP,
            metrics=ScoreMetrics.of(ranking).by_id(),
            unit="record" if dataset.groups is None else "group",
            covers="the draw of the candidates",
            members=ranking.member_units,
            non_members=ranking.non_member_units,
        )
        return Judgement.of(finding, intervals_of(ranking), len(np.unique(units)))

    def _gate_table(self, asked: Output) -> Table:
        rows: list[Row] = []
        for kind in np.unique(asked["kind"]):
            chosen = asked["kind"] == kind
            units = self._arm.dataset.units[asked["rows"][chosen]]
            shares = [proportion(asked[name][chosen], units) for name in ("fired", "right", "bare")]
            rows.append([KINDS[kind], *shares])
        caption = "A gate that treats members and non-members differently can tell them apart."
        if not self._arm.spec.federation.has_server:
            caption += " The first two rows ask the client that would hold the record."
        return Table(
            id="cloak-gate",
            title="How often the gate fires, and the accuracy behind it",
            caption=caption,
            columns=["Records", "Gate fires", "Accuracy as served", "Accuracy of the bare model"],
            rows=rows,
        )

    def _tuning_table(self, outputs: Outputs) -> Table:
        aim = self._cloak.aim
        sides = [trials.outcomes(outputs)[0] for trials in self._trials]
        metric = "F1 of the unaware" if aim == "f1" else "AUC of"
        rows: list[Row] = [
            [f"{metric} {attack}", *(side.figures[attack] for side in sides)]
            for attack in sides[0].figures
        ]
        rows.append(["Distance from chance, the aim", *(side.distance(aim) for side in sides)])
        rows.append(["Test accuracy lost", *(side.accuracy_loss for side in sides)])
        return Table(
            id="cloak-tuning",
            title="The tuned settings, where they were chosen and elsewhere",
            caption="The tuner saw half of the records, in a federation of its own. The "
            "other half is judged in the target federations. Only the second column is a fair "
            "estimate.",
            columns=["Figure", "Calibration records", "Other records"],
            rows=rows,
        )


def _require_pixels(arm: Arm) -> None:
    try:
        require_pixels(arm.dataset.features)
    except InputError as error:
        raise InputError.at(
            arm.place,
            f"augmixcloak hashes pictures, and {error.faults[0].cause}",
            "Store whole-number pixels or fractions from 0 to 1, and scale with model.normalize",
        ) from None
