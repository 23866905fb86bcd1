"""Each operation against its definition, worked out without Pillow where that is short."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedaudit.defenses.augmixcloak import operations as ops
from fedaudit.defenses.augmixcloak.augment import augment, operations_for
from fedaudit.defenses.augmixcloak.settings import CloakSettings
from tests.defenses.augmixcloak.images import smooth_images

HASHES = np.random.default_rng(0).integers(0, 1 << 64, 3000, dtype=np.uint64)


def apply(operation, images, *draws):
    return operation(images, np.tile([*draws, *[0.5] * (8 - len(draws))], (len(images), 1)))


def moved_dot(operation, *draws):
    """Where a dot 60 pixels right of the centre of 200 goes, as x + iy with y upward."""
    image = np.zeros((1, 1, 200, 200), dtype=np.uint8)
    image[..., 97:103, 157:163] = 255
    weights = apply(operation, image, *draws)[0, 0].astype(float)
    places = np.arange(200) - 99.5
    return (weights * (places - 1j * places[:, None])).sum() / weights.sum()


def turned(degrees):
    return 60 * np.exp(1j * np.radians(degrees))


@pytest.mark.parametrize(
    ("operation", "draws", "expected"),
    [
        (ops.flip, [], -60),
        (ops.rotate, [0], turned(20)),
        (ops.rotate, [1], turned(22)),
        (ops.rotate_and_shift, [0], turned(-10)),
        (ops.rotate_and_shift, [1, 0, 1], turned(-12) - 20 - 20j),
        (ops.rotate_and_shrink, [0], 0.95 * turned(-3)),
        (ops.rotate_and_shrink, [1], 0.95 * turned(-5)),
        (ops.crop, [], 60 / 0.9**0.5),
        (ops.crop, [1, 0], 160 / 0.9 - 100),
        (ops.perspective, [0] * 8, 60),
        (ops.perspective, [1] * 8, 60 * 0.92),
        (ops.pad_and_crop, [0, 0.999], 64 + 4j),
    ],
)
def test_geometry(operation, draws, expected):
    assert abs(moved_dot(operation, *draws) - expected) < 0.35


@pytest.mark.parametrize(("size", "kernel", "sigma"), [(28, 3, 2), (64, 3, 2), (224, 21, 6)])
def test_blur_is_the_papers_kernel(size, kernel, sigma):
    images = np.random.default_rng(0).integers(0, 256, (1, 1, size, size), dtype=np.uint8)
    bell = torch.softmax(-((torch.arange(kernel) - kernel // 2) ** 2) / (2 * sigma**2), dim=0)
    padded = functional.pad(torch.tensor(images).float(), [kernel // 2] * 4, mode="reflect")
    expected = functional.conv2d(padded, torch.outer(bell, bell)[None, None]).numpy()
    assert np.abs(apply(ops.blur, images) - expected).max() < 0.51


def test_tones():
    images = smooth_images(3, size=64) // 2 + 40
    assert np.array_equal(apply(ops.posterize, images), images // 16 * 16)
    luminance = np.einsum("nchw,c->nhw", images, [0.299, 0.587, 0.114])[:, None]
    assert np.abs(apply(ops.greyscale, images) - luminance).max() < 0.51
    quartiles = np.quantile(apply(ops.equalize, images), [0.25, 0.5, 0.75], axis=(2, 3))
    assert np.abs(quartiles.T - [64, 128, 192]).max() < 15


def test_sharpness_4_adds_thrice_the_difference_from_a_smoothed_copy():
    image = np.full((1, 1, 5, 5), 100, dtype=np.uint8)
    image[..., 2, 2] = 126
    assert apply(ops.sharpen, image)[0, 0, 2].tolist() == [100, 100 - 3 * 2, 126 + 3 * 16, 94, 100]


@pytest.mark.parametrize(("channels", "size"), [(1, 8), (1, 28), (3, 32), (3, 224)])
def test_all_twelve_keep_the_shape_and_change_the_image(channels, size):
    images = smooth_images(2, channels, size) // 2 + 40
    results = [apply(operation, images, 0.9, 0.2, 0.7) for operation in ops.OPERATIONS]
    assert [(x.shape, x.dtype) for x in results] == [(images.shape, np.uint8)] * 12
    idle = {index for index, result in enumerate(results) if np.array_equal(result, images)}
    assert idle == ({9} if size == 28 else idle & {3, 6, 9} if size == 8 else set())


def test_counts_follow_their_weights_whatever_the_key():
    steps = operations_for(HASHES, CloakSettings(counts=[0, 3, 1], weights=[0.7, 0.3, 0.0]))
    counts = (steps >= 0).sum(axis=1)
    assert set(counts) == {0, 3}
    assert (counts == 3).mean() == pytest.approx(0.3, abs=0.03)
    expected = [[(h + j) % 12 for j in range(3)] for h in HASHES[counts == 3].tolist()]
    assert steps[counts == 3].tolist() == expected
    assert set(steps[counts == 3, 0]) == set(range(12))


def test_operations_run_in_order_and_wrap_around():
    images = smooth_images(1)
    result = augment(images, np.uint64([12 * 10**17 + 10]), CloakSettings(counts=[3], weights=[1]))
    assert np.array_equal(result, (apply(ops.sharpen, images) // 16 * 16)[..., ::-1])
