"""Recording a Flower run, and deploying the audited defences in it. Needs the `flower` extra."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fedaudit.support.errors import missing_extra

if find_spec("flwr") is None:
    raise ImportError(str(missing_extra(__name__, "it", "flower")))

if TYPE_CHECKING:
    from fedaudit.flower.defenses import CentralDP, MetricPrivacy
    from fedaudit.flower.recorder import Recorder
    from fedaudit.flower.signing import site_name_mod
    from fedaudit.flower.site_recorder import SiteRecorder

__all__ = ["CentralDP", "MetricPrivacy", "Recorder", "SiteRecorder", "site_name_mod"]
_MODULES = {
    "CentralDP": "defenses",
    "MetricPrivacy": "defenses",
    "Recorder": "recorder",
    "SiteRecorder": "site_recorder",
    "site_name_mod": "signing",
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, since a SuperNode loads its app anew for each message."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
