"""What recording adds to a round of ResNet18 with ten clients, and the memory of a site's audit.

python -m benchmarks.recording [--records N]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

from benchmarks.audits.command import fedaudit
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.flower import Recorder
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings

CLIENTS, CLASSES, SHAPE, BATCH = 10, 10, (3, 32, 32), 32
ROUNDS, AUDITED_RECORDS = (5, 50), 16
MOST_SHARE, MOST_GROWTH = 0.05, 1.1
SITE_SPEC = """
data.source = "records.npz"
model.name = "resnet18"
membership.reference_models = 0
"""


class Clients:
    """A grid whose nodes train an epoch each, one after another, on the cores of this process."""

    def __init__(self, model: torch.nn.Module, records: int) -> None:
        self._model, self._records = model, records
        self.seconds = 0.0

    def get_node_ids(self) -> list[int]:
        return list(range(CLIENTS))

    def send_and_receive(self, messages: list[Message], timeout: float) -> list[Message]:
        start = time.perf_counter()
        replies = list(map(self._train, messages))
        self.seconds += time.perf_counter() - start
        return replies

    def _train(self, message: Message) -> Message:
        model = self._model
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for labels in torch.randint(CLASSES, (self._records,)).split(BATCH):
            optimizer.zero_grad()
            logits = model(torch.rand(len(labels), *SHAPE))
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": self._records})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)


def resnet18() -> torch.nn.Module:
    return ModelFactory.create(ModelSettings(name="resnet18"), Path(), SHAPE, CLASSES).build(0)


def share_of_a_round(folder: Path, records: int) -> float:
    """Training is timed apart, since it varies by more than the recording takes."""
    TaskIdentity._task_id = TaskIdentity._run_id = TaskIdentity._node_id = 1
    model, training, server = resnet18(), [], []
    plain, inner = (FedAvg(fraction_evaluate=0.0) for _ in range(2))
    for strategy in (plain, Recorder(inner, folder / "timed")):
        clients, start = Clients(model, records), time.perf_counter()
        strategy.start(clients, ArrayRecord(model.state_dict()), num_rounds=1)
        training.append(clients.seconds)
        server.append(time.perf_counter() - start - clients.seconds)
    added, whole = server[1] - server[0], min(training) + server[0]
    print(
        f"A round of {records} records a client takes {whole:.1f} s. Recording adds {added:.2f} s."
    )
    return added / whole


def audit_bytes(folder: Path, rounds: int) -> int:
    """The rounds hold the same updates, which saves the disk 25 GB, and each is read in full."""
    state = resnet18().state_dict()

    def moved() -> dict[str, torch.Tensor]:
        return {
            name: array + 1e-3 * torch.rand_like(array) if array.is_floating_point() else array
            for name, array in state.items()
        }

    updates = [Update(f"site {site}", moved(), AUDITED_RECORDS) for site in range(CLIENTS)]
    recording, ends = folder / f"{rounds} rounds", (state, moved())
    with RecordingWriter(recording) as writer:
        for number in range(1, rounds + 1):
            writer.add_round(number, ends[(number - 1) % 2], ends[number % 2], updates)
    options = ["--name", "site 0", "--out", folder / "result.json", "--workers", 1]
    audit = fedaudit(folder / f"cache {rounds}", "site", recording, folder / "site.toml", *options)
    print(f"{rounds} rounds are audited in {audit.seconds:.0f} s and {audit.peak_bytes >> 20} MiB.")
    return audit.peak_bytes


def write_site(folder: Path) -> None:
    images = np.random.default_rng(0).integers(0, 256, (2, AUDITED_RECORDS, 32, 32, 3), np.uint8)
    labels = np.arange(AUDITED_RECORDS) % CLASSES
    np.savez(
        folder / "records.npz", x_train=images[0], y_train=labels, x_test=images[1], y_test=labels
    )
    (folder / "site.toml").write_text(SITE_SPEC)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1000, help="for each client (default 1000)")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        share = share_of_a_round(folder, parser.parse_args().records)
        write_site(folder)
        few, many = (audit_bytes(folder, rounds) for rounds in ROUNDS)
    print(
        f"Recording adds {share:.1%}. Ten times the rounds take {many / few:.2f} times the memory."
    )
    return int(share > MOST_SHARE or many / few > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
