"""Columns as a model's inputs. All that is fitted comes from test records, never trained on."""

import numpy as np

from fedaudit.support.arrays import Array, Bools, Floats, Ints

_MOST_DEVIATIONS = 100


def standardized(values: Floats, is_test: Bools) -> Array:
    """The column centred and scaled, with a gap at the centre.

    If test records have gaps, a second column marks them.
    """
    is_gap = np.isnan(values)
    known = values[is_test & ~is_gap]
    centre = known.mean() if known.size else 0.0
    # The mean of equal numbers is not always that number, so their deviation may not be 0.
    spread = known.std() if known.size and np.ptp(known) else abs(centre)
    scaled = np.where(is_gap, 0, (values - centre) / (spread or 1))
    columns = [np.clip(scaled, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)]
    if is_gap[is_test].any():
        columns.append(is_gap)
    return np.column_stack(columns).astype(np.float32)


def one_hot(categories: Ints, known: Ints) -> Array:
    """A column for each known category. Any other category is all zeros."""
    columns: Array = categories[:, None] == known
    return columns.astype(np.float32)
