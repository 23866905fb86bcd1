"""Turning the scores of a record's versions into each attack's guess, and judging it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedaudit.attacks.attack import QueryAttack
from fedaudit.attacks.attribute.attacks import SIGNAL
from fedaudit.attacks.membership.probabilities import log_probability
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.attribute.columns import AskedColumn
from fedaudit.questions.attribute.imputation import imputed
from fedaudit.questions.gains import Guesses, gathered
from fedaudit.sources.federations import Federations
from fedaudit.sources.positions import AttackAssignment
from fedaudit.support.arrays import Bools, Floats

CALIBRATED, FEWEST_REFERENCES = "lira", 2
_MOST_REFERENCES = 4


@dataclass(frozen=True, eq=False)
class Attempt:
    """One attack's guesses at one column."""

    name: str
    assignment: AttackAssignment
    guesses: Guesses | None
    """The guesses, or None if some of the attack's scores are not numbers."""
    on_decoy: Guesses | None
    """Its guesses from a federation of other members, judged against the first target's."""


@dataclass(frozen=True, eq=False)
class Guessing:
    """The attacks on one column, in these federations."""

    asked: AskedColumn
    targets: Federations
    references: Federations

    @cached_property
    def assignments(self) -> list[AttackAssignment]:
        return [own for own in self.targets.placed if own.attack in self.asked.attacks]

    @cached_property
    def is_asked(self) -> Bools:
        """The candidates that are judged. One whose value is too rare to be a version is not."""
        drawn = self.targets.candidate_set
        is_asked = self.asked.told.asked(drawn.candidates(self.targets.recipe.dataset))
        return np.asarray(is_asked & (self.asked.column.truth[drawn.rows] >= 0))

    @cached_property
    def prior(self) -> Floats:
        """The imputer's log probabilities, for each candidate that is judged."""
        prior = np.zeros((len(self.is_asked), self.asked.column.count))
        rows = self.targets.candidate_set.rows[self.is_asked]
        prior[self.is_asked] = imputed(self.asked.column, rows)
        return prior

    def jobs(self) -> list[Job]:
        parts = (part for own in self.assignments for part in self._watched(own))
        return [*self.targets.targets, *(job for part in parts for job in part)]

    def _watched(self, assignment: AttackAssignment) -> tuple[tuple[Job, ...], ...]:
        """Return the jobs with an attack's signals on the targets, the decoy and the references."""
        targets, local = self.targets, self.references
        other = targets if targets.has_decoy else local
        has_decoy = assignment.attack in other.attacks
        is_asking = isinstance(assignment.attack, QueryAttack)
        return (
            targets.signals(assignment, targets.targets),
            other.signals(assignment, other.decoys if has_decoy else ()),
            local.signals(assignment, local.references[:_MOST_REFERENCES] if is_asking else ()),
        )

    def attempts(self, outputs: Outputs) -> Iterator[Attempt]:
        holders, count = self.targets.candidate_set.holders, self.asked.column.count
        first = len(self.targets.targets)
        for assignment in self.assignments:
            *played, known = (
                gathered(assignment, [outputs[job] for job in jobs], SIGNAL, holders, count)
                for jobs in self._watched(assignment)
            )
            signals = np.concatenate(played)
            scores = {assignment.attack.name: signals}
            if isinstance(assignment.attack, QueryAttack):
                with np.errstate(invalid="ignore"):
                    scores = {assignment.attack.name: log_probability(signals) + self.prior}
                    if len(known) >= FEWEST_REFERENCES:
                        scores[CALIBRATED] = self._calibrated(signals, known)
            covered = np.isin(holders, [h for own in assignment.positions for h in own.holders])
            for name, own in scores.items():
                guesses = self.guesses(own[:first], outputs, covered)
                decoy = None
                if len(own) > first:
                    decoy = self.guesses(own[first:], outputs, ~np.isnan(own[first, :, 0]))
                yield Attempt(name, assignment, guesses, decoy)

    def _calibrated(self, signals: Floats, references: Floats) -> Floats:
        """Return how far each version stands above the references that left its record out."""
        is_out = ~np.array([job.mask for job in self.references.references[: len(references)]])
        usual = (references * is_out[..., None]).sum(0) / is_out.sum(0)[:, None]
        rises = signals - usual
        # Part of a rise is the model's own, and the same for every record.
        rises -= rises[:, self.is_asked].mean(axis=1, keepdims=True) if self.is_asked.any() else 0
        return np.asarray(rises)

    def guesses(self, scores: Floats, outputs: Outputs, covered: Bools) -> Guesses | None:
        """Judge the best versions against the first targets. None if a score is not a number."""
        targets, drawn = self.targets.targets[: len(scores)], self.targets.candidate_set
        heard = [outputs[target]["heard"] for target in targets]
        judged = np.array([job.judged(own) for job, own in zip(targets, heard, strict=True)])
        judged &= covered & self.is_asked
        is_unknown = np.asarray(np.isnan(scores).any(axis=-1))
        # A client with no member sends nothing, which leaves the attacker to impute.
        is_silent = np.array([own[drawn.holders] == 0 for own in heard])
        if (judged & is_unknown & ~is_silent).any() or is_unknown[judged].all():
            return None
        scores = np.where(is_unknown[..., None], 0, scores)
        is_best = scores == scores.max(axis=-1, keepdims=True)
        best = np.where(is_best, self.prior, -np.inf).argmax(axis=-1)
        is_right = best == self.asked.column.truth[drawn.rows]
        return Guesses(is_right, np.array([job.mask for job in targets]), judged, drawn.units)

    def imputation(self, outputs: Outputs) -> Guesses | None:
        """Return the guesses of an attacker who has only the other columns."""
        scores = np.broadcast_to(self.prior, (len(self.targets.targets), *self.prior.shape))
        return self.guesses(scores, outputs, self.is_asked)
