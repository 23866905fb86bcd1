"""The federations that an arm's questions share, so that each is trained once."""

from fedaudit.attacks.attack import fitting
from fedaudit.attacks.membership.unmixing import Unmixing
from fedaudit.attacks.membership.which_site import WhichSite
from fedaudit.questions.arm import Arm
from fedaudit.questions.attribute.columns import attribute_attacks
from fedaudit.questions.attribute.question import AttributeSettings
from fedaudit.questions.membership.attacks import attacks_of, why_skipped
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.sources.federations import Federations
from fedaudit.sources.source import Ensemble

_REFERENCES_FOR_ATTRIBUTES = 4
_WHICH_SITE = WhichSite()


def ensemble_of(arm: Arm) -> Ensemble:
    """Return the targets and references. If no question needs coins, all are trained on."""
    hidden = attribute_attacks(arm)
    attacks = [attack for attack in hidden if not arm.source.why_unable(attack)]
    if (settings := arm.spec.table(MembershipSettings)) is None:
        if arm.spec.table(AttributeSettings) is None:
            return arm.source.federations(candidates=0)
        return arm.source.federations(tuple(attacks), None, _REFERENCES_FOR_ATTRIBUTES)
    running = (a for a in attacks_of(arm, settings) if not why_skipped(a, arm.source, settings))
    watching = [*fitting(running, arm.model), *attacks]
    if arm.real_run is None and Unmixing.name not in settings.skip:
        watching.append(_WHICH_SITE)
    return arm.source.federations(tuple(watching), settings.candidates, settings.reference_models)


def federations_of(arm: Arm) -> Federations:
    """Return the federations that are attacked."""
    return ensemble_of(arm).targets
