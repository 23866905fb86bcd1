"""Membership attacks on the forgotten records: before, after, and on both (Chen et al. 2021)."""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from fedaudit.attacks.unlearning.regression import fit_scorer
from fedaudit.attacks.unlearning.view import UnlearningView
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Bools, Floats
from fedaudit.tasks.classification import log_odds

SIGNALS = 5
COLUMNS = {"before": [0], "after": [1], "difference": [2, 3, 4]}
"""The signals that each attack reads."""


def membership_signals(view: UnlearningView, candidates: Records) -> Floats:
    """Return each record's margin under each model, and how its answer moved."""
    before = view.network.logits(view.shared.before, candidates)
    after = view.network.logits(view.shared.after, candidates)
    margins = log_odds(before, candidates.labels), log_odds(after, candidates.labels)
    moved = softmax(after, axis=1) - softmax(before, axis=1)
    own = moved[np.arange(len(moved)), candidates.labels]
    return np.column_stack([*margins, margins[1] - margins[0], own, np.linalg.norm(moved, axis=1)])


def fit_membership(attack: str, signals: Floats, members: Bools) -> Callable[[Floats], Floats]:
    """Fit on simulated requests, and return a function from records' signals to scores."""
    columns = COLUMNS[attack]
    spread = signals[:, columns].std(axis=0)
    centre, scale = signals[:, columns].mean(axis=0), np.where(spread > 0, spread, 1)
    score = fit_scorer((signals[:, columns] - centre) / scale, members)
    return lambda rows: score((rows[:, columns] - centre) / scale)
