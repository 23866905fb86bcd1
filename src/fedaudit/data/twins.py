"""Finding test records that have a near duplicate, or twin, among the training records.

Slices of one scan, or visits of one patient, look alike. Split record by record, they flatter
accuracy and hide leakage, since a non-member's twin was trained on.
"""

import math

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.support.arrays import Array, Floats, Ints

_TEST_SAMPLE = 200
_MOST_TRAINING_VALUES = 50_000_000
_MOST_TRAINING_RECORDS = 50_000
_BLOCK_RECORDS = 2000
_THUMBNAIL_SIDE = 32
_MOST_VALUES = 4096

_NEAR_RANK, _FAR_RANK = 20, 80
_MOST_RATIO = 0.6
_MOST_EXPECTED = 0.01
_WARNING_SHARE = 0.12


def twin_warning(dataset: Dataset, rng: np.random.Generator) -> list[str]:
    share = twin_share(dataset, rng)
    # With few test records, a handful of chance twins would make up the share.
    if share < max(_WARNING_SHARE, 8 / max(1, len(dataset.test))):
        return []
    return [
        f"About {share:.0%} of the test records have a near twin in the training data. If several "
        "records come from one patient or scan, accuracy is flattered and the risk understated: "
        "set data.group to the column that says which belong together."
    ]


def twin_share(dataset: Dataset, rng: np.random.Generator) -> float:
    """Return the share of sampled test records that have a twin among the training records."""
    if len(dataset.train) < _FAR_RANK or not len(dataset.test):
        return 0.0
    test = _vectors(dataset, _sample(dataset.test, _TEST_SAMPLE, rng))
    most = min(_MOST_TRAINING_RECORDS, _MOST_TRAINING_VALUES // test.shape[1])
    train = _sample(dataset.train, max(most, _FAR_RANK), rng)
    blocks = np.array_split(train, math.ceil(len(train) / _BLOCK_RECORDS))
    share = _share([_nearest(test, _vectors(dataset, block)) for block in blocks])
    if dataset.is_images:
        return share
    # Rows of a few codes coincide by chance, as often as they do with each column shuffled.
    shuffled = (_shuffled(dataset, _vectors(dataset, block), rng) for block in blocks)
    return max(0.0, share - _share([_nearest(test, block) for block in shuffled]))


def _shuffled(dataset: Dataset, rows: Array, rng: np.random.Generator) -> Array:
    """Shuffle each column by itself. The inputs of a table's column stay together."""
    if dataset.encoding is None or dataset.features.ndim != 2:
        return rng.permuted(rows, axis=0)
    return np.hstack([rng.permutation(rows[:, span]) for span in dataset.encoding.spans.values()])


def _sample(records: Ints, most: int, rng: np.random.Generator) -> Ints:
    return records if len(records) <= most else np.sort(rng.choice(records, most, replace=False))


def _vectors(dataset: Dataset, records: Ints) -> Array:
    if dataset.features.ndim == 2:
        return dataset.features[records].astype(np.float64)
    if not dataset.is_images:
        rows = dataset.features.reshape(len(dataset), -1)
        step = math.ceil(rows.shape[1] / _MOST_VALUES)
        return rows[:, ::step][records].astype(np.float64)
    down, across = (math.ceil(side / _THUMBNAIL_SIDE) for side in dataset.input_shape[1:])
    thumbnails = dataset.features[:, :, ::down, ::across][records]
    vectors: Array = thumbnails.mean(axis=1, dtype=np.float32).reshape(len(records), -1)
    return vectors


def _nearest(test: Array, train: Array) -> Floats:
    """Return each test record's squared distances to the nearest of these training records."""
    centre = test.mean(axis=0)
    test, train = test - centre, train - centre
    lengths = (test**2).sum(axis=1)[:, None] + (train**2).sum(axis=1)
    squares = lengths - 2 * test @ train.T
    squares[squares < lengths * 100 * np.finfo(squares.dtype).eps] = 0
    nearest: Floats = np.partition(squares, _FAR_RANK - 1, axis=1)[:, :_FAR_RANK].copy()
    return nearest


def _share(nearest: list[Floats]) -> float:
    """Return the share of records whose nearest neighbour is too near to be a stranger.

    How fast neighbours multiply with distance gives the local dimension, and from that the number
    of strangers to expect within the nearest distance. In few dimensions, strangers come close.
    """
    distances = np.sqrt(np.sort(np.hstack(nearest), axis=1), dtype=np.float64)
    first, near, far = (distances[:, rank - 1] for rank in (1, _NEAR_RANK, _FAR_RANK))
    with np.errstate(all="ignore"):
        dimension = math.log(_FAR_RANK / _NEAR_RANK) / np.log(far / near)
        expected = _NEAR_RANK * (first / near) ** dimension
    return float(np.mean((first < _MOST_RATIO * near) & (expected < _MOST_EXPECTED)))
