"""The one classifier that the fitted attacks on unlearning share."""

from collections.abc import Callable

import numpy as np

from fedaudit.support.arrays import Bools, Floats


def fit_scorer(features: Floats, truth: Bools) -> Callable[[Floats], Floats]:
    """Fit a logistic regression, and return its log-odds, which never round into a tie."""
    from sklearn.linear_model import LogisticRegression

    if truth.all() or not truth.any():
        return lambda rows: np.ones(len(rows))
    model = LogisticRegression(solver="newton-cholesky").fit(features, truth)
    return lambda rows: np.asarray(model.decision_function(rows))
