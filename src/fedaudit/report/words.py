"""The plain words for a report's ids."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fedaudit.federation.guarantee import Observer
from fedaudit.questions.results import Question, Verdict
from fedaudit.report.figures import DECIMAL, PERCENT, Style


@dataclass(frozen=True)
class Metric:
    title: str
    style: Style = DECIMAL
    chance: float | None = None
    """What guessing scores, where a higher figure means a larger leak."""


METRICS = {
    "auc": Metric("AUC", Style(3), 0.5),
    "tpr_at_1pct_fpr": Metric("TPR at 1% FPR", PERCENT, 0.01),
    "tpr_at_0.1pct_fpr": Metric("TPR at 0.1% FPR", PERCENT, 0.001),
    "f1": Metric("F1"),
    "f1_unaware": Metric("F1, unaware of the defence"),
    "asr": Metric("ASR"),
    "asr_unknown_count": Metric("ASR, count unknown"),
    "asr_over_prior": Metric("ASR over prior", chance=0.0),
    "epsilon_lower_bound": Metric("Lower bound on ε"),
}

MAIN_METRIC: dict[Question, str] = {
    "membership": "auc",
    "participation": "auc",
    "unlearning": "asr_over_prior",
}

OBSERVER_NAMES: dict[Observer, str] = {
    "outsider": "an outsider",
    "participant": "a participant",
    "server": "the server",
}
OBSERVER_VIEWS: dict[Observer, str] = {
    "outsider": "sees only the served model's answers",
    "participant": "also sees every model that it receives in training",
    "server": "also sees every site's update",
}

SEVERITY: dict[Verdict | None, int] = {None: 0, "pass": 1, "inconclusive": 2, "fail": 3}
AGAINST_POLICY: dict[Verdict, str] = {
    "pass": "within the policy",
    "fail": "beyond the policy",
    "inconclusive": "policy undecided",
}
VERDICT_SIGNS: dict[Verdict, str] = {"pass": "✓", "fail": "✕", "inconclusive": "?"}


def metric(name: str) -> Metric:
    """A user's own attack may report a metric that has no entry here."""
    return METRICS.get(name) or Metric(name)


def asking(question: Question, group_name: str | None) -> str:
    return {
        "membership": f"Was this {group_noun(group_name) if group_name else 'record'} trained on?",
        "participation": "Did this site take part?",
        "unlearning": "What was asked to be forgotten?",
    }[question]


def group_noun(group_name: str | None) -> str:
    """From the name of a column: `PatientID` and `patient_no` both count patients."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", group_name or "").lower()
    noun = re.sub(r"(^|[ -]+)(id|no|nr|number|key|code)$", "", spaced.strip())
    return noun if len(noun) > 3 else "group"


def many(noun: str) -> str:
    if noun.endswith("s"):
        return f"{noun}es" if noun.endswith("ss") else noun
    return re.sub(r"([^aeiou])y$", r"\1ie", noun) + "s"


def joined(items: Iterable[str], last: str = "and") -> str:
    *most, final = list(items) or [""]
    return f"{', '.join(most)} {last} {final}" if most else final


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    """With a full stop. The first letter stays, since it may begin a name."""
    return text if text.endswith((".", "?", "!")) else f"{text}."
