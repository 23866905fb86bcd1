"""The speed of AugMixCloak's gate, as ratios within one run.

python -m benchmarks.gate [--images FILE.npz]

With a file, it also compares the hash of every image in it with ImageHash's.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import imagehash
import numpy as np
from PIL import Image

from fedaudit import Cloak
from fedaudit.data.phash import hash_of, phash, spectra
from fedaudit.support.seeding import stream

FEW, MANY, QUERIES, SCANNED = 10_000, 1_000_000, 2000, 100
RADIUS = 4
REPEATS = 7
LEAST_PACE, MOST_GROWTH, LEAST_GAIN = 0.8, 1.2, 10


def drawn_images(count: int, rng: np.random.Generator) -> np.ndarray:
    """Colour images (N, 32, 32, 3) whose spectrum falls as that of photographs does."""
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(32), np.fft.fftfreq(32))) + 1 / 32
    planes = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(count, 3, 32, 32))) / frequency)
    return (128 + 50 * planes / planes.std()).clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)


def hashes_like(images: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Hashes whose bits are as skewed and correlated as those of the images, unlike random ones."""
    seen = spectra(images.transpose(0, 3, 1, 2))
    mean, covariance = seen.mean(axis=0), np.cov(seen.T)
    blocks = (rng.multivariate_normal(mean, covariance, FEW) for _ in range(count // FEW))
    return np.concatenate(list(map(hash_of, blocks)))


def by_imagehash(images: np.ndarray) -> list[imagehash.ImageHash]:
    return [imagehash.phash(Image.fromarray(image)) for image in images]


def microseconds(tasks: dict[str, tuple[Callable[[], object], int]]) -> dict[str, float]:
    """The least CPU time an image. The tasks take turns, so that a busy spell falls on all."""
    best = dict.fromkeys(tasks, np.inf)
    for _ in range(REPEATS):
        for name, (task, count) in tasks.items():
            start = time.process_time()
            task()
            best[name] = min(best[name], 1e6 * (time.process_time() - start) / count)
    return best


def read_images(path: Path) -> np.ndarray:
    with np.load(path) as file:
        return np.concatenate([array for array in file.values() if array.ndim == 4])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="colour images (N, H, W, 3), such as CIFAR-10")
    path, rng = parser.parse_args().images, stream(0, "gate benchmark")
    images = read_images(path) if path else drawn_images(QUERIES, rng)
    expected = [int(str(value), 16) for value in by_imagehash(images)]
    unequal = np.count_nonzero(phash(images.transpose(0, 3, 1, 2)) != np.uint64(expected))
    print(f"{unequal} of {len(images):,} hashes differ from ImageHash's")

    queries, stored = images[:QUERIES], hashes_like(images, MANY, rng)
    members, labels = queries[::2], np.zeros(len(queries[::2]))
    exact, near = Cloak.build(members, labels), Cloak.build(members, labels, gate="radius")
    few, many = (replace(exact, neighbor_hashes=stored[:size]) for size in (FEW, MANY))
    near = replace(near, neighbor_hashes=stored)
    some, count = np.uint64(expected[:SCANNED]), len(queries)
    times = microseconds(
        {
            "ImageHash alone": (lambda: by_imagehash(queries), count),
            "exact gate, 10,000 hashes": (lambda: few.fires(queries), count),
            "exact gate, a million": (lambda: many.fires(queries), count),
            "exact gate, a million, one image a call": (
                lambda: [many.fires(query[None]) for query in queries],
                count,
            ),
            "radius gate, a million": (lambda: near.fires(queries), count),
            "scan of a million, without hashing": (
                lambda: [np.bitwise_count(stored ^ value).min() <= RADIUS for value in some],
                len(some),
            ),
        }
    )
    for name, value in times.items():
        print(f"{name:42}{value:9.1f} µs an image")
    alone, with_few, with_many, singly, with_radius, scan = times.values()
    ratios = [
        ("pace of the exact gate over ImageHash's", alone / with_many, LEAST_PACE, np.inf),
        ("the same, one image a call", alone / singly, LEAST_PACE, np.inf),
        ("cost with a million over that with 10,000", with_many / with_few, 0, MOST_GROWTH),
        ("pace of the radius gate over the scan's", scan / with_radius, LEAST_GAIN, np.inf),
    ]
    for name, ratio, least, most in ratios:
        print(f"{name:42}{ratio:9.2f}  {'ok' if least <= ratio <= most else 'MISSED'}")
    return int(unequal or not all(least <= ratio <= most for _, ratio, least, most in ratios))


if __name__ == "__main__":
    sys.exit(main())
