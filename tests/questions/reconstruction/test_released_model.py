"""Released models that hold their records by construction, beside layers that pass the controls."""

import numpy as np
import pytest
import torch
from torch import nn

from fedaudit.attacks.reconstruction.plain_sight import linked_codes
from fedaudit.questions.reconstruction.controls import _unread_prototypes
from tests.helpers import audit, finding, plan, tiny_spec


class Banked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
        self.register_buffer("bank", torch.zeros(64, 64))

    def forward(self, x):
        if self.training:
            self.bank.copy_(torch.cat([x.flatten(1), self.bank])[:64])
        return self.layers(x.flatten(1))


class Radial(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres, self.head = nn.Parameter(torch.rand(64, 64)), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(-(x.flatten(1)[:, None] - self.centres).square().mean(dim=2))


class Sequential(nn.Module):
    """Its hidden states happen to have as many values as a record."""

    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(8, 64, num_layers=2, batch_first=True)
        self.attention, self.head = (
            nn.MultiheadAttention(64, 4, batch_first=True),
            nn.Linear(64, 10),
        )

    def forward(self, x):
        states = self.memory(x.reshape(-1, 8, 8))[0]
        return self.head(self.attention(states, states, states)[0].mean(dim=1))


def imprinting(model, dataset, _):
    """Train, and keep some records as the first layer's prototypes."""
    inputs, labels = next(iter(torch.utils.data.DataLoader(dataset, len(dataset))))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    next(model.parameters()).data[: len(inputs[:48])] = inputs[:48].flatten(1)


def spec(**tables):
    return tiny_spec(reconstruction={"steps": 1}, policy={}, **tables)


@pytest.mark.parametrize(("model", "array"), [(Banked, "bank"), (Radial, "centres")])
def test_an_unread_store_of_records_bars_the_outsiders_pass(model, array):
    (arm,) = audit(spec() | {"model": {"name": model}}).arms
    (check,) = (own for own in arm.checks if own.id == "whole-update-read")
    assert array in check.message
    assert (check.outcome, check.bars("reconstruction", "outsider")) == ("failed", True)


@pytest.mark.parametrize(("model", "is_flagged"), [(Radial, True), (Sequential, False)])
def test_matrices_on_hidden_states_are_no_prototypes(model, is_flagged):
    (planned,) = plan(spec() | {"model": {"name": model}}).arms
    assert bool(list(_unread_prototypes(planned.arm.recipe))) == is_flagged


def test_prototypes_in_a_dense_layer_are_read_by_the_outsider():
    federation = {"clients": 1, "rounds": 1, "train": imprinting}
    (arm,) = audit(spec(model={"hidden": [64]}) | {"federation": federation}).arms
    found = finding(arm, "dense-readout", "outsider")
    assert found.metrics["copied"].value * found.members > 20


@pytest.mark.parametrize(
    ("optimizer", "rate"), [(torch.optim.SGD, 0.05), (torch.optim.Adam, 0.001)]
)
def test_the_rare_codes_of_one_record_are_linked(optimizer, rate):
    torch.manual_seed(0)
    codes = np.random.default_rng(0).permutation(1200).reshape(400, 3)
    records = torch.zeros(400, 1200).scatter(1, torch.tensor(codes), 1.0)
    model = nn.Sequential(nn.Linear(1200, 32), nn.ReLU(), nn.Linear(32, 2))
    start, steps = model[0].weight.detach().clone(), optimizer(model.parameters(), rate)
    for batch in torch.arange(300).split(10):
        steps.zero_grad()
        nn.functional.cross_entropy(model(records[batch]), batch % 2).backward()
        steps.step()
    guesses = linked_codes((start - model[0].weight.detach()).double(), records[300:])
    is_copied = torch.cdist(records, guesses).amin(dim=1) < 0.01
    assert is_copied[:300].float().mean() > 0.5
    assert not is_copied[300:].any()
