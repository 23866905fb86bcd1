"""The `[policy]` table: the limits that a verdict is given against."""

from typing import Annotated

from pydantic import Field

from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.results import Question
from fedaudit.support.settings import Probability, Settings


class Policy(Settings):
    """What may leak, and to whom."""

    max_auc: Annotated[float, Field(gt=0.5, le=1)] | None = None
    """For membership, overall and for each client, and for participation."""
    max_tpr_at_1pct_fpr: Annotated[float, Field(gt=0.01, le=1)] = 0.05
    """For membership. Guessing reaches 0.01, and 1 switches the limit off."""
    max_asr_over_prior: Probability | None = None
    """For unlearning: by how much an attack may beat the best guess that looks at no model."""
    observers: Annotated[list[Observer], Field(min_length=1)] = list(OBSERVERS)
    """Whom the limits hold against."""
    arm: str | None = None
    """The defence whose verdict is the audit's. By default the first, or else `none`."""

    def limits(self, question: Question) -> dict[str, float]:
        """The limits in force on a question, by metric."""
        every: dict[Question, dict[str, float | None]] = {
            "membership": {"auc": self.max_auc, "tpr_at_1pct_fpr": self.max_tpr_at_1pct_fpr},
            "participation": {"auc": self.max_auc},
            "unlearning": {"asr_over_prior": self.max_asr_over_prior},
        }
        limits = every[question].items()
        return {metric: limit for metric, limit in limits if limit is not None and limit < 1}

    def judges(self, question: Question, observer: Observer) -> bool:
        return observer in self.observers and bool(self.limits(question))
