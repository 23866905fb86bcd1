"""Did this client take part? The plan of the game, and the judgement of its trials."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedaudit.attacks.participation.registry import ATTACKS
from fedaudit.data.naming import listing, plural
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.epsilon.claims import Challenge, compare
from fedaudit.questions.game import CoverageGap, GatedMetric, Judgement
from fedaudit.questions.participation.assignment import ClientAssignment
from fedaudit.questions.participation.bounds import challenge
from fedaudit.questions.participation.controls import PositiveControl, negative_control
from fedaudit.questions.participation.exhibits import game_table, loss_gap_table
from fedaudit.questions.participation.pairs import TargetPair, target_pairs
from fedaudit.questions.participation.sample import Played, Sample
from fedaudit.questions.participation.trials import ParticipationTrials
from fedaudit.questions.results import Finding, RocCurve
from fedaudit.stats.ranking import Ranking
from fedaudit.support.estimate import growth_to_settle


class ParticipationGame:
    def __init__(self, arm: Arm) -> None:
        settings = arm.spec.participation
        assert settings is not None
        self._arm, self._settings, self._names = arm, settings, arm.partition.names
        self._assignment = ClientAssignment(arm.dataset, arm.spec.federation, arm.partition)
        self._pairs = target_pairs(settings, arm.partition, arm.recipe.topology, self._assignment)
        pattern = ParticipationTrials(
            arm.recipe,
            arm.query_defenses,
            arm.partition,
            tuple(self._pairs),
            settings.shadow_fraction,
            arm.spec.seed,
        )
        self._sample = Sample(pattern, settings.trials, settings.calibration)
        self._control = PositiveControl(arm.dataset, arm.spec.seed)

    def jobs(self) -> Sequence[Job]:
        return self._sample.jobs() + self._control.jobs()

    def summary(self) -> Sequence[str]:
        auc = _at_chance(self._settings.trials).auc()
        return [
            f"Participation: {listing([self._scope(pair) for pair in self._pairs])}; "
            f"{plural(self._settings.trials, 'trial')} with the target and as many without, "
            f"{self._settings.calibration:,} more for calibration, "
            f"{plural(len(ATTACKS), 'attack')}. "
            f"An AUC near 0.5 will be known to ±{(auc.high or 1) - 0.5:.3f}."
        ]

    def warnings(self) -> Sequence[str]:
        warnings = []
        policy, trials = self._arm.spec.policy, self._settings.trials
        if limit := policy and policy.limits("participation").get("auc"):
            growth = growth_to_settle(_at_chance(trials).auc(), limit) or 1
            if growth > 1:
                warnings.append(
                    f"{plural(trials, 'trial')} are too few for an AUC to be shown within "
                    f"{limit:g}, so participation cannot pass. An AUC of exactly 0.5 takes about "
                    f"{math.ceil(trials * growth):,}: set participation.trials to twice that."
                )
        removed = [self._names[pair.target] for pair in self._pairs if not pair.stand_in]
        if removed and self._settings.stand_in is None:
            warnings.append(
                f"Too few records are spare for a stand-in, so participation is played by removing "
                f"{listing(removed)}, and the number of clients can give that away. To play "
                "against a stand-in, give the clients fewer records."
            )
        return warnings

    def judge(self, outputs: Outputs) -> Judgement:
        games = self._sample.played(outputs)
        challenges = [challenge(self._arm, played, len(games)) for played in games]
        judgement = Judgement(
            controls=[negative_control(games), self._control.judge(outputs)],
            gaps=[gap for pair in self._pairs for gap in self._gaps(pair)],
            exhibits=[game_table(self._pairs, self._names), loss_gap_table(games, self._names)],
        )
        for played, bound in zip(games, challenges, strict=True):
            judgement.extend(self._judge_attack(played, bound))
        title = "The claimed ε against the participation attacks"
        judgement.extend(compare(challenges, "epsilon-participation", title))
        return judgement

    def _judge_attack(self, played: Played, bound: Challenge) -> Judgement:
        attack, pair, trials = played.attack, played.pair, self._settings.trials
        finding = Finding(
            question="participation",
            observer=attack.observer,
            attack=attack.name,
            target=self._names[pair.target],
            unit="trial",
        )
        judgement = Judgement()
        if played.unreadable:
            reason = (
                f"Training diverged in {played.unreadable:,} of {2 * trials:,} federations, where "
                f"{attack.name} had no numbers to read."
            )
            judgement.gaps.append(CoverageGap("participation", attack.observer, reason))
            if played.unreadable == 2 * trials:
                judgement.findings.append(finding.model_copy(update={"skipped": reason}))
                return judgement
        fpr, tpr = played.ranking.curve()
        drawn = "" if self._assignment.real_sites else " and the draw of the clients' records"
        figures = {
            "metrics": {"auc": played.ranking.auc(), **bound.metrics},
            "covers": f"the training{drawn}, in the game {pair.game}",
            "members": trials,
            "non_members": trials,
            "roc": RocCurve(fpr=fpr.tolist(), tpr=tpr.tolist()),
            "details": bound.details,
        }
        judgement.findings.append(finding.model_copy(update=figures))
        auc, scope = played.ranking.auc, self._scope(pair)
        judgement.gauges.append(
            GatedMetric(
                "participation", attack.observer, attack.name, "auc", auc, trials, "trials", scope
            )
        )
        return judgement

    def _gaps(self, pair: TargetPair) -> Iterator[CoverageGap]:
        topology = self._arm.recipe.topology
        if topology.has_server:
            return
        target, attacker = self._names[pair.target], self._names[pair.attacker]
        if not pair.stand_in:
            reason = (
                f"Without a server, the neighbours of {target} see at once that it was removed. "
                "Only a game against a stand-in can pass."
            )
            yield CoverageGap("participation", "participant", reason)
        if pair.target not in topology.circle(pair.attacker):
            reason = (
                f"Only the models of {attacker} were attacked, and the neighbours of {target} get "
                "more of it. Remove participation.attacker to try them."
            )
            yield CoverageGap("participation", "outsider", reason)

    def _scope(self, pair: TargetPair) -> str:
        return f"{self._names[pair.target]} {pair.game}"


def _at_chance(trials: int) -> Ranking:
    return Ranking(np.tile(np.arange(trials), 2), np.arange(2 * trials) < trials)
