"""The membership game of one arm."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedaudit.attacks.membership.attack import MembershipAttack, QueryAttack, RoundAttack
from fedaudit.attacks.membership.registry import ATTACKS
from fedaudit.data.naming import listing, plural
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import CoverageGap, Judgement
from fedaudit.questions.membership.candidates import CandidateSet
from fedaudit.questions.membership.controls import PositiveControl, negative_control
from fedaudit.questions.membership.federations import Federations
from fedaudit.questions.membership.findings import Scored, Truth, judge_attack, skipped
from fedaudit.questions.membership.positions import AttackAssignment
from fedaudit.questions.membership.scoring import ScoreJob
from fedaudit.questions.membership.settings import FEWEST_UNITS, MembershipSettings
from fedaudit.questions.membership.summary import plan_warnings, summary
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults, suggest
from fedaudit.support.seeding import stream
from fedaudit.support.usercode import UserCode, is_code_reference, load_subclass

PAPER_ATTACKS = ("shadow-classifier", "confidence", "entropy", "modified-entropy")
"""Those of the AugMixCloak paper, whose attacker does not know of the defence."""


def federations_of(arm: Arm) -> Federations:
    """The arm's federations. Without the membership question, every record is trained on."""
    spec, settings = arm.spec, arm.spec.membership
    count = 0 if settings is None else settings.candidates
    candidate_set = CandidateSet.draw(
        arm.dataset, arm.partition, count, stream(spec.seed, "candidates")
    )
    plain = Federations(
        arm.recipe, candidate_set, spec.seed, spec.repeats, 0, (), arm.query_defenses
    )
    if settings is None:
        return plain
    attacks = tuple(a for a in attacks_of(settings, spec.base) if a.name not in settings.skip)
    _require_candidates(arm, settings, candidate_set)
    return replace(
        plain, reference_count=settings.reference_models, attacks=attacks, has_decoy=True
    )


class MembershipGame:
    def __init__(self, arm: Arm, settings: MembershipSettings) -> None:
        self._arm, self._settings = arm, settings
        self._federations = own = federations_of(arm)
        self._scores = [(watch, own.score_job(watch)) for watch in self._runnable(own)]
        self._scores += self._bypassing_query_defenses()
        undefended = replace(own, recipe=replace(own.recipe, defenses=()), query_defenses=())
        self._unaware = {
            watch: own.score_job(watch, undefended)
            for watch in self._runnable(own)
            if arm.defenses and watch.attack.name in PAPER_ATTACKS
        }
        self._positive = PositiveControl(
            arm.dataset, arm.spec.federation.topology, arm.spec.seed, settings.skip
        )

    def jobs(self) -> Sequence[Job]:
        return [*(job for _, job in self._scores), *self._unaware.values(), *self._positive.jobs()]

    def summary(self) -> Sequence[str]:
        return summary(self._arm, self._federations)

    def warnings(self) -> Sequence[str]:
        return plan_warnings(self._arm, self._federations)

    def judge(self, outputs: Outputs) -> Judgement:
        judgement = Judgement(controls=[self._positive.judge(outputs)])
        if self._scores:
            judgement.extend(self._judge_attacks(outputs))
        for part in self._skipped():
            judgement.extend(part)
        return judgement

    def _judge_attacks(self, outputs: Outputs) -> Judgement:
        scored = [(watch, outputs[job]) for watch, job in self._scores]
        heard = scored[0][1]["heard"][: self._federations.repeats]
        candidate_set, arm = self._federations.candidate_set, self._arm
        truth = Truth(
            coins=self._federations.coins,
            # A client whose every coin said "out" is silent too, and that is a leak to judge.
            judged=(heard | self._emptied())[:, candidate_set.holders],
            labels=candidate_set.labels,
            holders=candidate_set.holders,
            units=candidate_set.units,
            has_groups=arm.dataset.groups is not None,
            client_names=arm.partition.names,
            class_names=arm.dataset.class_names,
        )
        judgement = Judgement(controls=[negative_control(scored, truth)])
        for watch, results in scored:
            unaware = {}
            if job := self._unaware.get(watch):
                rows = slice(len(truth.coins))
                unaware["f1_unaware"] = Scored.of(watch, outputs[job], truth, rows).f1(truth)
            judgement.extend(judge_attack(self._as_weakest(watch), results, truth, unaware))
        for reason in _unjudged(truth):
            judgement.warnings.append(reason)
            judgement.gaps.append(CoverageGap("membership", "outsider", reason))
        if any(results["left_out"] for _, results in scored):
            reason = "Training diverged in a federation that the attacks rely on."
            judgement.gaps.append(CoverageGap("membership", "outsider", reason))
        return judgement

    def _as_weakest(self, watch: AttackAssignment) -> AttackAssignment:
        """The server's attacks are a participant's, if it can work out another client's model."""
        federation, clients = self._arm.spec.federation, len(self._arm.partition.names)
        is_exposed = clients == 2 or (clients > 1 and federation.clients_per_round(clients) <= 1)
        is_hidden = any(defense.changes_aggregation for defense in self._arm.defenses)
        if watch.observer == "server" and is_exposed and not is_hidden:
            return replace(watch, observer="participant")
        return watch

    def _emptied(self) -> list[list[bool]]:
        return [[not len(own) for own in job.clients] for job in self._federations.targets]

    def _runnable(self, federations: Federations) -> list[AttackAssignment]:
        count = federations.reference_count
        return [watch for watch in federations.watches if watch.attack.min_references <= count]

    def _bypassing_query_defenses(self) -> list[tuple[AttackAssignment, ScoreJob]]:
        """Whoever holds the weights runs the outsider's attacks on them, undefended."""
        if not self._federations.query_defenses:
            return []
        bare = replace(self._federations, query_defenses=())
        return [
            (replace(watch, observer="participant"), bare.score_job(watch))
            for watch in self._runnable(bare)
            if watch.observer == "outsider"
        ]

    def _skipped(self) -> Iterator[Judgement]:
        wanted = replace(self._federations, attacks=attacks_of(self._settings, self._arm.spec.base))
        for watch in map(self._as_weakest, wanted.watches):
            attack = watch.attack
            if attack.name in self._settings.skip:
                yield skipped(attack.name, watch.observer, "membership.skip names it")
            elif attack.min_references > wanted.reference_count:
                reason = f"it needs {plural(attack.min_references, 'reference model')}"
                yield skipped(attack.name, watch.observer, reason)


def _unjudged(truth: Truth) -> Iterator[str]:
    names = np.array(truth.client_names)
    holding, judged = set(truth.holders), set(truth.holders[truth.judged.any(axis=0)])
    if bare := sorted(set(range(len(names))) - holding):
        yield (
            f"No candidate belongs to {listing(names[bare].tolist())}, whose risk is thus unknown. "
            "Raise membership.candidates."
        )
    if unheard := sorted(holding - judged):
        yield (
            f"No round sampled {listing(names[unheard].tolist())}, whose risk is thus unknown. "
            "Raise federation.rounds or client_fraction, or try another seed."
        )


def attacks_of(settings: MembershipSettings, base: Path) -> tuple[MembershipAttack, ...]:
    """The built-in attacks and the user's own, skipped ones included."""
    faults: list[Fault] = []
    attacks = {attack.name: attack for attack in ATTACKS}
    for index, reference in enumerate(settings.extra_attacks):
        with collect_into(faults):
            attack = _own_attack(reference, base, f"membership.extra_attacks[{index}]")
            if attacks.setdefault(attack.name, attack) is not attack or attack.name == "answers":
                cause = f"the name '{attack.name}' is taken"
                raise InputError.at(f"membership.extra_attacks[{index}]", cause, "Choose another")
    faults += [
        Fault("membership.skip", f"there is no attack '{name}'", suggest(name, attacks))
        for name in settings.skip
        if name not in attacks
    ]
    raise_faults(faults)
    return tuple(attacks.values())


def _own_attack(reference: str, base: Path, place: str) -> MembershipAttack:
    if not is_code_reference(reference):
        raise InputError.at(place, f"'{reference}' names no Python file", "Write file.py:name")
    bases: tuple[type[MembershipAttack], ...] = (QueryAttack, RoundAttack)
    attack = load_subclass(UserCode.read(reference, base, place), *bases)()
    allowed = ("outsider",) if isinstance(attack, QueryAttack) else ("participant", "server")
    if attack.observer not in allowed:
        cause = f"the observer of '{attack.name}' is '{attack.observer}'"
        raise InputError.at(place, cause, suggest(str(attack.observer), allowed))
    return attack


def _require_candidates(
    arm: Arm, settings: MembershipSettings, candidate_set: CandidateSet
) -> None:
    held = sum(arm.recipe.client_sizes)
    if settings.candidates is not None and settings.candidates > held:
        raise InputError.at(
            "membership.candidates",
            f"it is {settings.candidates:,}, and the clients hold {plural(held, 'record')}",
            "Lower it or remove it, or give the clients more records",
        )
    if candidate_set.unit_count < FEWEST_UNITS:
        unit = "record" if arm.dataset.groups is None else "group"
        raise InputError.at(
            "membership.candidates",
            f"{plural(candidate_set.unit_count, unit)} are too few to toss coins for",
            f"Use at least {FEWEST_UNITS}: raise it, give the clients more, or audit more data",
        )
