"""The digest of code in memory changes with all that it refers to, and with nothing else."""

import sys

import pytest

from fedaudit.support.snapshot import Snapshot

CELL = """
import functools
import numpy as np
import torch
from torch import nn

WIDTH, TABLE, OPTIONS, UNUSED = 8, np.zeros(3), {"names": {"a", "b"}}, 1
WEIGHT = torch.ones(2, dtype=torch.bfloat16)

@functools.cache
def helper():
    return 0.1

class Net(nn.Module):
    factor = 2.0

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, WIDTH)

    @property
    def shift(self):
        return 3.0

    @torch.no_grad()
    def forward(self, x, power=4):
        return [self.layer(x).relu() * TABLE[0] * helper() for _ in OPTIONS]

def make(rate):
    return lambda: (Net(), rate, WEIGHT, torch.tanh)

build = functools.partial(make(0.5))
"""


def notebook(cell=CELL, file="<cell 1>"):
    names = {"__name__": "__main__"}
    exec(compile(cell, file, "exec"), names)
    return names


def digest(names):
    return Snapshot.of(names["build"]).digest


def test_a_cell_that_is_run_again_or_moved_keeps_its_digest():
    moved = notebook(f"# A comment.\n\n{CELL}\nUNUSED = 2", "<cell 9>")
    assert digest(notebook()) == digest(moved)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 8,", "= 9,"),
        ("make(0.5)", "make(0.6)"),
        ("return 0.1", "return 0.2"),
        ("factor = 2.0", "factor = 2.5"),
        ("return 3.0", "return 3.5"),
        ("power=4", "power=5"),
        ("relu()", "tanh()"),
        ("torch.tanh", "torch.sigmoid"),
        ("* helper()", "+ helper()"),
        ('"b"', '"c"'),
    ],
)
def test_an_edit_changes_it(old, new):
    assert old in CELL
    assert digest(notebook()) != digest(notebook(CELL.replace(old, new)))


@pytest.mark.parametrize(
    "change", ["TABLE[2] = 1", "WEIGHT[1] = 2", "OPTIONS['names'].add('c')", "Net.factor = 1"]
)
def test_a_change_in_place_changes_it(change):
    names = notebook()
    before = digest(names)
    exec(change, names)
    assert digest(names) != before


def test_a_module_is_known_by_its_weights_and_its_attributes():
    def network(change=""):
        cell = "torch.manual_seed(0)\nbuild = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1))"
        return digest(notebook(f"{CELL}\n{cell}\n{change}"))

    changes = ["", "build[1].p = 0.2", "build[0].bias.data += 1", "build.requires_grad_(False)"]
    assert len(set(map(network, changes))) == len(changes)
    assert network() == network()


def test_a_users_module_goes_as_it_is_in_memory(tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text("RATE = 1\n")
    (tmp_path / "own_late.py").write_text("RATE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = notebook(
        "import own_settings\ndef build():\n    import own_late\n    return own_settings"
    )
    first = digest(names)
    names["own_settings"].RATE = "changed in memory"
    second = Snapshot.of(names["build"])
    (tmp_path / "own_late.py").write_text("RATE = 2\n")
    third = digest(names)
    del sys.modules["own_settings"]
    assert len({first, second.digest, third}) == 3
    assert b"changed in memory" in second.pickled
