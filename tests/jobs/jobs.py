"""Small jobs for the tests of running, in a module that workers can import."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from fedaudit.data.load import load_dataset
from fedaudit.data.settings import DataSettings
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.jobs.job import Effort, Job
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.sources.recipe import Recipe
from fedaudit.support.errors import InputError

OWN_MODEL = """
import math
from torch import nn

def build(shape, classes):
    print("a user's model may print")
    layers = nn.Flatten(), nn.Linear(math.prod(shape), 8), nn.Dropout(0.3), nn.Linear(8, classes)
    return nn.Sequential(*layers)
"""


def recipe_in(folder: Path, model: str = "mlp", records: int = 120, **federation) -> Recipe:
    """Two clients of 40 random images. The model `own` is a user's file."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    np.savez(
        folder / "data.npz",
        x=rng.integers(256, size=(records, 8, 8), dtype=np.uint8),
        y=np.arange(records) % 3,
    )
    (folder / "model.py").write_text(OWN_MODEL)
    dataset = load_dataset(DataSettings(source="data.npz"), folder, 0, folder / "store")
    settings = ModelSettings(name="model.py:build" if model == "own" else model)
    factory = ModelFactory.create(settings, folder, dataset.input_shape, dataset.num_classes)
    return Recipe(
        dataset, factory, FederationSettings(**{"clients": 2, "rounds": 2} | federation), (40, 40)
    )


@dataclass(frozen=True, eq=False)
class Small(Job):
    recipe: Recipe

    def effort(self):
        return Effort(self.recipe)


@dataclass(frozen=True, eq=False)
class Train(Small):
    seed: int

    def run(self, inputs, device):
        dataset = self.recipe.dataset
        clients = [Records.of(dataset, dataset.train[start : start + 40]) for start in (0, 40)]
        *_, last = self.recipe.simulator(clients, self.seed, device)
        # A long sum, whose rounding depends on the number of threads.
        terms = torch.rand(400_000, generator=torch.Generator().manual_seed(self.seed))
        return {"weights": last.after[0].numpy(), "sum": terms.sum().numpy()}

    def effort(self):
        return Effort(self.recipe, federations=1)


@dataclass(frozen=True, eq=False)
class Join(Small):
    parts: tuple[Job, ...]

    def needs(self):
        return self.parts

    def run(self, inputs, device):
        return {name: np.stack([part[name] for part in inputs]) for name in inputs[0]}


@dataclass(frozen=True, eq=False)
class Where(Small):
    """Says where it ran, after waiting until `company` jobs have signed in at `folder`."""

    number: int
    folder: str = ""
    company: int = 0

    def run(self, inputs, device):
        if self.folder:
            Path(self.folder, str(os.getpid())).touch()
            wait_for(lambda: len(list(Path(self.folder).iterdir())) >= self.company)
        return {
            "process": np.array(os.getpid()),
            "node": np.array(os.environ.get("TEST_NODE", "")),
            "threads": np.array(torch.get_num_threads()),
            "dataset": np.array(id(self.recipe.dataset)),
            "reads_files": np.array(self.recipe.dataset.store is not None),
        }


@dataclass(frozen=True, eq=False)
class Fail(Small):
    how: str

    def run(self, inputs, device):
        if self.how == "input":
            raise InputError.at("model.name", "it is wrong", "Mend it")
        if self.how == "allocation":
            torch.empty(2**60, dtype=torch.uint8)
        if self.how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "exit":
            os._exit(7)
        if self.how == "quit":
            sys.exit(0)
        return {"ratio": np.array(1 / 0)}


@dataclass(frozen=True, eq=False)
class Gated(Join):
    """Signs in at `folder` with its process id, and waits there until a file `open` appears."""

    folder: str

    def run(self, inputs, device):
        Path(self.folder, f"{os.getpid()}.{os.environ.get('TEST_NODE', '')}.pid").touch()
        wait_for(Path(self.folder, "open").exists)
        return super().run(inputs, device)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit("What the test waited for never happened")
        time.sleep(0.02)
    return result


def workers_of(pid):
    """Its children, but for the helpers that loky keeps until the process ends."""
    children = psutil.Process(pid).children()
    return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]


def audit_of(recipe: Recipe) -> Join:
    return Join(recipe, tuple(Train(recipe, seed) for seed in range(4)))


def assert_same(output, expected):
    assert set(output) == set(expected)
    for name in expected:
        np.testing.assert_array_equal(output[name], expected[name], strict=True)


class Tally:
    """A `Progress` that remembers."""

    def __init__(self):
        self.begun, self.shares, self.ended = [], [], 0

    def begin(self, jobs, cached):
        self.begun.append((jobs, cached))

    def advance(self, share):
        self.shares.append(share)

    def end(self):
        self.ended += 1
