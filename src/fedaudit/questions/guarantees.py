"""What is proven of a whole arm. An ε survives only steps that are accounted or read no data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedaudit.defenses.dp.accounted import AccountedDefense
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.guarantee import Guarantee, NoGuarantee
from fedaudit.privacy.accounting_people import People
from fedaudit.questions.arm import Arm
from fedaudit.support.exhibits import Exhibit
from fedaudit.unlearning.settings import UnlearningSettings

_FITTED = "The ε is withheld, since one training record can change how the others are encoded."
_ONE_RETRAINING = "The ε covers training and one retraining. Each further request adds a run."


def arm_guarantees(arm: Arm) -> Sequence[Guarantee] | NoGuarantee:
    """Return the guarantees of the arm, the main claim first, or why it has none."""
    if arm.real_run:
        return arm.real_run.guarantees
    people = People.of(arm.dataset, arm.partition.records)
    claims = _with_loop(
        arm, stack_guarantees(arm.defenses, arm.recipe.setup, people=people), people
    )
    if isinstance(claims, NoGuarantee):
        return claims
    if fitted := arm.dataset.fitted_on_training:
        return NoGuarantee(" ".join([_FITTED, *fitted]))
    if (unlearning := arm.spec.table(UnlearningSettings)) is None:
        return claims
    if unlearning.unaccounted:
        return NoGuarantee(unlearning.unaccounted)
    if arm.loop_guarantee and not arm.defenses:
        return NoGuarantee("The ε of an Opacus loop does not cover retraining on fewer records.")
    claims = stack_guarantees(arm.defenses, arm.recipe.setup, runs=2, people=people)
    if isinstance(claims, NoGuarantee):
        return claims
    return [replace(claim, assumptions=(*claim.assumptions, _ONE_RETRAINING)) for claim in claims]


def defense_exhibits(arm: Arm) -> Iterator[Exhibit]:
    """Yield the defences' exhibits, apart from any that illustrate an ε which does not hold."""
    setup, holding = arm.recipe.setup, arm_guarantees(arm)
    for defense in arm.defenses:
        own = defense.guarantees(setup)
        if isinstance(own, NoGuarantee) or (
            not isinstance(holding, NoGuarantee) and all(claim in holding for claim in own)
        ):
            yield from defense.exhibits(setup)


def stack_guarantees(
    defenses: Sequence[Defense], setup: Setup, runs: int = 1, people: People | None = None
) -> Sequence[Guarantee] | NoGuarantee:
    """Return the guarantees that survive in a stack of defences, or why none does."""
    if not defenses:
        return NoGuarantee("No defence is used.")
    stated = [(defense, _stated(defense, setup, runs)) for defense in defenses]
    holding: list[Guarantee] = []
    voided = []
    for defense, claims in stated:
        if isinstance(claims, NoGuarantee):
            continue
        if reason := _why_void(defense, defenses, setup):
            voided.append(NoGuarantee(f"{reason}, which voids the ε of {defense.name}."))
        else:
            holding += _for_people(defense, claims, people or People())
    if holding:
        return holding
    if voided:
        return voided[0]
    # A defence that could have had an ε has the more telling reason.
    reasons = sorted(stated, key=lambda pair: not _overrides(pair[0], "guarantees"))
    return reasons[0][1] or NoGuarantee("It states no guarantee.")


def accounts_at_server(defense: Defense) -> bool:
    """Return whether a defence's claims must hold whatever the clients send."""
    return defense.changes_aggregation and not _overrides(defense, "in_training")


def accounts_before_sending(defense: Defense, setup: Setup) -> bool:
    """Return whether a defence's claims must hold however the clients train."""
    training = setup.training()
    own = defense.in_training(training, setup)
    return bool(own.before_sending) and own.procedure == training.procedure


def _with_loop(
    arm: Arm, claims: Sequence[Guarantee] | NoGuarantee, people: People
) -> Sequence[Guarantee] | NoGuarantee:
    """Put the guarantees of the user's Opacus loop before those of the defences."""
    own = arm.loop_guarantee
    if own and (reason := _why_records_leak(arm.defenses)):
        own = NoGuarantee(f"{reason}, which voids the ε of the Opacus loop.")
    if not isinstance(own, Guarantee):
        return own if own and isinstance(claims, NoGuarantee) else claims
    whole = people.with_all_sites(people.with_whole_people([own]), shares_noise=False)
    return whole if isinstance(claims, NoGuarantee) else [*whole, *claims]


def _for_people(defense: Defense, claims: Sequence[Guarantee], people: People) -> list[Guarantee]:
    # DP-SGD joins equal records itself, and states the ε of a group.
    if not isinstance(defense, DPSGD):
        claims = people.with_whole_people(claims)
    shares_noise = defense.changes_aggregation or getattr(defense, "shared_noise", False)
    return people.with_all_sites(claims, shares_noise=shares_noise)


def _stated(defense: Defense, setup: Setup, runs: int) -> Sequence[Guarantee] | NoGuarantee:
    claims = defense.guarantees(setup)
    if runs == 1 or isinstance(claims, NoGuarantee):
        return claims
    if isinstance(defense, AccountedDefense):
        return defense.over_runs(setup, runs)
    return NoGuarantee(f"The ε of {defense.name} does not cover retraining on fewer records.")


def _why_void(defense: Defense, stack: Sequence[Defense], setup: Setup) -> str | None:
    others = [other for other in stack if other is not defense]
    if reason := _why_records_leak(stack):
        return reason
    is_in_training = setup.training([defense]).procedure is not None
    if setup.own_loop and is_in_training:
        return "The clients really train by federation.train, and not by the accounted loop"
    if setup.federation.local_layers and not is_in_training:
        return "Each client serves local layers that no noise has touched"
    if defense.changes_aggregation and (also := [o for o in others if o.changes_aggregation]):
        return f"The defence {also[0].name} also reads the updates before the noise is added"
    if others and _overrides(defense, "in_training"):
        training = setup.training()
        own = defense.in_training(training, setup)
        # A step before sending covers any loop, so its ε does not rest on which one trains.
        rests_on_loop = own.procedure != training.procedure or not own.before_sending
        for member in stack:
            training = member.in_training(training, setup)
        keeps_steps = all(step in training.before_sending for step in own.before_sending)
        if not keeps_steps or (rests_on_loop and training.procedure != own.procedure):
            return "Another defence in the stack replaces the clients' training"
    return None


def _why_records_leak(stack: Sequence[Defense]) -> str | None:
    for other in stack:
        if other.reads_records:
            return f"The defence {other.name} reads the training records outside any accounting"
        if other.origin and other.changes_answers and not _declares(other, "reads_records"):
            return f"The defence {other.name} gets the records and does not set reads_records"
    return None


def _declares(defense: Defense, attribute: str) -> bool:
    return any(attribute in vars(kind) for kind in type(defense).mro() if kind is not Defense)


def _overrides(defense: Defense, method: str) -> bool:
    return getattr(type(defense), method) is not getattr(Defense, method)
