"""Recording a Flower run, and deploying the audited defences in it. Needs the `flower` extra."""

from importlib.util import find_spec

from fedaudit.support.errors import missing_extra

if find_spec("flwr") is None:
    raise ImportError(str(missing_extra(__name__, "it", "flower")))

from fedaudit.flower.central_dp import CentralDP
from fedaudit.flower.metric_privacy import MetricPrivacy
from fedaudit.flower.recorder import Recorder
from fedaudit.flower.sites import site_name_mod

__all__ = ["CentralDP", "MetricPrivacy", "Recorder", "site_name_mod"]
