"""Recording a Flower run, and deploying the audited defences in it. Needs the `flower` extra."""

from importlib.util import find_spec

from fedaudit.support.errors import missing_extra

if find_spec("flwr") is None:
    raise ImportError(str(missing_extra(__name__, "it", "flower")))

from fedaudit.flower.defenses import CentralDP, MetricPrivacy
from fedaudit.flower.messages import site_name_mod
from fedaudit.flower.recorder import Recorder
from fedaudit.flower.site_recorder import SiteRecorder

__all__ = ["CentralDP", "MetricPrivacy", "Recorder", "SiteRecorder", "site_name_mod"]
