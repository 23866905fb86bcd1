"""The built-in defences."""

from collections.abc import Mapping

from fedaudit.defenses.augmixcloak.defense import AugMixCloak
from fedaudit.defenses.central_dp import CentralDP
from fedaudit.defenses.confidence_clipping import ConfidenceClipping
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.defenses.global_dp import GlobalDP
from fedaudit.defenses.l2 import L2
from fedaudit.defenses.local_dp import LocalDP
from fedaudit.defenses.metric_privacy import MetricPrivacy
from fedaudit.defenses.percentile_privacy import PercentilePrivacy
from fedaudit.federation.defense import Defense

_ALL: tuple[type[Defense], ...] = (
    AugMixCloak,
    CentralDP,
    ConfidenceClipping,
    DPSGD,
    GlobalDP,
    L2,
    LocalDP,
    MetricPrivacy,
    PercentilePrivacy,
)
DEFENSES: Mapping[str, type[Defense]] = {defense.name: defense for defense in _ALL}
