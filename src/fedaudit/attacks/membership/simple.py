"""The four attacks that are a formula of one answer."""

import numpy as np

from fedaudit.attacks.attack import Evidence, QueryAttack, SignalAttack
from fedaudit.attacks.membership.probabilities import (
    entropy,
    log_probabilities,
    log_probability,
)
from fedaudit.support.arrays import Floats
from fedaudit.tasks.classification import log_odds


class Loss(SignalAttack):
    """Ranks records as their losses do. For classes, the score is minus the cross-entropy."""

    name = "loss"

    def score(self, evidence: Evidence) -> Floats:
        return log_probability(evidence.targets["signal"][..., 0])


class Confidence(QueryAttack):
    """The true class's probability, as its log odds, which rank alike and do not round to 1."""

    name = "confidence"
    needs_classes = True

    def score(self, evidence: Evidence) -> Floats:
        return log_odds(evidence.targets["answers"], evidence.labels)


class Entropy(QueryAttack):
    name = "entropy"
    needs_classes = True

    def score(self, evidence: Evidence) -> Floats:
        return -entropy(evidence.targets["answers"])


class ModifiedEntropy(QueryAttack):
    """(1 − p_y) ln p_y + Σ over i ≠ y of p_i ln(1 − p_i) (Song and Mittal 2021)."""

    name = "modified-entropy"
    needs_classes = True

    def score(self, evidence: Evidence) -> Floats:
        answers = evidence.targets["answers"]
        logs = log_probabilities(answers)
        # Only the top class can be so near 1 that 1 − p has to come from the others.
        top = answers.argmax(axis=-1)
        classes = np.arange(answers.shape[-1])
        complements = np.where(
            classes == top[..., None],
            log_probability(-log_odds(answers, top))[..., None],
            np.log1p(-np.minimum(np.exp(logs), 0.5)),
        )
        is_true = classes == evidence.labels[:, None]
        terms = np.where(is_true, np.exp(complements) * logs, np.exp(logs) * complements)
        scores: Floats = terms.sum(axis=-1)
        return scores
