"""The federations of one membership game, and the jobs that attack them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

from fedaudit.attacks.attack import Attack, QueryAttack, RoundAttack
from fedaudit.federation.defense import Defense
from fedaudit.federation.view import FederationProtocol
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.jobs import FederationJob, QueryJob, SimulatedJob
from fedaudit.sources.positions import AttackAssignment, assign
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.scoring import ScoreJob
from fedaudit.support.seeding import derive_seed, stream

Role = Literal["target", "decoy", "reference"]


@dataclass(frozen=True, eq=False)
class Federations:
    """The simulated federations of a game. A subclass overrides `job` to take other rounds.

    Seeds and masks do not depend on the recipe, so arms differ by their defences alone.
    """

    recipe: Recipe
    candidate_set: CandidateSet
    seed: int
    repeats: int = 1
    reference_count: int = 0
    attacks: tuple[Attack, ...] = ()
    query_defenses: tuple[Defense, ...] = ()
    has_decoy: bool = False

    calibration_count: ClassVar[int] = 2
    """The references that fit the direction and thresholds of an attack that needs none."""

    @cached_property
    def protocol(self) -> FederationProtocol:
        return self.recipe.protocol(self.query_defenses)

    @cached_property
    def placed(self) -> tuple[AttackAssignment, ...]:
        """The attacks of all questions, each with the places from which it is run."""
        return assign(self.attacks, self.protocol, self.candidate_set.holders)

    @cached_property
    def assignments(self) -> tuple[AttackAssignment, ...]:
        """The assignments of the membership attacks."""
        return self.placed_for("membership")

    def placed_for(self, question: str) -> tuple[AttackAssignment, ...]:
        return tuple(own for own in self.placed if own.attack.question == question)

    @cached_property
    def targets(self) -> tuple[FederationJob, ...]:
        return tuple(self.job("target", index) for index in range(self.repeats))

    @cached_property
    def decoys(self) -> tuple[FederationJob, ...]:
        """The federations that train like a target on another mask, and so know nothing of it."""
        return (self.job("decoy", 0),) if self.has_decoy else ()

    @cached_property
    def references(self) -> tuple[FederationJob, ...]:
        return tuple(self.job("reference", index) for index in range(self.reference_count))

    def score_job(
        self, assignment: AttackAssignment, calibrated_on: "Federations | None" = None
    ) -> ScoreJob:
        """Return the job that scores the targets and the decoy, by `calibrated_on`'s references."""
        source = calibrated_on or self
        references = source.references
        if assignment.attack.threshold is not None:
            references = ()
        elif not assignment.attack.min_references:
            references = references[: source.calibration_count]
        decoys = self if self.has_decoy else source
        return ScoreJob(
            assignment,
            (*self.signals(assignment, self.targets), *decoys.signals(assignment, decoys.decoys)),
            source.signals(assignment, references),
        )

    def signals(
        self, assignment: AttackAssignment, jobs: tuple[FederationJob, ...]
    ) -> tuple[FederationJob | QueryJob, ...]:
        """Return the jobs whose outputs hold an attack's signals on these federations."""
        if isinstance(assignment.attack, RoundAttack):
            return jobs
        return tuple(
            QueryJob(job, self.query_defenses, self.asked_with(assignment)) for job in jobs
        )

    def asked_with(self, assignment: AttackAssignment) -> tuple[AttackAssignment, ...]:
        """Return the attacks that share a job of queries.

        Another arm's attacks may ask from other positions.
        """
        fellows = self.placed_for(assignment.attack.question)
        own = tuple(own for own in fellows if isinstance(own.attack, QueryAttack))
        return own if assignment in own else (assignment,)

    def job(self, role: Role, index: int) -> FederationJob:
        is_reference = role == "reference"
        # Each candidate is in exactly one reference of a pair.
        rng = stream(self.seed, role, "coins", index // (1 + is_reference))
        mask = self.candidate_set.draw_mask(rng)
        return SimulatedJob(
            self.recipe,
            self.candidate_set,
            ~mask if is_reference and index % 2 else mask,
            derive_seed(self.seed, role, index),
            tuple(self._watching(role, index)),
            keeps_log=role == "target",
            # An observer may know who was sampled when, and would train its references alike.
            sampling_seed=derive_seed(self.seed, "schedule"),
        )

    def _watching(self, role: Role, index: int) -> Iterator[AttackAssignment]:
        """Yield the attacks that follow the rounds of one federation."""
        for own in self.placed:
            if not isinstance(attack := own.attack, RoundAttack):
                continue
            calibrates = index < self.calibration_count and attack.threshold is None
            if role == "decoy" and (brief := attack.on_decoy()):
                yield replace(own, attack=brief)
            elif role == "target" or (
                role == "reference" and (attack.min_references or calibrates)
            ):
                yield own
