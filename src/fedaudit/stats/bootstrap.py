"""An interval for any figure, by resampling its independent units."""

from collections.abc import Callable

import numpy as np

from fedaudit.support.arrays import Ints
from fedaudit.support.estimate import Estimate
from fedaudit.support.seeding import stream

_RESAMPLES = 200


def bootstrap(figure: Callable[[Ints], float], units: Ints) -> Estimate:
    """Return a figure of some records with its 95% percentile interval (Efron 1979).

    Args:
        figure: Computes it from positions of records, which may repeat, or returns NaN.
        units: Each record's unit. A unit's records are drawn together.
    """
    positions, rng = np.arange(len(units)), stream(0, "bootstrap")
    names, unit_of = np.unique(units, return_inverse=True)
    if len(names) < 2 or not np.isfinite(value := figure(positions)):
        return Estimate(None, None, None)
    shares = np.full(len(names), 1 / len(names))
    counts = (rng.multinomial(len(names), shares)[unit_of] for _ in range(_RESAMPLES))
    draws = np.array([figure(positions.repeat(count)) for count in counts])
    low, high = np.quantile([value, *draws[np.isfinite(draws)]], [0.025, 0.975])
    return Estimate(value, min(float(low), value), max(float(high), value))
