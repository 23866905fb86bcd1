"""python -m benchmarks.gpu: a federation's round on a GPU and on one core, on random images."""

import statistics
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.workloads import BATCH_SIZE, CLASSES, INPUT_SHAPE, SEED, WORKLOADS, Workload
from fedaudit.federation.defense import Setup
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import Simulator
from fedaudit.jobs.execute import guarded, one_thread
from fedaudit.jobs.machine import local_devices
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings

COLUMNS = "{:<10}{:>15}{:>12}{:>9}{:>8}"
CASES = {
    **{name: (workload, INPUT_SHAPE) for name, workload in WORKLOADS.items()},
    "resnet18": (Workload(ModelSettings(name="resnet18"), 4, 128, 1), (3, 64, 64)),
    "vgg16": (Workload(ModelSettings(name="vgg16"), 4, 128, 1), (3, 32, 32)),
    "resnet50": (Workload(ModelSettings(name="resnet50"), 2, 32, 1), (3, 224, 224)),
}


def main() -> None:
    gpu = local_devices("cuda")[0]
    print(f"{torch.cuda.get_device_name(gpu)}, PyTorch {torch.__version__}")
    print(COLUMNS.format("", "records", "one core s", "GPU s", "ratio"))
    for name, (workload, shape) in CASES.items():
        core = round_seconds(workload, shape, "cpu", rounds=2)
        card = round_seconds(workload, shape, gpu, rounds=7)
        records = " × ".join(map(str, shape))
        print(COLUMNS.format(name, records, f"{core:.3f}", f"{card:.3f}", f"{core / card:.1f}"))


def round_seconds(workload: Workload, shape: tuple[int, ...], device: str, rounds: int) -> float:
    """The median of these rounds, after one that warms up."""
    rng, count = np.random.default_rng(SEED), workload.clients * workload.records_per_client
    images = rng.integers(256, size=(count, *shape), dtype=np.uint8)
    records = Records(images, np.arange(count), rng.integers(CLASSES, size=count))
    shares = [records.take(rows) for rows in np.arange(count).reshape(workload.clients, -1)]
    settings = FederationSettings(
        clients=workload.clients,
        rounds=rounds + 1,
        local_epochs=workload.local_epochs,
        batch_size=BATCH_SIZE,
        optimizer="sgd",
    )
    factory = ModelFactory.create(workload.model, Path(), shape, CLASSES)
    setup, ends = Setup(settings, factory, tuple(map(len, shares))), []
    with one_thread(), guarded(device):
        for _ in Simulator(Network(factory, SEED, device), setup, shares, SEED):
            if device != "cpu":
                torch.cuda.synchronize(device)
            ends.append(time.perf_counter())
    return statistics.median(np.diff(ends))


if __name__ == "__main__":
    main()
