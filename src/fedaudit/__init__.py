"""Find out what a federated learning system leaks, to whom, and what a defence would cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedaudit.version import __version__

if TYPE_CHECKING:
    from fedaudit.api import run
    from fedaudit.attacks.membership.attack import Evidence, QueryAttack, RoundAttack
    from fedaudit.attacks.unlearning.standalone import ulia
    from fedaudit.audit.loading import load_spec
    from fedaudit.defenses.augmixcloak.cloak import Cloak
    from fedaudit.federation.aggregation import AggregationHook
    from fedaudit.federation.defense import Defense
    from fedaudit.federation.guarantee import Guarantee
    from fedaudit.federation.recording.writer import RecordingWriter, Update
    from fedaudit.report.report import Report
    from fedaudit.stats.metrics import evaluate_scores
    from fedaudit.support.errors import Fault, InputError
    from fedaudit.tasks.task import Task, Utility

__all__ = [
    "AggregationHook",
    "Cloak",
    "Defense",
    "Evidence",
    "Fault",
    "Guarantee",
    "InputError",
    "QueryAttack",
    "RecordingWriter",
    "Report",
    "RoundAttack",
    "Task",
    "Update",
    "Utility",
    "__version__",
    "evaluate_scores",
    "load_spec",
    "run",
    "ulia",
]

# Loaded on first use, so that `fedaudit --help` does not wait for PyTorch.
_MODULES = {
    "AggregationHook": "federation.aggregation",
    "Cloak": "defenses.augmixcloak.cloak",
    "Defense": "federation.defense",
    "Evidence": "attacks.membership.attack",
    "Fault": "support.errors",
    "Guarantee": "federation.guarantee",
    "InputError": "support.errors",
    "QueryAttack": "attacks.membership.attack",
    "RecordingWriter": "federation.recording.writer",
    "Report": "report.report",
    "RoundAttack": "attacks.membership.attack",
    "Task": "tasks.task",
    "Update": "federation.recording.writer",
    "Utility": "tasks.task",
    "evaluate_scores": "stats.metrics",
    "load_spec": "audit.loading",
    "run": "api",
    "ulia": "attacks.unlearning.standalone",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
