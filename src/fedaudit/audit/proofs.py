"""Which guarantee, if any, speaks for one question and one observer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fedaudit.data.copies import has_copies
from fedaudit.data.dataset import Dataset
from fedaudit.federation.guarantee import Guarantee, NoGuarantee, Observer, Relation
from fedaudit.questions.policy import Policy
from fedaudit.questions.registry import QUESTIONS


@dataclass(frozen=True)
class Proofs:
    """An arm's guarantees, and what a person amounts to in its data."""

    claims: Sequence[Guarantee] = ()
    has_groups: bool = False
    has_copies: bool = False
    has_travellers: bool = False
    """Whether a group has records at several sites."""

    @classmethod
    def on(cls, dataset: Dataset, claims: Sequence[Guarantee] | NoGuarantee) -> Self:
        holding = () if isinstance(claims, NoGuarantee) else claims
        return cls(
            holding,
            dataset.groups is not None,
            has_copies(dataset),
            dataset.groups_at_several_sites > 0,
        )

    def of(
        self,
        question: str,
        observer: Observer,
        policy: Policy | None,
        games: Sequence[Sequence[Relation]] = (),
    ) -> Guarantee | None:
        """The strongest that is within `policy.max_epsilon`, for the right unit and observer.

        Each of the `games` lists the relations that speak for it, and all need a guarantee.
        """
        most = policy.max_epsilon if policy else None
        fitting = [
            claim
            for claim in self.claims
            if most and claim.epsilon <= most and observer in claim.observers
            if self._covers(claim, question)
        ]
        fitting.sort(key=lambda claim: claim.epsilon)
        needed = [[c for c in fitting if c.relation in own] for own in games] or [fitting]
        if not all(needed):
            return None
        return max((own[0] for own in needed), key=lambda claim: claim.epsilon)

    def _covers(self, claim: Guarantee, question: str) -> bool:
        secret = QUESTIONS[question].secret
        if secret != "record":
            return secret == claim.unit
        if self.has_copies or self.has_travellers:  # No ε is stated for a set of clients.
            return False
        if claim.unit == "client":
            # Taking one record out of a client leaves another client, and not none.
            return claim.relation == "replace"
        return claim.unit == "group" or not self.has_groups


NO_PROOFS = Proofs()
