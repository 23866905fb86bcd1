"""The federations of one membership game, and the jobs that attack them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedaudit.attacks.membership.attack import MembershipAttack, QueryAttack, RoundAttack
from fedaudit.attacks.membership.views import Situation
from fedaudit.federation.defense import Defense
from fedaudit.questions.membership.candidates import CandidateSet
from fedaudit.questions.membership.positions import AttackAssignment, watches
from fedaudit.questions.membership.query_job import QueryJob
from fedaudit.questions.membership.scoring import ScoreJob
from fedaudit.questions.membership.training_job import TrainingJob
from fedaudit.questions.recipe import Recipe
from fedaudit.support.arrays import Bools
from fedaudit.support.seeding import derive_seed, stream

_CALIBRATION_PAIR = 2


@dataclass(frozen=True, eq=False)
class Federations:
    """Seeds and coins do not depend on the recipe, so arms differ by their defences alone."""

    recipe: Recipe
    candidate_set: CandidateSet
    seed: int
    repeats: int = 1
    reference_count: int = 0
    attacks: tuple[MembershipAttack, ...] = ()
    query_defenses: tuple[Defense, ...] = ()
    has_decoy: bool = False

    @cached_property
    def watches(self) -> tuple[AttackAssignment, ...]:
        situation = Situation(self.recipe.federation.has_server, self.query_defenses)
        return watches(self.attacks, situation, self.recipe.topology, self.candidate_set.holders)

    @cached_property
    def targets(self) -> tuple[TrainingJob, ...]:
        return tuple(self._training("target", index) for index in range(self.repeats))

    @cached_property
    def decoys(self) -> tuple[TrainingJob, ...]:
        """Trained like a target, on other coins. Its scores can know nothing of the targets'."""
        return (self._training("decoy", 0),) if self.has_decoy else ()

    @cached_property
    def references(self) -> tuple[TrainingJob, ...]:
        return tuple(self._training("reference", index) for index in range(self.reference_count))

    @property
    def coins(self) -> Bools:
        return np.array([target.coins for target in self.targets])

    def score_job(
        self, watch: AttackAssignment, calibrated_on: "Federations | None" = None
    ) -> ScoreJob:
        """Scores for the targets and then the decoy, with the references of `calibrated_on`."""
        source = calibrated_on or self
        references = source.references
        if not watch.attack.min_references:
            references = references[:_CALIBRATION_PAIR]
        return ScoreJob(
            watch,
            tuple(self._signals(watch, job) for job in (*self.targets, *self.decoys)),
            tuple(source._signals(watch, job) for job in references),
        )

    def _signals(self, watch: AttackAssignment, training: TrainingJob) -> TrainingJob | QueryJob:
        if isinstance(watch.attack, RoundAttack):
            return training
        own = tuple(w for w in self.watches if isinstance(w.attack, QueryAttack))
        # Another arm's watch may have other vantages, and then needs queries of its own.
        return QueryJob(training, self.query_defenses, own if watch in own else (watch,))

    def _training(self, role: str, index: int) -> TrainingJob:
        is_reference = role == "reference"
        # Each candidate is in exactly one reference of a pair.
        coins = self.candidate_set.toss(
            stream(self.seed, role, "coins", index // (1 + is_reference))
        )
        calibrates = not is_reference or index < _CALIBRATION_PAIR
        return TrainingJob(
            self.recipe,
            self.candidate_set,
            ~coins if is_reference and index % 2 else coins,
            derive_seed(self.seed, role, index),
            tuple(
                watch
                for watch in self.watches
                if isinstance(watch.attack, RoundAttack)
                and (calibrates or watch.attack.min_references)
            ),
            keeps_log=role == "target",
            # An observer may know who was sampled when, and would train its references alike.
            sampling_seed=derive_seed(self.seed, "schedule"),
        )
