"""How loading time and a worker's own memory grow with the number of images.

python benchmarks/loading.py [--small 20000] [--large 200000]
"""

import argparse
import io
import multiprocessing
import pickle
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from fedaudit.data.dataset import Dataset
from fedaudit.data.load import load_dataset
from fedaudit.data.settings import DataSettings
from fedaudit.support.seeding import stream

SIDE, CLASSES, BATCH = 32, 10, 256
MIB = 1 << 20
MOST_TIME_PER_IMAGE_RATIO = 1.5
MOST_MEMORY_RATIO = 1.1


@dataclass(frozen=True)
class Measured:
    first_seconds: float
    again_seconds: float
    feature_bytes: int
    pickle_bytes: int
    worker_bytes: int


def write_images(folder: Path, count: int) -> None:
    rng = stream(0, "loading benchmark")
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True)
    for index in range(count):
        content = io.BytesIO()
        pixels = rng.integers(0, 256, (SIDE, SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(content, "PNG", compress_level=1)
        (folder / str(index % CLASSES) / f"{index}.png").write_bytes(content.getvalue())


def own_memory_after_an_epoch(dataset: Dataset) -> int:
    """Resident memory less the pages of mapped files, which all workers share."""
    for start in range(0, len(dataset.train), BATCH):
        batch = dataset.train[start : start + BATCH]
        dataset.inputs(batch).sum(), dataset.labels[batch].sum()
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(count: int) -> Measured:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_images(folder / "images", count)
        seconds = []
        for _ in range(2):
            start = time.process_time()
            dataset = load_dataset(DataSettings(source="images"), folder, 0, folder / "store")
            seconds.append(time.process_time() - start)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            worker = pool.submit(own_memory_after_an_epoch, dataset).result()
        return Measured(*seconds, dataset.features.nbytes, len(pickle.dumps(dataset)), worker)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=20_000)
    parser.add_argument("--large", type=int, default=200_000)
    counts = parser.parse_args()
    if sys.platform != "linux":
        parser.error("only Linux tells a process's own memory from mapped files in this way")
    print(" images  first load  next load   features  sent to a worker  worker's own memory")
    results = []
    for count in (counts.small, counts.large):
        results.append(result := measure(count))
        print(
            f"{count:7,}  {result.first_seconds:8.1f} s  {result.again_seconds:7.1f} s"
            f"  {result.feature_bytes / MIB:5.0f} MiB  {result.pickle_bytes:10,} bytes"
            f"  {result.worker_bytes / MIB:15.1f} MiB"
        )
    small, large = results
    per_image = large.first_seconds / small.first_seconds * counts.small / counts.large
    memory = large.worker_bytes / small.worker_bytes
    print(
        f"Large over small: CPU time for each image {per_image:.2f}, worker's memory {memory:.2f}"
    )
    return int(per_image > MOST_TIME_PER_IMAGE_RATIO or memory > MOST_MEMORY_RATIO)


if __name__ == "__main__":
    sys.exit(main())
