"""Did this client take part? The plan of the game, and the judgement of its trials."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedaudit.attacks.attack import Attack, QueryAttack, RoundAttack, place_of
from fedaudit.attacks.participation.registry import ATTACKS
from fedaudit.data.naming import listing, plural
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.epsilon.claims import Challenge, compare
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.questions.own_attacks import with_own_attacks
from fedaudit.questions.participation.assignment import ClientAssignment
from fedaudit.questions.participation.bounds import challenge, relations
from fedaudit.questions.participation.controls import PositiveControl, decoy_control
from fedaudit.questions.participation.exhibits import game_table, loss_gap_table
from fedaudit.questions.participation.pairs import TargetPair, target_pairs
from fedaudit.questions.participation.sample import Played, Sample
from fedaudit.questions.participation.settings import ParticipationSettings
from fedaudit.questions.participation.trials import ParticipationTrials
from fedaudit.questions.results import Finding, RocCurve
from fedaudit.stats.ranking import Ranking
from fedaudit.support.errors import Fault, raise_faults
from fedaudit.support.estimate import growth_to_settle


class ParticipationGame(Game):
    def __init__(self, arm: Arm, settings: ParticipationSettings) -> None:
        self._attacks = _attacks_of(arm, settings)
        self._arm, self._settings, self._names = arm, settings, arm.client_names
        self._assignment = ClientAssignment(arm.dataset, arm.spec.federation, arm.partition)
        self._pairs = target_pairs(settings, arm.partition, arm.recipe.topology, self._assignment)
        pattern = ParticipationTrials(
            arm.recipe,
            arm.query_defenses,
            arm.partition,
            tuple(self._pairs),
            settings.shadow_fraction,
            arm.spec.seed,
            self._attacks,
        )
        self._sample = Sample(pattern, settings.trials, settings.calibration)
        self._control = PositiveControl(arm.dataset, arm.model.task, arm.spec.seed)

    def jobs(self) -> Sequence[Job]:
        return self._sample.jobs() + self._control.jobs()

    def summary(self) -> Sequence[str]:
        auc = _at_chance(self._settings.trials).auc()
        return [
            f"Participation: {listing([self._scope(pair) for pair in self._pairs])}; "
            f"{plural(self._settings.trials, 'trial')} with the target and as many without, "
            f"{self._settings.calibration:,} more for calibration, "
            f"{plural(len(self._attacks), 'attack')}. "
            f"An AUC near 0.5 will be known to ±{(auc.high or 1) - 0.5:.3f}."
        ]

    def flags(self) -> Sequence[Flag]:
        flags = [flag for pair in self._pairs for flag in self._unseen_views(pair)]
        trials = self._settings.trials
        if limit := self._arm.limits("participation").get("auc"):
            growth = growth_to_settle(_at_chance(trials).auc(), limit) or 1
            if growth > 1:
                reason = (
                    f"{plural(trials, 'trial')} are too few for an AUC to be shown within "
                    f"{limit:g}, so participation cannot pass without a proof. An AUC of exactly "
                    f"0.5 takes about {math.ceil(trials * growth):,}: set participation.trials to "
                    "twice that."
                )
                flags.append(Flag("sample-size", reason, "participation"))
        return flags

    def warnings(self) -> Sequence[str]:
        warnings = []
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
        challenges = {p: challenge(self._arm, p, len(games)) for p in games if p.ranking}
        judgement = Judgement(
            controls=[decoy_control(games), self._control.judge(outputs)],
            exhibits=[game_table(self._pairs, self._names), loss_gap_table(games, self._names)],
            relations=[("participation", relations(self._arm, pair)) for pair in self._pairs],
        )
        for played in games:
            judgement.extend(self._judge_attack(played, challenges.get(played)))
        title = "The claimed ε against the participation attacks"
        judgement.extend(compare(list(challenges.values()), "epsilon-participation", title))
        return judgement

    def _judge_attack(self, played: Played, bound: Challenge | None) -> Judgement:
        name, observer, trials = played.attack.name, played.observer, self._settings.trials
        target, ranking = self._names[played.pair.target], played.ranking
        if played.unreadable == 2 * trials or ranking is None or bound is None:
            reason = "it had no numbers to read, as after divergence"
            about = {"target": target, "unit": "trial"}
            return Judgement.skipped("participation", observer, name, reason, **about)
        fpr, tpr = ranking.curve()
        drawn = "" if self._assignment.real_sites else " and the draw of the clients' records"
        finding = Finding(
            question="participation",
            observer=observer,
            attack=name,
            target=target,
            metrics={"auc": ranking.auc(), **bound.metrics},
            unit="trial",
            covers=f"the training{drawn}, in the game {played.pair.game}",
            members=trials,
            non_members=trials,
            roc=RocCurve(fpr=fpr.tolist(), tpr=tpr.tolist()),
            details=bound.details,
        )
        judgement = Judgement.of(finding, {"auc": ranking.auc}, trials, self._scope(played.pair))
        if played.unreadable:
            reason = (
                f"Training diverged in {played.unreadable:,} of {2 * trials:,} federations, where "
                f"{name} had no numbers to read."
            )
            judgement.flags.append(Flag("training-converged", reason, "participation", observer))
        return judgement

    def _unseen_views(self, pair: TargetPair) -> Iterator[Flag]:
        if self._arm.protocol.has_server:
            return
        target, attacker = self._names[pair.target], self._names[pair.attacker]
        if not pair.stand_in:
            reason = (
                f"Without a server, the neighbours of {target} see at once that it was removed. "
                "Only a game against a stand-in can pass."
            )
            yield Flag("site-not-given-away", reason, "participation", "participant")
        if pair.target not in self._arm.protocol.updates_shown("participant", pair.attacker):
            reason = (
                f"Only the models of {attacker} were attacked, and the neighbours of {target} get "
                "more of it. Remove participation.attacker to try them."
            )
            yield Flag("best-placed-attacker", reason, "participation")

    def _scope(self, pair: TargetPair) -> str:
        return f"{self._names[pair.target]} {pair.game}"


def _attacks_of(arm: Arm, settings: ParticipationSettings) -> tuple[Attack, ...]:
    kinds: tuple[type[Attack], ...] = (QueryAttack, RoundAttack)
    extra, base = settings.extra_attacks, arm.spec.base
    attacks = with_own_attacks("participation", ATTACKS, extra, base, kinds)
    raise_faults(
        Fault(
            place_of(attack),
            f"'{attack.name}' needs the server's view, and the server knows who took part",
            'Let it read the global models, with needs = "global-models"',
        )
        for attack in attacks
        if attack.observer_in(arm.protocol) == "server"
    )
    return attacks


def _at_chance(trials: int) -> Ranking:
    return Ranking(np.tile(np.arange(trials), 2), np.arange(2 * trials) < trials)
