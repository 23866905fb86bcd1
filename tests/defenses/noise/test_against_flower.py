"""`global-dp` against the wrapper that it stands for, with the same noise on both sides."""

from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt
from flwr.supercore.task_identity import TaskIdentity

from fedaudit.defenses.global_dp import GlobalDP
from fedaudit.federation.aggregation import Aggregator, Updates
from fedaudit.federation.layout import Layout
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from tests.defenses.noise.support import setup_of
from tests.flower.support import LocalGrid, initial, plain, record, wander

COUNTS = (10, 20, 70)
STRATEGIES = {
    "fedavg": (flower.FedAvg, {}),
    "fedavgm": (flower.FedAvgM, {"server_learning_rate": 0.1, "server_momentum": 0.5}),
    "fedmedian": (flower.FedMedian, {}),
    "fedprox": (flower.FedProx, {"proximal_mu": 0.5}),
    "fedopt": (FedOpt, {}),
    "fedadam": (flower.FedAdam, {}),
    "fedyogi": (flower.FedYogi, {}),
}


def tensors(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


@pytest.fixture(autouse=True)
def _same_noise(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr(np.random, "normal", np.random.default_rng(0).normal)


def both(aggregator, start, train, rounds, noise=0.3):
    """Flower's last model and ours, as arrays by name. `train` gives None for a silent client."""
    kind, keys = STRATEGIES[aggregator]
    # Of `wander`'s updates, whose norms are near 3.7, some are clipped and some are not.
    wrapper = flower.DifferentialPrivacyServerSideFixedClipping(
        kind(fraction_evaluate=0.0, **keys), noise, 3.5, len(COUNTS)
    )
    theirs = wrapper.start(LocalGrid(train, counts=COUNTS), record(start), num_rounds=rounds).arrays

    setup = setup_of(COUNTS, aggregator=aggregator)
    defense = GlobalDP(clip_norm=3.5, noise_multiplier=noise)
    aggregate = Aggregator(
        setup.federation, [defense.in_aggregation(setup, np.random.default_rng(0))]
    )
    layout = Layout.of_arrays(tensors(start))
    model = layout.pack(tensors(start))
    for number in range(1, rounds + 1):
        arrays = {name: array.numpy() for name, array in layout.unpack(model).items()}
        sent = {n: own for n in range(3) if (own := train(n, number, arrays)) is not None}
        rows = torch.stack([layout.pack(tensors(own)) for own in sent.values()])
        counts = [COUNTS[node] for node in sent]
        model = aggregate(Updates.by_count(number, layout, model, list(sent), rows, counts))
    return plain(theirs), {name: view.numpy() for name, view in layout.views(model).items()}


def assert_close(theirs, ours):
    for name, array in theirs.items():
        np.testing.assert_allclose(ours[name], array, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("aggregator", STRATEGIES)
def test_three_rounds_match(aggregator):
    assert_close(*both(aggregator, plain(initial()), wander, 3))


def test_a_silent_client_leaves_the_noise_as_planned():
    def train(node, number, arrays):
        return wander(node, number, arrays) if node else None

    assert_close(*both("fedavg", plain(initial()), train, 2))


def test_a_count_of_batches_uses_up_the_clip_norm_and_voids_the_epsilon():
    def train(node, number, arrays):
        return wander(node, number, arrays) | {"num_batches_tracked": np.array(50)}

    start = plain(initial()) | {"num_batches_tracked": np.array(0)}
    theirs, ours = both("fedavg", start, train, 1, noise=0.0)
    assert_close(theirs, ours)
    assert np.linalg.norm(ours["weight"]) < 3.5 / 10

    model = ModelFactory.create(ModelSettings(name="resnet18"), Path(), (1, 8, 8), 3)
    refusal = GlobalDP(noise_multiplier=1.0).guarantees(setup_of(model=model))
    assert "num_batches_tracked" in refusal.reason
