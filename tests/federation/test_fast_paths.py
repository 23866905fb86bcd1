"""Each fast way to train an own model, against a loop that uses nothing of the trainers."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedaudit.federation.records import Records
from fedaudit.federation.simulator import choose_trainer
from fedaudit.federation.stacked.trainer import StackedTrainer
from tests.helpers import plan, tiny_spec


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 4, 3, padding=1), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(torch.flatten(functional.max_pool2d(functional.relu(self.conv(x)), 2), 1))


class Viewed(Functional):
    def forward(self, x):
        return self.head(functional.max_pool2d(self.conv(x).tanh(), 2).view(-1, 64))


class Residual(Functional):
    def forward(self, x):
        return self.head(functional.max_pool2d(self.conv(x).relu() + x, 2).flatten(1))


class Branching(Functional):
    def forward(self, x):
        return super().forward(x if x.mean() > 0 else -x)


class Frozen(Residual):
    def __init__(self):
        super().__init__()
        self.conv.requires_grad_(False)


def dense(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 10))


def simulator_of(model):
    training = {"optimizer": "sgd", "learning_rate": 0.1, "momentum": 0.5, "batch_size": 16}
    arm = plan(tiny_spec(federation=training) | {"model": {"name": model}}).arms[0].arm
    clients = [Records.of(arm.dataset, rows) for rows in arm.partition.records]
    return arm.recipe.simulator(clients, 0, "cpu")


@pytest.mark.parametrize("model", [dense, Functional, Viewed, Residual, Branching, Frozen])
def test_it_trains_as_an_ordinary_loop_does(model):
    simulator = simulator_of(model)
    network, fit = simulator.network, simulator.fit_of(1, 1)
    trained = simulator.train(1, [0, 1, 2])[1]
    module = network.load(fit.start).train()
    optimizer = torch.optim.SGD([p for p in module.parameters() if p.requires_grad], 0.1, 0.5)
    for order in fit.epoch_orders(2):
        for start in range(0, len(order), 16):
            inputs, labels = fit.records.tensors(order[start : start + 16], "cpu")
            optimizer.zero_grad()
            functional.cross_entropy(module(inputs), labels).backward()
            optimizer.step()
    assert not trained.equal(fit.start)
    torch.testing.assert_close(trained, network.read(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "is_stacked"),
    [(dense, True), (Functional, True), (Residual, False), (Branching, False)],
)
def test_only_a_plain_chain_of_known_layers_is_stacked(model, is_stacked):
    simulator = simulator_of(model)
    trainer = choose_trainer(simulator.network, simulator.training)
    assert isinstance(trainer, StackedTrainer) == is_stacked


def test_frozen_layers_see_each_record_once(monkeypatch):
    simulator, seen, convolve = simulator_of(Frozen), [], nn.Conv2d._conv_forward
    simulator.train(1, [0, 1, 2])

    def counting(self, inputs, *weights):
        seen.append(len(inputs))
        return convolve(self, inputs, *weights)

    monkeypatch.setattr(nn.Conv2d, "_conv_forward", counting)
    simulator.train(2, [0, 1, 2])
    assert seen == []
    simulator.network.logits(simulator.models[0], simulator.clients[0].features())
    assert sum(seen) == len(simulator.clients[0])
