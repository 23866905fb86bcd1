"""A consortium of three sites with a training loop of its own, which knows nothing of fedaudit."""

import copy

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.site import opening
from fedaudit.site.audit import audit_site
from fedaudit.site.spec import load_site_spec
from tests.helpers import write_spec

NAMES = ("north", "south", "west")
MODEL = """
from torch import nn

def build(input_shape, num_classes):
    return nn.Sequential(nn.Linear(64, %d), nn.ReLU(), nn.Linear(%d, num_classes))
"""
WIDTH, STEPS, RATE = 128, 60, 0.01
RIGHT = {"local_epochs": STEPS, "batch_size": 150, "learning_rate": RATE}
LOOSE = {"max_auc": 0.99, "max_tpr_at_1pct_fpr": 1}


def site_records(mislabelled=0.3):
    """For each site, 150 records to train on and 150 held out. Wrong labels must be memorised."""
    digits, rng = load_digits(), np.random.default_rng(0)
    x, y = (digits.data / 16).astype(np.float32), digits.target
    y = np.where(rng.random(len(y)) < mislabelled, rng.integers(0, 10, len(y)), y)
    rows = rng.permutation(len(y))[:900].reshape(3, 2, 150)
    return {
        name: {"x_train": x[train], "y_train": y[train], "x_test": x[test], "y_test": y[test]}
        for name, (train, test) in zip(NAMES, rows, strict=True)
    }


def mean(before, sent):
    return {name: torch.stack([own[name] for own in sent]).mean(dim=0) for name in before}


def train(folder, records, *, aggregate=mean, steps=STEPS, forget=None, finish=True, **options):
    """Record four rounds. In a fifth, north climbs the loss of the label `forget`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))
    writer, state = RecordingWriter(folder, **options), copy.deepcopy(model.state_dict())

    def local(x, y, sign, count):
        model.load_state_dict(state)
        optimizer = (torch.optim.Adam if sign > 0 else torch.optim.SGD)(model.parameters(), RATE)
        for _ in range(count):
            optimizer.zero_grad()
            (sign * nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y))).backward()
            optimizer.step()
        return copy.deepcopy(model.state_dict())

    for number in range(1, 5 + (forget is not None)):
        if number < 5:
            sent = [local(own["x_train"], own["y_train"], 1, steps) for own in records.values()]
        else:
            x, y = records["north"]["x_train"], records["north"]["y_train"]
            sent = [local(x[y == forget], y[y == forget], -1, 2), state, state]
        after = aggregate(state, sent)
        updates = [Update(name, own, 150) for name, own in zip(records, sent, strict=True)]
        writer.add_round(number, state, after, updates, unlearning="north" if number == 5 else None)
        state = after
    if finish:
        writer.close()
    return folder


def site_spec(folder, own, width=WIDTH, **tables):
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "records.npz", **own)
    (folder / "model.py").write_text(MODEL % (width, width))
    spec = {
        "data": {"source": "records.npz"},
        "model": {"name": "model.py:build"},
        "federation": {"local_epochs": 10, "batch_size": 150, "learning_rate": RATE},
        "membership": {"reference_models": 0},
        "policy": {"max_auc": 0.6},
    }
    return write_spec(folder / "site.toml", spec | tables)


def open_site(recording, spec, name="north"):
    return opening.open_site(
        Recording.open(recording), load_site_spec(spec), Cache().data_folder, name
    )


def audit_at(recording, spec, name="north"):
    with Runner(Cache(), 1, "cpu") as runner:
        return audit_site(open_site(recording, spec, name), load_site_spec(spec), runner)


def verdicts(arm, question="membership"):
    return {cell.observer: cell.verdict for cell in arm.cells if cell.question == question}
