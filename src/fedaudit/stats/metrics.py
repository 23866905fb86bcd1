"""The standard figures for membership scores, wherever they come from."""

from dataclasses import dataclass
from typing import Self

from fedaudit.stats.ranking import Ranking
from fedaudit.support.estimate import Estimate


@dataclass(frozen=True)
class ScoreMetrics:
    """The AUC, and the true positive rates at false positive rates of 1% and 0.1%."""

    auc: Estimate
    tpr_at_1pct_fpr: Estimate
    tpr_at_0_1pct_fpr: Estimate

    @classmethod
    def of(cls, ranking: Ranking, confidence: float = 0.95) -> Self:
        return cls(
            ranking.auc(confidence),
            ranking.tpr_at(0.01, confidence),
            ranking.tpr_at(0.001, confidence),
        )

    def by_id(self) -> dict[str, Estimate]:
        """Return the figures under the ids that reports use."""
        return {
            "auc": self.auc,
            "tpr_at_1pct_fpr": self.tpr_at_1pct_fpr,
            "tpr_at_0.1pct_fpr": self.tpr_at_0_1pct_fpr,
        }


def evaluate_scores(scores: object, members: object, groups: object = None) -> ScoreMetrics:
    """Measure how well the scores tell members from non-members, with 95% intervals.

    Each argument is a list, a NumPy array, a pandas series or a tensor, with one value a record.

    Args:
        scores: Higher means "member". Scores that run the other way give an AUC under 0.5, which
            is as much of a leak; negate them to get their true positive rates.
        members: True or 1 for a record that was trained on, else False or 0.
        groups: A label, such as the patient, shared by records that are not independent.

    Returns:
        The AUC and two true positive rates. A rate that the sample is too small for has None for
        its value, and `needs` says how many non-members (or groups of them) it takes.

    Raises:
        InputError: A score is NaN, the lengths differ, or one side is missing.
    """
    return ScoreMetrics.of(Ranking(scores, members, groups))
