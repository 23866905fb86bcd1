import imagehash
import numpy as np
import pytest
from PIL import Image

from fedaudit.data.phash import as_8bit, frequency_map, from_8bit, pack, phash, spectra, unpack


def reference(images):
    pictures = [Image.fromarray(x[0] if len(x) == 1 else x.transpose(1, 2, 0)) for x in images]
    return [int(str(imagehash.phash(picture)), 16) for picture in pictures]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "size", [(1, 1), (8, 8), (28, 28), (32, 32), (32, 50), (33, 31), (64, 32), (224, 224)]
)
def test_hashes_equal_imagehash(channels, size):
    count = 5 if size[0] > 100 else 70
    images = np.random.default_rng(0).integers(0, 256, (count, channels, *size), dtype=np.uint8)
    assert phash(images).tolist() == reference(images)
    assert phash(images[:1]).tolist() == reference(images[:1])


@pytest.mark.parametrize("size", [28, 32, 64])
def test_ties_fall_as_in_imagehash(size):
    """Flat, mirrored and striped images have many frequencies that only rounding tells apart."""
    noise = np.random.default_rng(1).integers(0, 256, (12, 1, size, size), dtype=np.uint8)
    flat = np.broadcast_to(np.uint8([0, 1, 77, 255])[:, None, None, None], (4, 1, size, size))
    mirrored = np.maximum(noise, noise[..., ::-1])
    images = np.concatenate([flat, mirrored, noise[..., :1].repeat(size, 3), (noise > 250) * noise])
    assert phash(images).tolist() == reference(images)


@pytest.mark.parametrize("dtype", [np.uint16, np.float16, np.float32, np.float64])
def test_other_depths_hash_as_their_8_bit_picture(dtype):
    images = np.random.default_rng(2).integers(0, 256, (9, 3, 20, 20), dtype=np.uint8)
    stored = from_8bit(images, dtype)
    assert stored.dtype == dtype
    assert stored.max() == (65535 if dtype == np.uint16 else 1)
    assert np.array_equal(as_8bit(stored), images)
    assert phash(stored).tolist() == reference(images)


def test_no_images_have_no_hashes():
    assert phash(np.empty((0, 3, 28, 28), dtype=np.uint8)).shape == (0,)


def test_bits_are_packed_with_the_first_highest():
    bits = np.arange(64)[None] == np.array([[0], [63]])
    assert pack(bits).tolist() == [1 << 63, 1]
    assert np.array_equal(unpack(pack(bits)), bits)


def test_the_frequency_map_is_the_spectrum_without_rounding():
    images = np.random.default_rng(3).integers(64, 192, (4, 1, 28, 50), dtype=np.uint8)
    linear = frequency_map(28) @ images[:, 0] @ frequency_map(50).T
    assert (
        np.abs(linear.reshape(4, 64) - spectra(images)).max() < 0.05 * spectra(images)[:, 1:].max()
    )
