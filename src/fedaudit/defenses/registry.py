"""The built-in defences."""

from collections.abc import Mapping

from fedaudit.defenses.central_dp import CentralDP
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.defenses.global_dp import GlobalDP
from fedaudit.defenses.metric_privacy import MetricPrivacy
from fedaudit.federation.defense import Defense

_ALL: tuple[type[Defense], ...] = (
    CentralDP,
    DPSGD,
    GlobalDP,
    MetricPrivacy,
)
DEFENSES: Mapping[str, type[Defense]] = {defense.name: defense for defense in _ALL}
