"""One small federation that passes, and that can be audited from each of the three sources."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fedaudit
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.share import export_share
from fedaudit.federation.recording.writer import RecordingWriter, Update
from tests.site.sites import LOOSE, NAMES, audit_at, mean, site_records, site_spec

WIDTH, STEPS, RATE = 16, 6, 0.03


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))


def trained(state, records, steps=STEPS):
    model = network()
    model.load_state_dict(state, strict=False)
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    x, y = torch.tensor(records["x_train"]), torch.tensor(records["y_train"])
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return state | copy.deepcopy(model.state_dict())


def simple_records():
    """Digits cut down to three components, in which a small model finds little to memorise."""
    records = site_records(mislabelled=0.1)
    directions = np.linalg.svd(records["north"]["x_train"], full_matrices=False)[2][:3]
    for own in records.values():
        for part in ("x_train", "x_test"):
            own[part] = own[part] @ directions.T @ directions
    return records


def _tables():
    return {
        "model": {"name": "model.py:build"},
        "federation": {
            "clients": 2,
            "rounds": 2,
            "local_epochs": STEPS,
            "batch_size": 150,
            "learning_rate": RATE,
        },
        "membership": {"reference_models": 2},
        "policy": LOOSE | {"min_utility": 0.0},
    }


@dataclass
class Case:
    """A plant changes these fields before the training runs."""

    source: str
    folder: Path
    records: dict = field(default_factory=simple_records)
    tables: dict = field(default_factory=_tables)
    start: dict = field(default_factory=lambda: dict(network().state_dict()))
    listed: dict | None = None
    """North's records as its spec lists them, if not as they were trained on."""
    model_code: str | None = None
    writer: dict = field(default_factory=dict)
    round: dict = field(default_factory=dict)
    update: Callable = lambda name, model: Update(name, model, 150)
    aggregate: Callable = mean
    received: Callable = lambda state: state
    """What the second round starts from."""
    finish: Callable = RecordingWriter.close
    is_shared: bool = False
    after_recording: Callable = lambda folder: None

    @property
    def north(self):
        return self.records["north"]

    def audit(self):
        """Return the arm whose verdict counts."""
        self.folder.mkdir(parents=True, exist_ok=True)
        subject = {"recording": self._record, "model": self._train}.get(self.source, dict)()
        spec = site_spec(self.folder, self.listed or self.north, WIDTH, **self.tables)
        if self.model_code:
            (self.folder / "model.py").write_text(self.model_code)
        if self.source == "recording":
            return audit_at(subject, spec).result.audit
        if self.source == "model":
            return fedaudit.audit_finished_model(subject, spec, workers=1).arms[0]
        return fedaudit.run(spec, workers=1).arms[-1]

    def save(self, name, state):
        self.folder.mkdir(parents=True, exist_ok=True)
        torch.save(state, self.folder / name)
        return name

    def _train(self):
        return self.folder / self.save("final.pt", trained(self.start, self.north, 2 * STEPS))

    def _record(self):
        folder, state = self.folder / "run", self.start
        writer = RecordingWriter(folder, **self.writer)
        for number in (1, 2):
            sent = [trained(state, own) for own in self.records.values()]
            after = self.aggregate(state, sent)
            updates = list(map(self.update, NAMES, sent))
            writer.add_round(number, state, after, updates, **self.round)
            state = self.received(after)
        self.finish(writer)
        self.after_recording(folder)
        if not self.is_shared:
            return folder
        export_share(Recording.open(folder), "north", self.folder / "share")
        return self.folder / "share"


def shuffled(values):
    return np.random.default_rng(0).permutation(values)
