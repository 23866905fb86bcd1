"""The attribute game, played on the federations and the coins of the membership game."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import Observer
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.attribute.columns import attribute_attacks, columns_of
from fedaudit.questions.attribute.controls import PositiveControl, decoy_control
from fedaudit.questions.attribute.guessing import CALIBRATED, FEWEST_REFERENCES, Attempt, Guessing
from fedaudit.questions.attribute.question import AttributeSettings
from fedaudit.questions.federations import ensemble_of
from fedaudit.questions.gains import Guesses
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.questions.membership.blind_spots import blind_spots
from fedaudit.questions.membership.controls import unjudged_clients
from fedaudit.questions.membership.findings import Truth
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.membership.split import SplitControl
from fedaudit.questions.results import Finding
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate

QUESTION = "attribute"
_FEWEST_UNITS = 5
_MOST_UNASKED = 0.01
_NO_GAIN = Estimate(0.0, 0.0, 0.0)


class AttributeGame(Game):
    def __init__(self, arm: Arm, settings: AttributeSettings) -> None:
        self._arm, ensemble = arm, ensemble_of(arm)
        self._targets = ensemble.targets
        self._columns = [
            Guessing(own, ensemble.targets, ensemble.references) for own in columns_of(arm)
        ]
        for column in self._columns:
            self._require_both_sides(column)
        topology = "server" if arm.real_run else arm.spec.federation.topology
        self._positive = PositiveControl(topology, arm.spec.seed)
        # The membership game has this control too, and one flag speaks for both.
        needs_split = arm.real_run and arm.spec.table(MembershipSettings) is None
        self._split = SplitControl(ensemble.references) if needs_split else None

    def jobs(self) -> Sequence[Job]:
        return [
            *(job for column in self._columns for job in column.jobs()),
            *self._positive.jobs(),
            *(self._split.jobs if self._split else ()),
        ]

    def summary(self) -> Sequence[str]:
        return [
            f"Attribute: {own.asked.told.name}, with {plural(own.asked.column.count, 'value')}, is "
            f"hidden in {plural(int(own.is_asked.sum()), 'record')}. A gain near 0 will be known "
            f"to about ±{2 / np.sqrt(self._units_asked(own)):.2f}."
            for own in self._columns
            if own.asked.column.is_given
        ]

    def flags(self) -> Sequence[Flag]:
        holder = self._arm.source.credited("participant")
        unread = blind_spots(self._targets.recipe, reads_steps=False)
        flags = [Flag("whole-update-read", reason, QUESTION, holder) for reason in unread]
        return [*flags, *self._rare_values()]

    def warnings(self) -> Sequence[str]:
        return [
            f"The column {own.asked.told.name} is neither an input nor a label, so no model knows "
            "more of it than the other columns tell. Its gain is 0."
            for own in self._columns
            if not own.asked.column.is_given
        ]

    def judge(self, outputs: Outputs) -> Judgement:
        judgement, attempts = Judgement(controls=[self._positive.judge(outputs)]), []
        for column in self._columns:
            own = list(column.attempts(outputs))
            attempts += own
            judgement.extend(self._judge_column(column, own, column.imputation(outputs)))
        jobs = self._targets.targets
        judged = np.array([job.judged(outputs[job]["heard"]) for job in jobs])
        truth = Truth.of(jobs, judged, self._arm.client_names)
        judgement.flags += unjudged_clients(truth, QUESTION)
        if negative := decoy_control(attempts):
            judgement.controls.append(negative)
        if self._split:
            control = self._split.judge(truth, outputs)
            judgement.controls.append(control.model_copy(update={"question": QUESTION}))
        return judgement

    def _rare_values(self) -> Iterator[Flag]:
        for own in self._columns:
            truth = own.asked.column.truth[self._targets.candidate_set.rows]
            if own.asked.column.is_given and (truth < 0).mean() > _MOST_UNASKED:
                message = (
                    f"Many records have a rare value of {own.asked.told.name}, which the attacks "
                    "do not guess at, and rare values leak most. Group the values into a few, or "
                    "train with a proof."
                )
                yield Flag("every-value-asked", message, QUESTION)

    def _judge_column(
        self, column: Guessing, attempts: Sequence[Attempt], imputation: Guesses | None
    ) -> Judgement:
        judgement, name = Judgement(), column.asked.told.name

        def skip(observer: Observer, attack: str, reason: str) -> None:
            who = self._credited(observer), attack
            judgement.extend(Judgement.skipped(QUESTION, *who, reason, target=name))

        if imputation is None:
            skip("outsider", "imputation", "no round sampled the holders of its records")
            return judgement
        if not column.asked.column.is_given:
            # Every version of a record trains alike, so a member's guess is a non-member's.
            finding = self._finding("imputation", "outsider", name, imputation, imputation)
            finding = finding.model_copy(
                update={"metrics": finding.metrics | {"attribute_gain": _NO_GAIN}}
            )
            return Judgement.of(
                finding,
                {"attribute_gain": lambda _: _NO_GAIN},
                self._units_asked(column),
                f"column {name}",
            )
        for attempt in attempts:
            observer, guesses = attempt.assignment.observer, attempt.guesses
            if guesses is None:
                skip(
                    observer,
                    attempt.name,
                    "some of its scores are not numbers, as after divergence",
                )
                continue
            finding = self._finding(attempt.name, observer, name, guesses, imputation)
            sample = guesses.count(guesses.judged)
            judgement.extend(
                Judgement.of(finding, {"attribute_gain": guesses.gain}, sample, f"column {name}")
            )
        if len(column.references.references) < FEWEST_REFERENCES:
            skip("outsider", CALIBRATED, f"it needs {plural(FEWEST_REFERENCES, 'reference model')}")
        for attack in set(attribute_attacks(self._arm)).intersection(column.asked.attacks):
            observer_ = attack.observer_in(self._targets.protocol)
            if observer_ and (reason := self._arm.source.why_unable(attack)):
                skip(observer_, attack.name, reason)
        baseline = self._finding("imputation", "outsider", name, imputation, imputation)
        judgement.findings.append(baseline.model_copy(update={"is_baseline": True}))
        return judgement

    def _finding(
        self, attack: str, observer: Observer, column: str, guesses: Guesses, imputation: Guesses
    ) -> Finding:
        has_groups, members = self._arm.dataset.groups is not None, guesses.members
        return Finding(
            question=QUESTION,
            observer=self._credited(observer),
            attack=attack,
            target=column,
            metrics={
                "attribute_gain": guesses.gain(),
                "right_for_members": guesses.share(members),
                "right_for_non_members": guesses.share(~members),
                "imputation": imputation.share(imputation.judged),
            },
            unit="group" if has_groups else "record",
            covers=f"the draw of {'groups' if has_groups else 'records'}, and not the training",
            members=guesses.count(members),
            non_members=guesses.count(~members),
        )

    def _credited(self, observer: Observer) -> Observer:
        return self._arm.source.credited(self._targets.protocol.credited(observer))

    def _units_asked(self, column: Guessing) -> int:
        return len(np.unique(self._targets.candidate_set.units[column.is_asked]))

    def _require_both_sides(self, column: Guessing) -> None:
        units, members = self._targets.candidate_set.units, self._targets.targets[0].mask
        fewest = min(len(np.unique(units[column.is_asked & side])) for side in (members, ~members))
        needed = self._arm.source.min_cell if self._arm.real_run else _FEWEST_UNITS
        if fewest < needed:
            raise InputError.at(
                "attribute",
                f"fewer than {needed} members or non-members are left to ask about "
                f"'{column.asked.told.name}'",
                "Raise attribute.records or membership.candidates, or audit more data",
            )
