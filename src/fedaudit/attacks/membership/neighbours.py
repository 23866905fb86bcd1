"""Taking out of a record's signal what the same model's answers to similar records predict.

Two trainings differ smoothly: a model that is surer of one record is surer of those around it.
Being trained on moves one record more than its neighbours. So the residual of a Gaussian process
over the records keeps much of the mark of membership, and loses much of the noise.
"""

from collections.abc import Iterator

import numpy as np

from fedaudit.data.dataset import separated
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Floats, Ints
from fedaudit.support.seeding import stream

_MOST_VALUES = 512
"""The most values that are read of each input. A random sample keeps distances well enough."""
_MOST_NEIGHBOURS = 500
_NUGGET = 0.2
"""The variance that is a record's own, against 1 for that which it shares with its neighbours."""
_LEVEL_WEIGHT = 0.5


def neighbour_residuals(
    signals: Floats, levels: Floats, records: Records, units: Ints
) -> tuple[Floats, Floats]:
    """Return each signal less its prediction from the other units of the record's class.

    Args:
        signals: (federations, records, columns).
        levels: (records, columns): the references' mean, in which neighbours are alike too.
        records: The candidates.
        units: A unit's records share a coin, so they must not predict each other.

    Returns:
        The residuals, shaped as `signals`, and how isolated each record is: the logarithm of the
        prediction's variance (Rasmussen and Williams 2006, section 5.4.2).
    """
    residuals, isolation = np.empty_like(signals), np.empty(len(records))
    for label in np.unique(records.labels):
        own = np.flatnonzero(records.labels == label)
        parts = points_of(records.take(own)), _LEVEL_WEIGHT * _scaled(levels[own])
        points = np.hstack(parts, dtype=np.float32)
        for near in _neighbourhoods(points, np.arange(len(own))):
            at = own[near]
            weights, variances = _leaving_out(_precision(points[near]), units[at])
            residuals[:, at] = weights @ (signals[:, at] - levels[at].mean(axis=0))
            isolation[at] = np.log(variances)
    return residuals, isolation


def points_of(records: Records) -> Floats:
    """Return the records as points, in which each of a model's inputs has a total variance of 1."""
    blocks = [map(_sampled, separated(records.features(block))) for block in records.blocks()]
    return np.hstack([_scaled(np.concatenate(parts)) for parts in zip(*blocks, strict=True)])


def kernel(points: Floats, others: Floats) -> Floats:
    """Return an exponential kernel at the scale of `others`, plus a constant for any shift."""
    lengths = [(each**2).sum(axis=1) for each in (points, others)]
    squares = np.maximum(lengths[0][:, None] + lengths[1] - 2 * points @ others.T, 0)
    return np.asarray(1 + np.exp(-np.sqrt(squares / (2 * others.var(axis=0).sum() or 1))))


def _sampled(features: Floats) -> Floats:
    flat = features.reshape(len(features), -1)
    values = flat[:, stream(0, "neighbours").permutation(flat.shape[1])[:_MOST_VALUES]]
    # Codes and token ids are equal or not, and the sine scatters those that are merely close.
    return np.sin(values * 1e3) if values.dtype.kind == "i" else values.astype(np.float32)


def _scaled(values: Floats) -> Floats:
    centred = np.nan_to_num(values - values.mean(axis=0))
    scaled: Floats = centred / (np.sqrt(centred.var(axis=0).sum()) or 1)
    return scaled


def _neighbourhoods(points: Floats, among: Ints) -> Iterator[Ints]:
    """Yield small sets of nearby points, by halving them across their widest direction."""
    if len(among) <= _MOST_NEIGHBOURS:
        yield among
        return
    centred = points[among] - points[among].mean(axis=0)
    along = centred @ centred[0]
    for _ in range(3):
        along = centred @ (along @ centred) / (np.linalg.norm(along) or 1)
    for half in np.array_split(among[np.argsort(along, kind="stable")], 2):
        yield from _neighbourhoods(points, half)


def _precision(points: Floats) -> Floats:
    return np.linalg.inv(kernel(points, points) + _NUGGET * np.eye(len(points)))


def _leaving_out(precision: Floats, units: Ints) -> tuple[Floats, Floats]:
    """Return the matrix that turns signals into residuals, and the variance of each residual."""
    variances = 1 / np.diag(precision)
    weights = precision * variances[:, None]
    names, sizes = np.unique(units, return_counts=True)
    for unit in names[sizes > 1]:
        own = np.flatnonzero(units == unit)
        covariance = np.linalg.inv(precision[np.ix_(own, own)])
        weights[own], variances[own] = covariance @ precision[own], np.diag(covariance)
    return weights, variances
