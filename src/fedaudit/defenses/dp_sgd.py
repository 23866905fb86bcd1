"""Differential privacy for a patient or a record, in each client's training (Abadi et al. 2016)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from fedaudit.defenses.dp.accounted import NO_NOISE, AccountedDefense, delta_caveats
from fedaudit.federation.defense import Setup
from fedaudit.federation.guarantee import (
    BEYOND_SERVER,
    HONEST,
    OBSERVERS,
    Guarantee,
    NoGuarantee,
    Observer,
    Relation,
    Unit,
)
from fedaudit.federation.training import LocalTraining
from fedaudit.privacy.accounting import Releases, guarantee_of
from fedaudit.privacy.plan import PrivateSettings, SitePlan
from fedaudit.privacy.simulated import SimulatedTrainer, model_faults
from fedaudit.support.errors import Fault, collect_into

_ASSUMPTIONS = (
    "Each client keeps its noise and its choice of batches secret.",
    "A client's sampling rate, steps and weight come from its planned size, which is public.",
    "Where clients differ in ε, this is the largest.",
)
_SENDS = "A client holds more than one unit: one that holds none sends nothing."
_SHARING = (
    "The server opens only sums of {fewest} or more clients, each with its planned weight, and "
    "{honest} of these add their noise and keep it secret."
)
_ROUNDING = "Secure aggregation's clipping and rounding are too slight to change a sum's noise."


class DPSGD(PrivateSettings, AccountedDefense):
    """Each client draws Poisson batches of units, clips each unit's gradient, and adds noise.

    A target `epsilon` is for adding or removing one unit at one site: a group where the data has
    groups, and otherwise a record with its exact copies.
    """

    name: ClassVar[str] = "dp-sgd"

    def faults(self, setup: Setup) -> list[Fault]:
        faults = [replace(fault, place="") for fault in model_faults(setup.model)]
        if self.unit == "group" and not setup.has_groups:
            faults.append(Fault("unit", "the data has no groups", "Set data.group, or remove it"))
        faults += self.sharing_faults(setup.federation, len(setup.client_sizes))
        with collect_into(faults):
            self.plans(setup)
        return faults

    def plans(self, setup: Setup) -> tuple[SitePlan, ...]:
        """Return each client's plan."""
        is_grouped = self.clipped_unit(setup.has_groups) == "group"
        counts = (is_grouped and setup.client_groups) or setup.client_sizes
        return tuple(self.plan(setup.federation, len(counts), count) for count in counts)

    def over_runs(self, setup: Setup, runs: int) -> Sequence[Guarantee] | NoGuarantee:
        federation, plans = setup.federation, set(self.plans(setup))
        if federation.class_weights == "balanced":
            return NoGuarantee(
                "Balanced class weights are counted on the records, so one record changes the "
                "gradient of every other; give the weights as a list."
            )
        for fault in self.sharing_faults(federation, len(setup.client_sizes)):
            return NoGuarantee(f"The noise cannot be shared: {fault.cause}.")
        steps = {(runs * federation.rounds * p.steps, p.rate, p.noise_multiplier) for p in plans}
        claims = [
            guarantee_of(
                [
                    (Releases(count, rate, relation == "replace", together), z * math.sqrt(sites))
                    for count, rate, z in steps
                ],
                self.delta,
                unit,
                relation,
                observers,
                (*_ASSUMPTIONS, *assumptions),
            )
            for observers, sites, assumptions in self._observers(setup, next(iter(plans)))
            for unit, relation, together in self._neighbours(setup)
        ]
        return claims if math.isfinite(claims[0].epsilon) else NO_NOISE

    def caveats(self, setup: Setup) -> Sequence[str]:
        unit, plans = self.clipped_unit(setup.has_groups), self.plans(setup)
        caveats = list(delta_caveats(self.delta, sum(plan.size for plan in plans), unit))
        if unit == "record" and (setup.largest_group or 1) > 1:
            caveats.append(
                f"dp-sgd protects single records, and a group has up to {setup.largest_group:,}: "
                "for a whole group, only the larger ε stated for the group holds."
            )
        if setup.federation.precision != "float32":
            caveats.append("dp-sgd trains in float32, whatever federation.precision says.")
        return caveats

    def in_training(self, training: LocalTraining, setup: Setup) -> LocalTraining:
        plans = self.plans(setup)
        return replace(
            training,
            procedure=SimulatedTrainer(plans, self.clipped_unit(setup.has_groups)),
            planned_counts=tuple(plan.size for plan in plans),
            fewest_senders=plans[0].fewest_sites,
        )

    def _neighbours(self, setup: Setup) -> list[tuple[Unit, Relation, int]]:
        """Return each change that gets an ε: its unit, its kind and the clipped units in it."""
        unit = self.clipped_unit(setup.has_groups)
        changes: list[tuple[Unit, Relation, int]] = [(unit, "add-or-remove", 1)]
        if unit == "record" and setup.largest_group:
            changes.append(("group", "add-or-remove", setup.largest_group))
        return [*changes, (unit, "replace", 1)]

    def _observers(
        self, setup: Setup, plan: SitePlan
    ) -> list[tuple[tuple[Observer, ...], int, tuple[str, ...]]]:
        """Return sets of observers, how many sites' noise each faces, and what that assumes."""
        if plan.honest_sites == 1:
            return [(OBSERVERS if setup.federation.has_server else BEYOND_SERVER, 1, (_SENDS,))]
        apart: tuple[Observer, ...] = ("outsider", "server")
        apart = apart[:1] if setup.federation.colluders else apart
        shared = [
            (who, sites, (_SHARING.format(fewest=plan.fewest_sites, honest=sites), _ROUNDING))
            for who, sites in ((HONEST, plan.honest_sites), (apart, plan.fewest_sites))
        ]
        return [*shared, (("malicious-server",), 1, ())]
