"""The stack of private rounds, against the round that a site runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator
from fedaudit.privacy import simulated
from tests.defenses.noise.support import setup_of
from tests.defenses.noise.test_dp_sgd import model_of

SGD = {"optimizer": "sgd", "learning_rate": 0.1}
CNN = {"name": "cnn", "channels": [3, 4], "hidden": [5]}


@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize(
    ("shape", "model", "keys"),
    [
        ((6,), {"hidden": [5, 4], "dropout": 0.3}, SGD | {"class_weights": [1.0, 2.0, 3.0]}),
        ((6,), {"hidden": []}, {"aggregator": "fedprox", "weight_decay": 0.1}),
        ((1, 8, 8), CNN, SGD | {"augment": ["flip"], "momentum": 0.5}),
        ((2, 6, 5), CNN | {"pool_last": False}, SGD),
    ],
)
def test_a_stack_takes_the_same_steps(shape, model, keys, has_groups, monkeypatch):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((30, *shape), np.float32)
    features[7] = np.nan
    held = Records(features, np.arange(30), rng.integers(3, size=30), rng.integers(9, size=30))
    held = held if has_groups else replace(held, groups=None)
    clients = [held.take(part) for part in (slice(8), slice(8, 28), slice(28, 30), slice(0))]
    setup = setup_of(
        (8, 20, 9, 4), model_of(shape, **model), 9 if has_groups else None, batch_size=4, **keys
    )
    defense = DPSGD(noise_multiplier=0.1, clip_norm=2.0)

    def trained():
        return Simulator(Network(setup.model, 0), setup, clients, 0, [defense]).train(1, range(4))

    with monkeypatch.context() as patch:
        patch.delattr(simulated, "train_round")
        stacked = trained()
    monkeypatch.setattr(simulated, "can_stack", lambda *_: False)
    torch.testing.assert_close(stacked, trained())
