import numpy as np
import pytest
from sklearn.decomposition import PCA

from fedaudit.defenses.augmixcloak.prototypes import class_prototypes
from tests.defenses.augmixcloak.images import smooth_images


@pytest.mark.parametrize(("count", "channels", "size"), [(200, 1, 4), (30, 3, 8), (12, 3, 40)])
def test_a_prototype_is_mean_plus_deviation_times_first_component(count, channels, size):
    images, rows = smooth_images(2 * count, channels, size), np.arange(2 * count)[::-1]
    labels = np.arange(2 * count) % 2
    for label, prototype in enumerate(class_prototypes(images, rows, labels, 2)):
        pixels = images[rows[labels == label]].reshape(count, -1).astype(float)
        component = PCA(1, svd_solver="full").fit(pixels).components_[0]
        expected = pixels.mean(axis=0) + pixels.std(axis=0) * component
        assert np.abs(prototype.ravel() - expected).max() < 0.5001


def test_classes_of_one_image_or_none():
    images = np.uint8([10, 30, 30]).reshape(3, 1, 1, 1).repeat(4, axis=3)
    prototypes = class_prototypes(images, np.arange(3), np.array([0, 2, 2]), 3)
    assert prototypes[:, 0, 0].tolist() == [[10] * 4, [20] * 4, [30] * 4]
    nothing = np.arange(0)
    assert (class_prototypes(images, nothing, nothing, 2) == 128).all()
