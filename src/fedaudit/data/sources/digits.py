"""The 1,797 handwritten digits that come with scikit-learn."""

import numpy as np

from fedaudit.data.naming import name_values
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.arrays import ArrayFeatures, LazyArray
from fedaudit.data.sources.catalogue import Catalogue

_WHITE = 16


def read_digits(settings: DataSettings) -> Catalogue:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / _WHITE)).astype(np.uint8)
    features = ArrayFeatures([LazyArray.of("digits", images)], settings)
    return Catalogue("scikit-learn's digits", features, name_values(digits.target))
