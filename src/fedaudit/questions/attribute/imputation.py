"""What the other columns say of a hidden one, with no model of the federation's."""

import warnings

import numpy as np

from fedaudit.data.versions import HiddenColumn
from fedaudit.support.arrays import Floats, Ints
from fedaudit.support.seeding import stream

_FOLDS = 3
_MOST_FITTED, _MOST_COLUMNS, _BLOCK = 6000, 512, 1024
_FLOOR = 1e-3


def imputed(column: HiddenColumn, rows: Ints) -> Floats:
    """Return the log probability of each value for these records, by logistic regression.

    It is fitted on other people's records, members or not, so it knows nothing of any coin.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    dataset, rng = column.dataset, stream(0, "imputation")
    known = np.concatenate([dataset.train, dataset.test])
    known = rng.permutation(known[column.truth[known] >= 0])[:_MOST_FITTED]
    folds = rng.permutation(dataset.units.max() + 1)[dataset.units] % _FOLDS
    fitted, asked = _features(column, known), _features(column, rows)
    centre, spread = fitted.mean(axis=0), fitted.std(axis=0)
    # A rare category would be blown up by its own small spread.
    spread = np.maximum(spread, np.abs(fitted - centre).max(axis=0) / 4 + 1e-9)
    chances = np.zeros((len(rows), column.count))
    for fold in np.unique(folds[rows]):
        is_fitted, is_asked = folds[known] != fold, folds[rows] == fold
        values = column.truth[known[is_fitted]]
        if len(present := np.unique(values)) < 2:
            chances[np.ix_(is_asked, present)] = 1
            continue
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = LogisticRegression(C=0.1, max_iter=60)
            model.fit((fitted[is_fitted] - centre) / spread, values)
        chances[np.ix_(is_asked, present)] = model.predict_proba(
            (asked[is_asked] - centre) / spread
        )
    return np.asarray(np.log(chances + _FLOOR))


def _features(column: HiddenColumn, rows: Ints) -> Floats:
    """Return the other inputs, projected down if they are many, and the targets that are known."""
    dataset, blocks = column.dataset, []
    width, projection = column.others(rows[:1]).shape[1], None
    step = -(-width // (16 * _MOST_COLUMNS)) or 1
    if width > _MOST_COLUMNS:
        shape = -(-width // step), _MOST_COLUMNS
        projection = stream(0, "imputer's columns").standard_normal(shape, np.float32)
    size = max(1, min(_BLOCK, 2**24 // max(width, 1)))
    for start in range(0, len(rows), size):
        block = column.others(rows[start : start + size])[:, ::step]
        blocks.append(block if projection is None else block @ projection)
    features, targets = np.concatenate(blocks), dataset.targets_of(rows)
    if dataset.targets is None and column.targets is None:
        features = np.column_stack([features, targets[:, None] == np.arange(dataset.num_classes)])
    elif dataset.targets is not None and targets.ndim == 2:
        place = column.targets[0] if column.targets else None
        features = np.column_stack(
            [features, np.delete(targets, [] if place is None else place, 1)]
        )
    return np.column_stack([np.nan_to_num(features), np.ones(len(rows), np.float32)])
