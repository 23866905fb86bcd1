"""The planted attacks on an arm's claims. One that beats a claim fails the audit."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedaudit.federation.guarantee import Guarantee, NoGuarantee, Relation
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.epsilon.claims import Challenge, compare, compare_curves, matching
from fedaudit.questions.epsilon.own_loop import LoopWatching
from fedaudit.questions.epsilon.plant import Plant
from fedaudit.questions.epsilon.planted_client import PlantedClient
from fedaudit.questions.epsilon.planted_gradients import PlantedGradients
from fedaudit.questions.epsilon.planted_records import PlantedRecords
from fedaudit.questions.epsilon.settings import EpsilonAuditSettings
from fedaudit.questions.game import Game, Judgement
from fedaudit.questions.guarantees import (
    accounts_at_server,
    accounts_before_sending,
    arm_guarantees,
)
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.participation.settings import ParticipationSettings
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Finding

_ROUNDS_ON_A_SIDE = 10_000
_MOST_PLANTED_VALUES = 2**26
_DEFAULT_TRIALS = (300, 1000)
"""The fewest are enough to find half the noise missing at ε = 4."""
_RELATIONS: tuple[Relation, ...] = ("replace", "zero-out", "add-or-remove")


class EpsilonGame(Game):
    """Tests each ε that an arm claims. It has no jobs where there is none."""

    def __init__(self, arm: Arm) -> None:
        asked = [name for name in QUESTIONS if getattr(arm.spec, name, None) is not None]
        is_wanted = asked or arm.spec.table(EpsilonAuditSettings)
        self._plants = [*_client_plants(arm), *_record_plants(arm)] if is_wanted else []
        self._asked = asked
        self._watching = LoopWatching(arm) if LoopWatching.is_needed(arm) else None

    def tuning(self) -> LoopWatching | None:
        return self._watching

    def jobs(self) -> Sequence[Job]:
        return [job for plant in self._plants for job in plant.jobs()]

    def summary(self) -> Sequence[str]:
        watching = ["If federation.train uses Opacus, watching the run will give its ε."]
        return [*map(_summary, self._plants), *(watching if self._watching else ())]

    def judge(self, outputs: Outputs) -> Judgement:
        challenges = [
            Challenge(plant.attack, plant.bound(outputs), plant.claim, plant.curve_check(outputs))
            for plant in self._plants
        ]
        judgement = compare(
            challenges, "epsilon-planted", "The claimed ε against a planted worst case"
        )
        judgement.extend(compare_curves(challenges))
        judgement.findings += map(self._finding, self._plants, challenges)
        return judgement

    def _finding(self, plant: Plant, challenge: Challenge) -> Finding:
        """Return a plant's finding, under the question that its claim is about if that is asked."""
        about = "participation" if plant.claim.unit == "client" else "membership"
        can_ask = (q for q in (about, *self._asked) if plant.observer in QUESTIONS[q].observers)
        fitting = list(can_ask) or ["membership"]
        return Finding(
            question=next((name for name in fitting if name in self._asked), fitting[0]),
            observer=plant.observer,
            attack=plant.attack,
            metrics=challenge.metrics,
            unit=plant.unit,
            covers=f"the noise and the coins, for {plant.description}",
            details=challenge.details,
        )


def _summary(plant: Plant) -> str:
    noise = "the stated noise at any ε, and " if plant.tests_curve else ""
    return (
        f"The ε for a {plant.claim.unit} is tested with {plant.description}, which can refute "
        f"{noise}a claim of up to {plant.ceiling():.2f}."
    )


def _client_plants(arm: Arm) -> Iterator[Plant]:
    spec, recipe = arm.spec, arm.recipe
    settings = spec.table(EpsilonAuditSettings)
    trials = settings.trials if settings else None
    if trials is None:
        is_the_topic = settings or spec.table(ParticipationSettings)
        affordable = _ROUNDS_ON_A_SIDE // spec.federation.rounds if is_the_topic else 0
        trials = int(np.clip(affordable, *_DEFAULT_TRIALS))
    claims = arm_guarantees(arm)
    if not trials or isinstance(claims, NoGuarantee):
        return
    for defense in arm.defenses:
        own = matching(defense.guarantees(recipe.setup), "client", _RELATIONS, "participant")
        # The arm's claim may be larger than the defence's own, as where a retraining counts too.
        if not own or not (claim := next((c for c in claims if _is_like(c, own)), None)):
            continue
        # A claim that rests on how the clients train is not about planted updates.
        if accounts_before_sending(defense, recipe.setup) and claim.relation != "add-or-remove":
            yield PlantedClient(recipe, claim, trials, spec.seed, is_local=True)
        elif accounts_at_server(defense) and spec.federation.has_server:
            yield PlantedClient(recipe, claim, trials, spec.seed)


def _is_like(claim: Guarantee, own: Guarantee) -> bool:
    is_same_kind = (claim.unit, claim.relation) == (own.unit, own.relation)
    return is_same_kind and claim.observers == own.observers and claim.epsilon >= own.epsilon


def _record_plants(arm: Arm) -> Iterator[Plant]:
    spec, recipe = arm.spec, arm.recipe
    asked = spec.table(EpsilonAuditSettings)
    settings = asked or EpsilonAuditSettings()
    claims = arm_guarantees(arm)
    # A claim about records is the sharper one, where a defence has both.
    claim = matching(claims, "record", ["add-or-remove"], "participant") or matching(
        claims, "group", ["add-or-remove"], "participant"
    )
    # The ε of an Opacus loop holds for the records that it was watched on, and not for plants.
    if not claim or not min(recipe.client_sizes) or arm.loop_guarantee:
        return
    if settings.gradients and recipe.defenses:
        yield PlantedGradients(recipe, claim, settings.gradients, spec.seed)
    room = _MOST_PLANTED_VALUES // math.prod(arm.dataset.input_shape)
    count = min(settings.records, room, *(recipe.client_groups or recipe.client_sizes))
    # These train the user's own model twice more.
    if count and (asked or spec.table(MembershipSettings)):
        yield PlantedRecords(recipe, claim, count, spec.seed)
