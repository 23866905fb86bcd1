"""The workloads, and what both simulators share: records, model, batches and the test."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch

from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import Simulator
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.support.seeding import stream

SEED = 0
BATCH_SIZE = 32
LEARNING_RATE = 0.05
INPUT_SHAPE = (1, 28, 28)
CLASSES = 10


@dataclass(frozen=True)
class Workload:
    """FedAvg with plain SGD on equal shares of MNIST."""

    model: ModelSettings
    clients: int
    records_per_client: int
    local_epochs: int

    @property
    def factory(self) -> ModelFactory:
        return ModelFactory.create(self.model, Path(), INPUT_SHAPE, CLASSES)

    @property
    def operations_per_round(self) -> int:
        """Floating-point operations in the matrix products and convolutions of a round."""
        from torch.utils.flop_counter import FlopCounterMode

        model = self.factory.build(SEED)  # Loading a user's model runs it, which must not count.
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, *INPUT_SHAPE)).sum().backward()
        visits = self.clients * self.records_per_client * self.local_epochs
        return counter.get_total_flops() * visits

    def rounds(self, *defenses: Defense) -> Iterator[Round]:
        """Return the rounds of a simulation on random images, each trained when it is asked for."""
        rng, count = np.random.default_rng(SEED), self.clients * self.records_per_client
        images = rng.integers(256, size=(count, *INPUT_SHAPE), dtype=np.uint8)
        records = Records(images, np.arange(count), rng.integers(CLASSES, size=count))
        shares = [records.take(rows) for rows in np.arange(count).reshape(self.clients, -1)]
        settings = FederationSettings(
            local_epochs=self.local_epochs, batch_size=BATCH_SIZE, optimizer="sgd"
        )
        setup = Setup(settings, self.factory, tuple(map(len, shares)))
        return iter(Simulator(Network(self.factory, SEED), setup, shares, SEED, defenses))


WORKLOADS = {
    "mlp": Workload(ModelSettings(name="mlp", hidden=[128]), 10, 1000, 5),
    "cnn": Workload(ModelSettings(name="cnn", channels=[16, 32], hidden=[64]), 10, 1000, 1),
    "own": Workload(
        ModelSettings(name=f"{Path(__file__).with_name('own_cnn.py')}:Net"), 10, 1000, 1
    ),
    "devices": Workload(ModelSettings(name="mlp", hidden=[128]), 500, 64, 1),
}


@dataclass(frozen=True)
class Trial:
    """One federation to time. It reaches its process as JSON on the command line."""

    name: str
    clients: int
    rounds: int
    cores: int
    folder: str
    """Holds the arrays of MNIST, one file each."""
    channels_last: bool = False
    """For Flower's clients."""

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name]

    @cached_property
    def shares(self) -> list[Records]:
        """Each client's records."""
        train = self._records("train")
        order = stream(SEED, "partition").permutation(len(train))
        used = order[: self.clients * self.workload.records_per_client]
        return [train.take(share) for share in used.reshape(self.clients, -1)]

    def report(self, network: Network, weights: torch.Tensor, round_ends: list[float]) -> None:
        """Test the final model, and leave the outcome in the file that the command line names."""
        test = self._records("test")
        accuracy = np.mean(network.logits(weights, test).argmax(axis=1) == test.labels)
        outcome = {"round_ends": round_ends, "accuracy": float(accuracy)}
        Path(sys.argv[2]).write_text(json.dumps(outcome))

    def _records(self, part: str) -> Records:
        images = np.load(Path(self.folder, f"x_{part}.npy"), mmap_mode="r")
        labels = np.load(Path(self.folder, f"y_{part}.npy"))
        return Records(np.asarray(images), np.arange(len(labels)), labels)


def unpack_mnist(path: Path, folder: Path) -> None:
    """Decode the data once, so that neither simulator's start-up includes it."""
    from fedaudit.data.load import load_dataset
    from fedaudit.data.settings import DataSettings
    from fedaudit.support.errors import InputError

    dataset = load_dataset(DataSettings(source=str(path)), Path.cwd(), SEED, folder / "store")
    needed = max(w.clients * w.records_per_client for w in WORKLOADS.values())
    fits = (dataset.input_shape, dataset.num_classes) == (INPUT_SHAPE, CLASSES)
    if not fits or len(dataset.train) < needed:
        cause = f"the workloads need {needed:,} grey training images of 28 × 28 in ten classes"
        raise InputError.at(path, cause, "Give the path of MNIST")
    for part, rows in (("train", dataset.train), ("test", dataset.test)):
        np.save(folder / f"x_{part}.npy", dataset.features[rows])
        np.save(folder / f"y_{part}.npy", dataset.labels[rows])
