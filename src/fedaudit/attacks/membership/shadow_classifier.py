"""A classifier that learns what answers to members look like (Shokri et al. 2017)."""

import numpy as np

from fedaudit.attacks.attack import Evidence, QueryAttack
from fedaudit.attacks.membership.probabilities import entropy, log_probabilities
from fedaudit.support.arrays import Floats, Ints
from fedaudit.support.seeding import stream
from fedaudit.tasks.classification import log_odds

_MOST_EXAMPLES = 12_000
_TOP_CLASSES = 3
_FEW_CLASSES = 20
_TIE_BREAK = 1e-6


class ShadowClassifier(QueryAttack):
    """Boosted trees, told the label, stand in for the paper's one network for each class."""

    name = "shadow-classifier"
    min_references = 1
    needs_classes = True

    def score(self, evidence: Evidence) -> Floats:
        from sklearn.ensemble import HistGradientBoostingClassifier

        answers, labels = evidence.targets["answers"], evidence.labels
        chosen = stream(0, self.name).permutation(evidence.mask.size)[:_MOST_EXAMPLES]
        references, records = np.unravel_index(chosen, evidence.mask.shape)
        examples = _features(evidence.references["answers"][references, records], labels[records])
        truth = evidence.mask[references, records]
        tie_break = _TIE_BREAK * np.arctan(log_odds(answers, labels))
        if truth.all() or not truth.any():
            return tie_break
        classifier = HistGradientBoostingClassifier(
            learning_rate=0.15,
            max_iter=30,
            max_leaf_nodes=8,
            min_samples_leaf=max(3, len(truth) // 200),
            max_bins=63,
            early_stopping=False,
            random_state=0,
        ).fit(examples, truth)
        scores = [classifier.decision_function(_features(target, labels)) for target in answers]
        return np.asarray(np.array(scores) + tie_break)


def _features(answers: Floats, labels: Ints) -> Floats:
    logs = log_probabilities(answers)
    columns = [
        labels,
        log_odds(answers, labels),
        entropy(answers),
        np.sort(logs)[:, -_TOP_CLASSES:],
    ]
    return np.column_stack([*columns, logs] if logs.shape[1] <= _FEW_CLASSES else columns)
