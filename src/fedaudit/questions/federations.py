"""The federations that an arm's questions share, so that each is trained once."""

from fedaudit.attacks.attack import fitting
from fedaudit.questions.arm import Arm
from fedaudit.questions.membership.attacks import attacks_of, why_skipped
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.sources.federations import Federations
from fedaudit.sources.source import Ensemble


def ensemble_of(arm: Arm) -> Ensemble:
    """Return the targets and references. Unless membership is asked, all records are trained on."""
    if (settings := arm.spec.table(MembershipSettings)) is None:
        return arm.source.federations(candidates=0)
    running = (a for a in attacks_of(arm, settings) if not why_skipped(a, arm.source, settings))
    attacks = fitting(running, arm.model)
    return arm.source.federations(attacks, settings.candidates, settings.reference_models)


def federations_of(arm: Arm) -> Federations:
    """Return the federations that are attacked."""
    return ensemble_of(arm).targets
