"""Lower bounds on ε beside the claims that they test."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedaudit.federation.guarantee import Guarantee, NoGuarantee, Observer, Relation, Unit
from fedaudit.questions.game import Judgement
from fedaudit.stats.epsilon import EpsilonBound
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Table

SHARES = 2
"""A planted attack and the ordinary ones test the same claim, and halve the chance of error."""


@dataclass(frozen=True)
class Challenge:
    """One attack's bound, and the claim of the same unit, relation and observer if there is one."""

    attack: str
    bound: EpsilonBound
    claim: Guarantee | None

    @property
    def metrics(self) -> dict[str, Estimate]:
        """The interval is one-sided: no attack can show that ε is small."""
        return {"epsilon_lower_bound": Estimate(self.bound.value, self.bound.value, None)}

    @property
    def details(self) -> dict[str, float]:
        claimed = {"epsilon_claimed": self.claim.epsilon} if self.claim else {}
        return {"epsilon_ceiling": self.bound.ceiling, **claimed}


def matching(
    claims: Sequence[Guarantee] | NoGuarantee,
    unit: Unit,
    relations: Collection[Relation],
    observer: Observer,
) -> Guarantee | None:
    if isinstance(claims, NoGuarantee):
        return None
    alike = (c for c in claims if c.unit == unit and c.relation in relations)
    return next((claim for claim in alike if observer in claim.observers), None)


def compare(challenges: Sequence[Challenge], table_id: str, title: str) -> Judgement:
    """A table of the challenges that have a claim, and a refutation for each that beats it."""
    judgement = Judgement()
    rows: list[list[str | int | float | Estimate | None]] = []
    for challenge in challenges:
        bound, claim = challenge.bound, challenge.claim
        if claim is None:
            continue
        outcome = "not refuted" if bound.ceiling > claim.epsilon else "too large to test"
        if bound.value > claim.epsilon:
            outcome = "refuted"
            judgement.refutations.append(
                f"The claim of {claim}, is false: {challenge.attack} shows that ε is at least "
                f"{bound.value:.2f}."
            )
        rows.append([challenge.attack, str(claim), bound.value, bound.ceiling, outcome])
    if rows:
        table = Table(
            id=table_id,
            title=title,
            caption="The true ε is at least the bound, with 95% confidence for all the attacks on "
            "a claim together. A bound under the claim proves nothing, and a claim above the "
            "largest bound that the sample could give was not put to the test.",
            columns=["Attack", "Claim", "Lower bound", "Largest possible bound", "The claim is"],
            rows=rows,
        )
        judgement.exhibits.append(table)
    return judgement
