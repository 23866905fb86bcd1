"""Which membership attacks an arm runs."""

from fedaudit.attacks.attack import Attack, QueryAttack, RoundAttack, place_of
from fedaudit.attacks.membership.registry import ATTACKS, REPLACED
from fedaudit.data.naming import plural
from fedaudit.questions.arm import Arm
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.own_attacks import with_own_attacks
from fedaudit.sources.source import Source
from fedaudit.support.errors import Fault, raise_faults, suggest


def attacks_of(arm: Arm, settings: MembershipSettings) -> tuple[Attack, ...]:
    """Return the built-in and own attacks that suit the arm, skipped ones too."""
    kinds: tuple[type[Attack], ...] = (QueryAttack, RoundAttack)
    attacks = with_own_attacks("membership", ATTACKS, settings.extra_attacks, arm.spec.base, kinds)
    names, task = [attack.name for attack in attacks], arm.model.task
    raise_faults(
        Fault("membership.skip", f"there is no attack '{name}'", suggest(name, names))
        for name in settings.skip
        if name not in names and name not in REPLACED
    )
    raise_faults(
        Fault(
            place_of(attack), f"'{attack.name}' does not suit the task '{task.name}'", "Remove it"
        )
        for attack in attacks
        if attack.origin and not attack.suits(task)
    )
    training = arm.recipe.training
    return arm.source.offered([a for a in attacks if a.suits(task) and a.suits_training(training)])


def why_skipped(attack: Attack, source: Source, settings: MembershipSettings) -> str | None:
    """Say why an attack does not run, or return None if it does."""
    if attack.name in settings.skip:
        return "membership.skip names it"
    if attack.min_references > settings.reference_models:
        return f"it needs {plural(attack.min_references, 'reference model')}"
    return source.why_unable(attack)
