"""python -m benchmarks.private: private training beside Opacus, and beside plain training.

Every figure is a ratio of processor times within one run, on one thread and on random images.
"""

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedaudit
from benchmarks.speed.workloads import BATCH_SIZE, CLASSES, INPUT_SHAPE, SEED, WORKLOADS
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.models.factory import ModelFactory

MODELS = ("mlp", "cnn")
OPACUS_MODES = ("hooks", "ew", "ghost")
"""The first is Opacus's default."""
STEPS, REPEATS = 16, 3
Work = Callable[[], object]


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("A step of Opacus, as a multiple of one of PrivateTrainer, with its ledger")
    for name in MODELS:
        for batch_size in (BATCH_SIZE, 128):
            seconds = against_opacus(WORKLOADS[name].factory, batch_size)
            ours = seconds.pop("fedaudit")
            ratios = ", ".join(f"{mode} {own / ours:.2f}" for mode, own in seconds.items())
            print(f"  {name}, batches of {batch_size}: {ratios} ({1e3 * ours / STEPS:.1f} ms)")
    print("A simulated round with dp-sgd, as a multiple of a plain one")
    for name in MODELS:
        seconds = against_plain(name)
        print(f"  {name}: {seconds['private'] / seconds['plain']:.2f}")


def against_opacus(factory: ModelFactory, batch_size: int) -> dict[str, float]:
    """Return the seconds of one epoch, for the trainer and for each mode of Opacus."""
    count = STEPS * batch_size
    dataset = TensorDataset(torch.rand(count, *INPUT_SHAPE), torch.randint(CLASSES, (count,)))
    spec = {
        "federation": {"rounds": 99, "batch_size": batch_size, "optimizer": "sgd"},
        "defenses": [{"name": "dp-sgd", "noise_multiplier": 1.0}],
    }
    with tempfile.TemporaryDirectory() as folder:
        trainer = fedaudit.PrivateTrainer(spec, ledger=Path(folder, "site.ledger"))
        works = {"fedaudit": partial(trainer.train, factory.build(SEED), dataset)}
        others = {
            m: opacus_epoch(factory.build(SEED), dataset, batch_size, m) for m in OPACUS_MODES
        }
        return median_seconds(works | others)


def opacus_epoch(model: nn.Module, dataset: TensorDataset, batch_size: int, mode: str) -> Work:
    loss = nn.CrossEntropyLoss()
    model, optimizer, *own_loss, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.001),
        criterion=loss,
        data_loader=DataLoader(dataset, batch_size),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )

    def epoch() -> None:
        for inputs, labels in loader:
            optimizer.zero_grad()
            (own_loss[0] if own_loss else loss)(model(inputs), labels).backward()
            optimizer.step()

    return epoch


def against_plain(name: str) -> dict[str, float]:
    """Return the seconds of a simulated round of this workload, with and without `dp-sgd`."""
    plain, private = (WORKLOADS[name].rounds(*own) for own in ([], [DPSGD(noise_multiplier=1.0)]))
    return median_seconds({"plain": partial(next, plain), "private": partial(next, private)})


def median_seconds(works: Mapping[str, Work]) -> dict[str, float]:
    """Return each work's median time. They take turns, and the first turn only warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(REPEATS + 1):
        for name, work in works.items():
            start = time.process_time()
            work()
            seconds[name].append(time.process_time() - start)
    return {name: statistics.median(own[1:]) for name, own in seconds.items()}


if __name__ == "__main__":
    main()
