"""An attack of your own: how far the true class leads the runner-up, against the references."""

import numpy as np

import fedaudit


class CalibratedMargin(fedaudit.QueryAttack):
    name = "calibrated-margin"
    min_references = 1

    def observe(self, view):
        """Runs once for each trained federation, and sees only what an outsider does."""
        logits = view.query(view.candidates.features())
        records, labels = np.arange(len(logits)), view.candidates.labels
        true = logits[records, labels]
        logits[records, labels] = -np.inf
        return {"margin": true - logits.max(axis=1)}

    def score(self, evidence):
        """A row for each judged federation, a column for each candidate; higher means member."""
        usual = evidence.references["margin"].mean(axis=0)
        return evidence.targets["margin"] - usual
