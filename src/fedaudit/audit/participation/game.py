"""Did this client take part? The plan of the game, and the judgement of its trials."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedaudit.attacks.participation.registry import ATTACKS
from fedaudit.audit.arm import Arm
from fedaudit.audit.epsilon.claims import Challenge, compare
from fedaudit.audit.game import Gap, Gauge, Judgement
from fedaudit.audit.job import Job, Outputs
from fedaudit.audit.participation.bounds import challenge
from fedaudit.audit.participation.controls import PositiveControl, negative_control
from fedaudit.audit.participation.exhibits import game_table, loss_gap_table
from fedaudit.audit.participation.roster import Roster
from fedaudit.audit.participation.sample import Played, Sample
from fedaudit.audit.participation.seats import Seat, seats_of
from fedaudit.audit.participation.trials import Trials
from fedaudit.audit.results import Finding, RocCurve
from fedaudit.data.naming import listing, plural
from fedaudit.stats.estimate import growth_to_settle
from fedaudit.stats.ranking import Ranking


class ParticipationGame:
    def __init__(self, arm: Arm) -> None:
        settings = arm.spec.participation
        assert settings is not None
        self._arm, self._settings, self._names = arm, settings, arm.partition.names
        self._roster = Roster(arm.dataset, arm.spec.federation, arm.partition)
        self._seats = seats_of(settings, arm.partition, arm.recipe.topology, self._roster)
        pattern = Trials(
            arm.recipe,
            arm.query_defenses,
            arm.partition,
            tuple(self._seats),
            settings.shadow_fraction,
            arm.spec.seed,
        )
        self._sample = Sample(pattern, settings.trials, settings.calibration)
        self._control = PositiveControl(arm.dataset, arm.spec.seed)

    def jobs(self) -> Sequence[Job]:
        return self._sample.jobs() + self._control.jobs()

    def outlook(self) -> Sequence[str]:
        auc = _at_chance(self._settings.trials).auc()
        return [
            f"Participation: {listing([self._scope(seat) for seat in self._seats])}; "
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
        removed = [self._names[seat.target] for seat in self._seats if not seat.stand_in]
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
            gaps=[gap for seat in self._seats for gap in self._gaps(seat)],
            exhibits=[game_table(self._seats, self._names), loss_gap_table(games, self._names)],
        )
        for played, bound in zip(games, challenges, strict=True):
            judgement.extend(self._judge_attack(played, bound))
        title = "The claimed ε against the participation attacks"
        judgement.extend(compare(challenges, "epsilon-participation", title))
        return judgement

    def _judge_attack(self, played: Played, bound: Challenge) -> Judgement:
        attack, seat, trials = played.attack, played.seat, self._settings.trials
        finding = Finding(
            question="participation",
            observer=attack.observer,
            attack=attack.name,
            target=self._names[seat.target],
            unit="trial",
        )
        judgement = Judgement()
        if played.unreadable:
            reason = (
                f"Training diverged in {played.unreadable:,} of {2 * trials:,} federations, where "
                f"{attack.name} had no numbers to read."
            )
            judgement.gaps.append(Gap("participation", attack.observer, reason))
            if played.unreadable == 2 * trials:
                judgement.findings.append(finding.model_copy(update={"skipped": reason}))
                return judgement
        fpr, tpr = played.ranking.curve()
        drawn = "" if self._roster.real_sites else " and the draw of the clients' records"
        figures = {
            "metrics": {"auc": played.ranking.auc(), **bound.metrics},
            "covers": f"the training{drawn}, in the game {seat.game}",
            "members": trials,
            "non_members": trials,
            "roc": RocCurve(fpr=fpr.tolist(), tpr=tpr.tolist()),
            "details": bound.details,
        }
        judgement.findings.append(finding.model_copy(update=figures))
        auc, scope = played.ranking.auc, self._scope(seat)
        judgement.gauges.append(
            Gauge(
                "participation", attack.observer, attack.name, "auc", auc, trials, "trials", scope
            )
        )
        return judgement

    def _gaps(self, seat: Seat) -> Iterator[Gap]:
        topology = self._arm.recipe.topology
        if topology.has_server:
            return
        target, attacker = self._names[seat.target], self._names[seat.attacker]
        if not seat.stand_in:
            reason = (
                f"Without a server, the neighbours of {target} see at once that it was removed. "
                "Only a game against a stand-in can pass."
            )
            yield Gap("participation", "participant", reason)
        if seat.target not in topology.circle(seat.attacker):
            reason = (
                f"Only the models of {attacker} were attacked, and the neighbours of {target} get "
                "more of it. Remove participation.attacker to try them."
            )
            yield Gap("participation", "outsider", reason)

    def _scope(self, seat: Seat) -> str:
        return f"{self._names[seat.target]} {seat.game}"


def _at_chance(trials: int) -> Ranking:
    return Ranking(np.tile(np.arange(trials), 2), np.arange(2 * trials) < trials)
