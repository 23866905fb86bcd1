"""Record-level differential privacy in each client's training (Abadi et al. 2016)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from fedaudit.defenses.dp.accounted import NO_NOISE, AccountedDefense, delta_caveats
from fedaudit.federation.defense import Setup
from fedaudit.federation.guarantee import (
    BEYOND_SERVER,
    HONEST,
    Guarantee,
    NoGuarantee,
    Relation,
    Unit,
)
from fedaudit.federation.training import LocalTraining
from fedaudit.privacy.accounting import Releases, guarantee_of
from fedaudit.support.errors import Fault

_ASSUMPTIONS = (
    "Each client keeps its noise and its choice of batches secret.",
    "A client's sampling rate, steps and weight come from its planned size, which is public.",
    "A record is held by one client, which holds others too: one with none sends nothing.",
    "Where clients differ in ε, this is the largest.",
)


class DPSGD(AccountedDefense):
    """Each client draws Poisson batches, clips each record's gradient, and adds noise to the sum.

    A target `epsilon` is for adding or removing one record, and each client gets its own noise.
    """

    name: ClassVar[str] = "dp-sgd"

    def faults(self, setup: Setup) -> list[Fault]:
        from fedaudit.defenses.dp.model_check import model_faults

        return model_faults(setup.model) + self._unreachable(set(_releases(setup)))

    def over_runs(self, setup: Setup, runs: int) -> Sequence[Guarantee] | NoGuarantee:
        if setup.federation.class_weights == "balanced":
            return NoGuarantee(
                "Balanced class weights are counted on the records, so one record changes the "
                "gradient of every other; give the weights as a list."
            )
        observers = HONEST if setup.federation.has_server else BEYOND_SERVER
        plans = set(_releases(setup))

        def claim(unit: Unit, relation: Relation, together: int = 1) -> Guarantee:
            replaced = relation == "replace"
            mechanisms = [
                (Releases(runs * plan.steps, plan.rate, replaced, together), self.noise(plan))
                for plan in plans
            ]
            return guarantee_of(mechanisms, self.delta, unit, relation, observers, _ASSUMPTIONS)

        claims = [claim("record", "add-or-remove"), claim("record", "replace")]
        if setup.largest_group:
            claims.insert(1, claim("group", "add-or-remove", setup.largest_group))
        return claims if math.isfinite(claims[0].epsilon) else NO_NOISE

    def caveats(self, setup: Setup) -> Sequence[str]:
        caveats = list(delta_caveats(self.delta, sum(setup.client_sizes), "record"))
        if (setup.largest_group or 1) > 1:
            caveats.append(
                f"dp-sgd protects single records, and a group has up to {setup.largest_group:,}: "
                "for a whole group, only the larger ε stated for the group holds."
            )
        if setup.federation.precision != "float32":
            caveats.append("dp-sgd trains in float32, whatever federation.precision says.")
        return caveats

    def in_training(self, training: LocalTraining, setup: Setup) -> LocalTraining:
        from fedaudit.defenses.dp.private_training import ClientPlan, PrivateTrainer

        plans = tuple(
            ClientPlan(
                steps=releases.steps // setup.federation.rounds,
                rate=releases.rate,
                expected_batch=releases.rate * size,
                noise_multiplier=self.noise(releases),
            )
            for size, releases in zip(setup.client_sizes, _releases(setup), strict=True)
        )
        return replace(training, procedure=PrivateTrainer(self.clip_norm, plans), hides_count=True)


def _releases(setup: Setup) -> list[Releases]:
    """Each client's steps over the whole run, at Opacus's rate of one over the batches an epoch.

    Every round counts, since a server knows which clients it sampled.
    """
    federation = setup.federation
    epochs = federation.rounds * federation.local_epochs
    batches = (math.ceil(size / federation.batch_size) for size in setup.client_sizes)
    return [Releases(epochs * count, 1 / count) for count in batches]
