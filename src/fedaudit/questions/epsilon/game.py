"""The planted attacks on an arm's claims. A bound above a claim fails the audit."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedaudit.federation.guarantee import Guarantee
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.epsilon.claims import Challenge, compare, matching
from fedaudit.questions.epsilon.planted_client import PlantedClient
from fedaudit.questions.epsilon.planted_records import PlantedRecords
from fedaudit.questions.epsilon.settings import EpsilonAuditSettings
from fedaudit.questions.game import Game, Judgement
from fedaudit.questions.guarantees import accounts_at_server, arm_guarantees
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.participation.settings import ParticipationSettings
from fedaudit.questions.results import Finding

_ROUNDS_ON_A_SIDE = 10_000
_MOST_PLANTED_VALUES = 2**26
_DEFAULT_TRIALS = (100, 1000)

Plant = PlantedClient | PlantedRecords


class EpsilonGame(Game):
    """It has no jobs in an arm that claims no ε."""

    def __init__(self, arm: Arm) -> None:
        self._plants = list(_plants(arm))

    def jobs(self) -> Sequence[Job]:
        return [job for plant in self._plants for job in plant.jobs()]

    def summary(self) -> Sequence[str]:
        return [
            f"The ε for a {plant.claim.unit} is tested with {plant.description}, which can refute "
            f"a claim of up to {plant.ceiling():.2f}."
            for plant in self._plants
        ]

    def judge(self, outputs: Outputs) -> Judgement:
        challenges = [Challenge(p.attack, p.bound(outputs), p.claim) for p in self._plants]
        judgement = compare(
            challenges, "epsilon-planted", "The claimed ε against a planted worst case"
        )
        judgement.findings += map(_finding, self._plants, challenges)
        return judgement


def _plants(arm: Arm) -> Iterator[Plant]:
    spec, claims = arm.spec, arm_guarantees(arm)
    asked = spec.table(EpsilonAuditSettings)
    settings = asked or EpsilonAuditSettings()
    claim = matching(claims, "client", ("replace", "zero-out", "add-or-remove"), "participant")
    trials = settings.trials
    if trials is None:
        trials = int(np.clip(_ROUNDS_ON_A_SIDE // spec.federation.rounds, *_DEFAULT_TRIALS))
    if (
        claim
        and trials
        and (asked or spec.table(ParticipationSettings))
        and _is_servers(claim, arm)
    ):
        yield PlantedClient(arm.recipe, claim, trials, spec.seed)
    claim = matching(claims, "record", ["add-or-remove"], "participant")
    room = _MOST_PLANTED_VALUES // math.prod(arm.dataset.input_shape)
    count = min(settings.records, room, *arm.recipe.client_sizes)
    if claim and count and (asked or spec.table(MembershipSettings)):
        yield PlantedRecords(arm.recipe, claim, count, spec.seed)


def _is_servers(claim: Guarantee, arm: Arm) -> bool:
    """A claim that rests on the clients' own training is not about planted updates."""
    return arm.spec.federation.has_server and all(
        accounts_at_server(defense)
        for defense in arm.defenses
        if matching(defense.guarantees(arm.recipe.setup), "client", [claim.relation], "participant")
    )


def _finding(plant: Plant, challenge: Challenge) -> Finding:
    is_client = isinstance(plant, PlantedClient)
    return Finding(
        question="participation" if is_client else "membership",
        observer="participant" if is_client else plant.claim.observers[-1],
        attack=plant.attack,
        metrics=challenge.metrics,
        unit="trial" if is_client else "record",
        covers=f"the noise and the coins, for {plant.description}",
        details=challenge.details,
    )
