"""Find out what a federated learning system leaks, to whom, and what a defence would cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedaudit.version import __version__

if TYPE_CHECKING:
    from fedaudit.api import audit_finished_model, recommend, run
    from fedaudit.attacks.attack import Attack, Evidence, QueryAttack, RoundAttack, SignalAttack
    from fedaudit.attacks.participation.view import ParticipationView
    from fedaudit.attacks.reconstruction.standalone import invert_update
    from fedaudit.attacks.reconstruction.view import ReconstructionAttack, ReconstructionView
    from fedaudit.attacks.unlearning.standalone import ulia
    from fedaudit.attacks.unlearning.view import RequesterView, UnlearningAttack, UnlearningView
    from fedaudit.attacks.views import QueryView, RoundView
    from fedaudit.audit.loading import load_spec
    from fedaudit.defenses.augmixcloak.cloak import Cloak
    from fedaudit.federation.aggregation import AggregationHook, Updates
    from fedaudit.federation.defense import Defense, Host, Setup
    from fedaudit.federation.guarantee import Guarantee, NoGuarantee
    from fedaudit.federation.network import Network
    from fedaudit.federation.own_loop import TrainingContext
    from fedaudit.federation.recording.writer import RecordingWriter, Update
    from fedaudit.federation.records import Records
    from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
    from fedaudit.federation.view import FederationProtocol, ObservedRound
    from fedaudit.jobs.job import Effort, Job
    from fedaudit.privacy.ledger import BudgetSpent
    from fedaudit.privacy.opacus_round import opacus_round
    from fedaudit.privacy.trainer import PrivateTrainer
    from fedaudit.questions.arm import Arm
    from fedaudit.questions.game import Flag, Game, Judgement
    from fedaudit.questions.question import Limit, Metric, Question
    from fedaudit.questions.registry import register_question
    from fedaudit.questions.results import Finding
    from fedaudit.report.report import Report
    from fedaudit.site.prepare import PreparedSite, prepare, prepare_model
    from fedaudit.stats.metrics import evaluate_scores
    from fedaudit.support.errors import Fault, InputError
    from fedaudit.support.estimate import Estimate
    from fedaudit.support.settings import Settings
    from fedaudit.tasks.task import Task, Utility

__all__ = [
    "AggregationHook",
    "Arm",
    "Attack",
    "BudgetSpent",
    "ClientFit",
    "Cloak",
    "Defense",
    "Effort",
    "Estimate",
    "Evidence",
    "Fault",
    "FederationProtocol",
    "Finding",
    "Flag",
    "Game",
    "Guarantee",
    "Host",
    "InputError",
    "Job",
    "Judgement",
    "Limit",
    "LocalTraining",
    "Metric",
    "Network",
    "NoGuarantee",
    "ObservedRound",
    "ParticipationView",
    "PreparedSite",
    "PrivateTrainer",
    "QueryAttack",
    "QueryView",
    "Question",
    "ReconstructionAttack",
    "ReconstructionView",
    "RecordingWriter",
    "Records",
    "Report",
    "RequesterView",
    "RoundAttack",
    "RoundView",
    "Settings",
    "Setup",
    "SignalAttack",
    "Task",
    "Trainer",
    "TrainingContext",
    "UnlearningAttack",
    "UnlearningView",
    "Update",
    "Updates",
    "Utility",
    "__version__",
    "audit_finished_model",
    "evaluate_scores",
    "invert_update",
    "load_spec",
    "opacus_round",
    "prepare",
    "prepare_model",
    "recommend",
    "register_question",
    "run",
    "ulia",
]

# Loaded on first use, so that `fedaudit --help` does not wait for PyTorch.
_MODULES = {
    "api": ["audit_finished_model", "recommend", "run"],
    "attacks.attack": ["Attack", "Evidence", "QueryAttack", "RoundAttack", "SignalAttack"],
    "attacks.participation.view": ["ParticipationView"],
    "attacks.reconstruction.standalone": ["invert_update"],
    "attacks.reconstruction.view": ["ReconstructionAttack", "ReconstructionView"],
    "attacks.unlearning.standalone": ["ulia"],
    "attacks.unlearning.view": ["RequesterView", "UnlearningAttack", "UnlearningView"],
    "attacks.views": ["QueryView", "RoundView"],
    "audit.loading": ["load_spec"],
    "defenses.augmixcloak.cloak": ["Cloak"],
    "federation.aggregation": ["AggregationHook", "Updates"],
    "federation.defense": ["Defense", "Host", "Setup"],
    "federation.guarantee": ["Guarantee", "NoGuarantee"],
    "federation.network": ["Network"],
    "federation.own_loop": ["TrainingContext"],
    "federation.recording.writer": ["RecordingWriter", "Update"],
    "federation.records": ["Records"],
    "federation.training": ["ClientFit", "LocalTraining", "Trainer"],
    "federation.view": ["FederationProtocol", "ObservedRound"],
    "jobs.job": ["Effort", "Job"],
    "privacy.ledger": ["BudgetSpent"],
    "privacy.opacus_round": ["opacus_round"],
    "privacy.trainer": ["PrivateTrainer"],
    "questions.arm": ["Arm"],
    "questions.game": ["Flag", "Game", "Judgement"],
    "questions.question": ["Limit", "Metric", "Question"],
    "questions.registry": ["register_question"],
    "questions.results": ["Finding"],
    "report.report": ["Report"],
    "site.prepare": ["PreparedSite", "prepare", "prepare_model"],
    "stats.metrics": ["evaluate_scores"],
    "support.errors": ["Fault", "InputError"],
    "support.estimate": ["Estimate"],
    "support.settings": ["Settings"],
    "tasks.task": ["Task", "Utility"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
