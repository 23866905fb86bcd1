"""The unlearning game: a client asks to forget, and an observer names the labels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from fedaudit.attacks.unlearning.registry import ATTACKS
from fedaudit.attacks.unlearning.ulia import PAPER_THRESHOLD
from fedaudit.attacks.unlearning.view import UnlearningAttack
from fedaudit.data.naming import plural
from fedaudit.jobs.job import Job, Output, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.questions.own_attacks import with_own_attacks
from fedaudit.questions.results import Finding
from fedaudit.questions.unlearning import checks, forgetting
from fedaudit.questions.unlearning.outcomes import Attempt, Outcomes
from fedaudit.questions.unlearning.plan import TrialPlan
from fedaudit.questions.unlearning.positive_control import PositiveControl
from fedaudit.questions.unlearning.recorded import RecordedRequests
from fedaudit.questions.unlearning.trials import table
from fedaudit.questions.unlearning.without_labels import ForgettingGame
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.stats.overlap import top_overlap
from fedaudit.stats.rates import bounded_mean
from fedaudit.support.arrays import Array
from fedaudit.support.errors import Fault, raise_faults
from fedaudit.support.estimate import Estimate, growth_to_settle
from fedaudit.unlearning.settings import UnlearningSettings

LEAST_ROOM = 0.05
"""With less than this between `prior` and a perfect guess, no attack can show anything."""


def unlearning_game(arm: Arm, settings: UnlearningSettings) -> Game:
    """Return the game that suits the source and the task."""
    if isinstance(arm.source, RecordedRun):
        return RecordedRequests(arm.source)
    raise_faults(_conflicts(arm, settings))
    return (UnlearningGame if arm.model.task.has_classes else ForgettingGame)(arm, settings)


class UnlearningGame(Game):
    def __init__(self, arm: Arm, settings: UnlearningSettings) -> None:
        self._arm, self._settings = arm, settings
        spec, kinds = arm.spec, [UnlearningAttack]
        attacks = with_own_attacks("unlearning", ATTACKS, settings.extra_attacks, spec.base, kinds)
        self._plan = TrialPlan(
            arm.recipe, arm.partition, settings, spec.seed, spec.repeats, attacks
        )
        self._limit = arm.limits("unlearning").get("asr_over_prior")
        self._chance = self._planned_prior()
        self._control = PositiveControl(arm.dataset, arm.spec.seed)

    def jobs(self) -> Sequence[Job]:
        return [*self._plan.judged, self._plan.calibration, *self._control.jobs()]

    def summary(self) -> Sequence[str]:
        settings, simulated = self._settings, sum(len(j.requests) for j in self._plan.simulated)
        return [
            f"{plural(settings.trials, 'request')} at {settings.level} level, honoured by "
            f"{settings.method} in {plural(len(self._plan.judged), 'federation')}; the attacker "
            f"simulates {simulated:,} more on other records.",
            f"Guessing has an ASR of {self._chance:.2f}. An attack that does no better can be "
            f"shown to be within {self._at_chance().high:.2f} of it.",
        ]

    def flags(self) -> Sequence[Flag]:
        return [
            *(Flag("requests-testable", why, "unlearning") for why in self._untestable()),
            *(Flag("sample-size", why, "unlearning") for why in self._too_few_trials()),
        ]

    def warnings(self) -> Sequence[str]:
        return list(self._blind_spots())

    def judge(self, outputs: Outputs) -> Judgement:
        judged, fitted = (
            [outputs[job] for job in self._plan.judged],
            outputs[self._plan.calibration],
        )
        trials, control = (Outcomes.of(name, judged, fitted) for name in ("trial", "control"))
        yardstick = table(judged, "yardstick")
        failures = list(self._failures(table(judged, "answered")["diverged"], yardstick))
        judgement = Judgement(
            flags=[Flag("unlearning-worked", why, "unlearning") for why in failures],
            controls=[self._control.judge(outputs)],
            exhibits=[
                forgetting.accuracy_table(yardstick, self._settings),
                forgetting.time_table(yardstick, self._settings),
            ],
        )
        for attempt in self._plan.attempts:
            judgement.extend(self._judge_attack(attempt, trials, fitted))
        if trials:
            judgement.extend(self._checks(trials, control, fitted))
        return judgement

    def _judge_attack(self, attempt: Attempt, trials: Outcomes, fitted: Output) -> Judgement:
        attack, column = attempt.attack, attempt.column
        who = "unlearning", attempt.observer, attack.name
        skipped = partial(Judgement.skipped, *who, unit="trial", is_baseline=attack.is_baseline)
        if not trials:
            return skipped("unlearning diverged in every trial")
        if column not in trials:
            return skipped(
                "the attacker could not simulate requests, as the spare and test records lack "
                "their classes, or unlearning diverged on them"
            )
        if np.isnan(trials[column]).any():
            return skipped("some of its scores are not numbers")
        known, threshold = trials.known_count(column), self._threshold(attempt, fitted)
        over_prior = partial(trials.mean, known - trials.prior, -trials.prior.max())
        metrics = {
            "asr": trials.mean(known),
            "asr_unknown_count": trials.mean(trials.unknown_count(column, threshold)),
            "asr_over_prior": over_prior(),
        }
        details = {} if attack.name == "prior" else {"threshold": threshold}
        if attack.name == "ulia" and np.isfinite(trials["cosine"]).any():
            details["cosine"] = float(np.nanmean(trials["cosine"]))
        covers = "new requests"
        if len(np.unique(trials["federation"])) > 1:
            covers += " and new training runs"
        covers += ", with these clients' records"
        finding = Finding(
            question="unlearning",
            observer=attempt.observer,
            attack=attack.name,
            metrics=metrics,
            unit="trial",
            covers=covers,
            members=len(trials),
            details=details,
            is_baseline=attack.is_baseline,
        )
        return Judgement.of(finding, {"asr_over_prior": over_prior}, len(trials))

    def _threshold(self, attempt: Attempt, fitted: Output) -> float:
        if not attempt.attack.min_references and self._settings.threshold != "calibrated":
            return self._settings.threshold
        best = _fitted_threshold(attempt, fitted)
        return PAPER_THRESHOLD if best is None else best

    def _checks(self, trials: Outcomes, control: Outcomes, fitted: Output) -> Judgement:
        ulia, aucs = self._plan.attempts[0], forgetting.membership_aucs(trials)
        judgement = Judgement(
            flags=list(forgetting.recognised(aucs)),
            exhibits=[
                checks.example_plot(trials, self._plan.attempts, self._arm.class_names),
                checks.gradient_table(trials, control),
                checks.threshold_plot(
                    trials, self._threshold(ulia, fitted), _fitted_threshold(ulia, fitted)
                ),
            ],
        )
        if aucs:
            spare = self._plan.records.strangers_are_spare
            judgement.exhibits.append(forgetting.membership_table(aucs, strangers_are_spare=spare))
        if control:
            odds = [self._plan.requests.odds(requester) for requester in control["requester"]]
            judgement.controls.append(checks.negative_control(control, self._plan.attempts, odds))
            judgement.exhibits.append(checks.control_table(trials, control, self._plan.attempts))
        else:
            why = "The control with nothing to forget diverged."
            judgement.flags.append(Flag("unlearning-worked", why, "unlearning"))
        return judgement

    def _failures(self, diverged: Array, yardstick: Mapping[str, Array]) -> Iterator[str]:
        method = self._settings.method
        if diverged.any():
            noise = " or the defence's noise" if self._arm.recipe.defenses else ""
            yield (
                f"Unlearning failed: {method} diverged in {int(diverged.sum()):,} of "
                f"{plural(len(diverged), 'trial')}, which is not privacy. "
                f"Lower the learning rate{noise}."
            )
        elif shortfalls := list(forgetting.shortfalls(yardstick, self._settings)):
            yield f"Unlearning failed: {method} {' and '.join(shortfalls)}."

    def _planned_prior(self) -> float:
        labels, odds = self._arm.dataset.labels, self._plan.calibration.odds
        rates = []
        for job in self._plan.judged:
            for request in job.requests:
                rows = [job.clients[client][which] for client, which in request.forgets.items()]
                truth = np.isin(np.arange(len(odds)), labels[np.concatenate(rows)])
                rates.append(top_overlap(odds, truth))
        return float(np.mean(rates))

    def _untestable(self) -> Iterator[str]:
        if 1 - self._chance <= max(self._limit or 0, LEAST_ROOM):
            why = "the requests are nearly all about the same labels"
            if self._settings.level == "client":
                why = "the clients that may leave hold nearly the same labels"
            yield (
                f"Unlearning is not testable here: {why}, so a guess that looks at no model has an "
                f"ASR of {self._chance:.2f}, and leaves an attack no room to do better."
            )

    def _at_chance(self) -> Estimate:
        """Return `asr_over_prior` for an attack that is right exactly as often as `prior`."""
        trials = self._settings.trials
        hits = np.arange(trials) < round(self._chance * trials)
        return bounded_mean(hits - hits.mean(), (-hits.mean(), 1))

    def _too_few_trials(self) -> Iterator[str]:
        growth = self._limit and growth_to_settle(self._at_chance(), self._limit)
        if growth and growth > 1:
            yield (
                f"With {plural(self._settings.trials, 'trial')}, unlearning can fail the policy "
                f"but hardly pass it. Use {math.ceil(growth * self._settings.trials):,} or more."
            )

    def _blind_spots(self) -> Iterator[str]:
        if self._arm.dataset.num_classes == 2:
            yield (
                "With two classes both rows of the output layer change by as much, so ulia, "
                "local-only and global-only can only guess. Read calibrated."
            )
        own = sum(map(len, self._plan.records.pool))
        if 2 * own < max(map(len, self._arm.partition.records)):
            yield (
                f"The attacker simulates its requests on only {plural(own, 'record')}, which may "
                "weaken calibrated. Lower federation.records_per_client to spare it more."
            )


def _fitted_threshold(attempt: Attempt, fitted: Output) -> float | None:
    threshold = fitted.get(f"threshold/{attempt.column}")
    return None if threshold is None else float(threshold[0])


def _conflicts(arm: Arm, settings: UnlearningSettings) -> Iterator[Fault]:
    federation = arm.spec.federation
    if federation.local_layers:
        cause = "its methods make one shared model forget, and federation.local_layers has many"
        yield Fault("unlearning", cause, "Remove one of the two")
    if federation.secure_aggregation and settings.method == "federaser":
        cause = "federaser stores single updates, which federation.secure_aggregation hides"
        yield Fault("unlearning.method", cause, "Use another method")
