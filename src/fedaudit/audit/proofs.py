"""Which guarantee, if any, speaks for one question and one observer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fedaudit.data.copies import has_copies
from fedaudit.data.dataset import Dataset
from fedaudit.federation.guarantee import Guarantee, NoGuarantee, Observer
from fedaudit.questions.policy import Policy
from fedaudit.questions.registry import QUESTIONS


@dataclass(frozen=True)
class Proofs:
    """An arm's guarantees, and what a person amounts to in its data."""

    claims: Sequence[Guarantee] = ()
    has_groups: bool = False
    has_copies: bool = False

    @classmethod
    def on(cls, dataset: Dataset, claims: Sequence[Guarantee] | NoGuarantee) -> Self:
        holding = () if isinstance(claims, NoGuarantee) else claims
        return cls(holding, dataset.groups is not None, has_copies(dataset))

    def of(self, question: str, observer: Observer, policy: Policy | None) -> Guarantee | None:
        """The strongest that is within `policy.max_epsilon`, for the right unit and observer."""
        most = policy.max_epsilon if policy else None
        fitting = (
            claim
            for claim in self.claims
            if most and claim.epsilon <= most and observer in claim.observers
            if self._covers(claim, question)
        )
        return min(fitting, key=lambda claim: claim.epsilon, default=None)

    def _covers(self, claim: Guarantee, question: str) -> bool:
        secret = QUESTIONS[question].secret
        if secret != "record":
            return secret == claim.unit
        if (
            self.has_copies
        ):  # They may lie at several clients, and no ε is stated for a set of them.
            return False
        if claim.unit == "client":
            # Taking one record out of a client leaves another client, and not none.
            return claim.relation == "replace"
        return claim.unit == "group" or not self.has_groups


NO_PROOFS = Proofs()
