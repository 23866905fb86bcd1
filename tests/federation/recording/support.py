"""Small recordings to test on."""

from pathlib import Path

import torch

from fedaudit.federation.layout import Layout
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.writer import RecordingWriter, Update

SITES = ("north", "south", "west")
COUNTS = (10, 20, 70)


def model(value: float) -> dict[str, torch.Tensor]:
    return {"weight": torch.arange(6.0).reshape(2, 3) + value, "bias": torch.full((2,), value)}


PACK = Layout.of_arrays(model(0.0)).pack


def sent_value(number: int, site: int) -> float:
    return number + (site + 1) / 8


def mean_value(number: int) -> float:
    return sum(sent_value(number, site) * n for site, n in enumerate(COUNTS)) / sum(COUNTS)


def add_round(writer: RecordingWriter, number: int, **options) -> None:
    updates = [Update(SITES[s], model(sent_value(number, s)), COUNTS[s]) for s in range(3)]
    before = model(mean_value(number - 1) if number > 1 else 0.0)
    writer.add_round(number, before, model(mean_value(number)), updates, **options)


def write(path: Path, rounds: int = 3, **options) -> Recording:
    with RecordingWriter(path, **options) as writer:
        for number in range(1, rounds + 1):
            add_round(writer, number, notes={"distance": 1.5})
    return Recording.open(path)


def files(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file())
