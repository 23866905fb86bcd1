"""What attacks reached, beside the claims that they test."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedaudit.federation.guarantee import Guarantee, NoGuarantee, Observer, Relation, Unit
from fedaudit.questions.game import Judgement
from fedaudit.stats.epsilon import EpsilonBound
from fedaudit.stats.tradeoff import SIGNIFICANCE, CurveCheck
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Table

SHARES = 2
"""Two kinds of attack test each claim, and halve the chance of error between them."""


@dataclass(frozen=True)
class Challenge:
    """One attack's bound, and the claim of the same unit, relation and observer if there is one."""

    attack: str
    bound: EpsilonBound
    claim: Guarantee | None
    curve: CurveCheck | None = None

    @property
    def metrics(self) -> dict[str, Estimate]:
        """The bound, with a one-sided interval, since no attack can show that ε is small."""
        return {"epsilon_lower_bound": Estimate(self.bound.value, self.bound.value, None)}

    @property
    def details(self) -> dict[str, float]:
        claimed = {"epsilon_claimed": self.claim.epsilon} if self.claim else {}
        if self.curve and self.curve.detectable and not self.curve.is_refuted:
            claimed["detectable_noise_share"] = self.curve.detectable
        return {"epsilon_ceiling": self.bound.ceiling, **claimed}


def matching(
    claims: Sequence[Guarantee] | NoGuarantee,
    unit: Unit,
    relations: Collection[Relation],
    observer: Observer,
) -> Guarantee | None:
    """Return the first claim for this unit, one of these relations and this observer."""
    if isinstance(claims, NoGuarantee):
        return None
    alike = (c for c in claims if c.unit == unit and c.relation in relations)
    return next((claim for claim in alike if observer in claim.observers), None)


def compare(challenges: Sequence[Challenge], table_id: str, title: str) -> Judgement:
    """Return a table of the challenges that have a claim, and refute each claim that is beaten."""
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
            "a claim together. A bound under the claim proves nothing, and these bounds cannot "
            "refute a claim above the largest that the sample could give.",
            columns=["Attack", "Claim", "Lower bound", "Largest possible bound", "The claim is"],
            rows=rows,
        )
        judgement.exhibits.append(table)
    return judgement


def compare_curves(challenges: Sequence[Challenge]) -> Judgement:
    """Return a table of the tests of trade-off curves, and refute each curve that is beaten."""
    judgement = Judgement()
    rows: list[list[str | int | float | Estimate | None]] = []
    for challenge in challenges:
        if (check := challenge.curve) is None:
            continue
        outcome, power = "not refuted", "no fault that it can name"
        attack = challenge.attack + (f" in crowds of {check.units}" if check.units > 1 else "")
        if check.is_refuted:
            outcome, power = "refuted", "this fault"
            judgement.refutations.append(
                f"The mechanism behind the claim of {challenge.claim}, does not work as stated: "
                f"{attack} identifies at least {check.tpr:.1%} at a false positive rate "
                f"of at most {check.fpr:.1%}, where its noise would allow {check.allowed:.1%}."
            )
        elif check.detectable:
            power = f"noise cut to {check.detectable:.0%} or less"
        rates = check.fpr, check.tpr, check.allowed
        rows.append([attack, str(challenge.claim), *rates, outcome, power])
    if rows:
        table = Table(
            id="epsilon-curve",
            title="The stated mechanism against a planted worst case",
            caption="The stated clipping and noise limit the true positive rate (TPR) at every "
            "false positive rate (FPR). An attack beyond that limit refutes the mechanism as "
            "stated, and is no bound on ε. An intact one is refuted in at most 1 test in "
            f"{1 / SIGNIFICANCE:,.0f}. The last column is estimated, for nine tests in ten.",
            columns=[
                *("Attack", "Claim", "FPR, at most", "TPR, at least", "TPR allowed"),
                *("The mechanism is", "The test could find"),
            ],
            rows=rows,
        )
        judgement.exhibits.append(table)
    return judgement
