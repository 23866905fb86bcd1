"""Which guarantee, if any, settles one question for one observer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from fedaudit.federation.guarantee import Guarantee, NoGuarantee, Observer, Relation
from fedaudit.privacy.accounting_people import People
from fedaudit.privacy.bounds import proves
from fedaudit.questions.arm import Arm
from fedaudit.questions.guarantees import arm_guarantees
from fedaudit.questions.policy import Policy
from fedaudit.questions.registry import QUESTIONS

Relations = Sequence[tuple[str, Sequence[Relation]]]
"""For each game of a question, the relations under which an ε speaks for it."""

_LARGEST_DELTA = 1e-3
"""A large enough δ makes any ε small. The bounds allow for δ, and `max_epsilon` does not."""


@dataclass(frozen=True)
class Proof:
    guarantee: Guarantee
    is_bounded: bool
    """Whether it keeps every attack within the limits. If not, `policy.max_epsilon` accepts it."""
    is_verified: bool
    """Whether the site's own ledger bears it out."""


@dataclass(frozen=True)
class Proofs:
    """An arm's guarantees, and what a person amounts to in its data."""

    claims: Sequence[Guarantee] = ()
    people: People = field(default_factory=People)
    verified: Sequence[Guarantee] = ()
    """The claims that a site's own ledger bears out."""

    @classmethod
    def of_arm(cls, arm: Arm) -> Self:
        if isinstance(claims := arm_guarantees(arm), NoGuarantee):
            return cls()
        if arm.real_run is None:
            return cls(claims, People.of(arm.dataset, arm.partition.records))
        # A site answers for what it gives away itself, wherever else a patient may be.
        return cls(claims, replace(People.of(arm.dataset), most_sites=1), arm.real_run.verified)

    def of(
        self, question: str, observer: Observer, policy: Policy, relations: Relations = ()
    ) -> Proof | None:
        """Return the best proof that the policy accepts for a cell, if there is one.

        A guarantee is accepted if its bounds are within the limits, or its ε within
        `policy.max_epsilon` at a small δ. One with a larger ε than that is never accepted.
        """
        most, limits = policy.max_epsilon, policy.limits(question)
        found = (
            Proof(claim, proves(claim, limits), claim in self.verified)
            for claim in self._fitting(question, observer)
            if most is None or claim.epsilon <= most
        )
        accepted = sorted(
            (p for p in found if p.is_bounded or (most and p.guarantee.delta <= _LARGEST_DELTA)),
            key=_weakness,
        )
        games = [own for name, own in relations if name == question]
        needed = [[p for p in accepted if p.guarantee.relation in own] for own in games]
        if not accepted or not all(needed):
            return None
        return max((own[0] for own in needed or [accepted]), key=_weakness)

    def covering(self, question: str, observer: Observer, relations: Relations) -> list[Guarantee]:
        """Return the guarantees that bound every game of a question for an observer."""
        games = [own for name, own in relations if name == question]
        fitting = self._fitting(question, observer)
        return [claim for claim in fitting if all(claim.relation in own for own in games)]

    def _fitting(self, question: str, observer: Observer) -> list[Guarantee]:
        return [c for c in self.claims if observer in c.observers and self._covers(c, question)]

    def _covers(self, claim: Guarantee, question: str) -> bool:
        secret = QUESTIONS[question].secret
        return self.people.are_protected_by(claim) if secret == "record" else secret == claim.unit


def _weakness(proof: Proof) -> tuple[bool, bool, float]:
    return not proof.is_verified, not proof.is_bounded, proof.guarantee.epsilon


NO_PROOFS = Proofs()
