"""`global-dp` against the wrapper that it stands for, with the same noise on both sides."""

import numpy as np
import pytest
import torch
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt
from flwr.supercore.task_identity import TaskIdentity

from fedaudit.defenses.global_dp import GlobalDP
from fedaudit.federation.aggregation import Aggregator, Updates
from fedaudit.federation.layout import Layout
from tests.defenses.noise.support import setup_of
from tests.flower.support import LocalGrid, initial, plain, wander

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


@pytest.mark.parametrize("aggregator", STRATEGIES)
def test_three_rounds_match(aggregator, monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr(np.random, "normal", np.random.default_rng(0).normal)
    kind, keys = STRATEGIES[aggregator]
    # Of these updates, whose norms are near 3.7, some are clipped and some are not.
    wrapper = flower.DifferentialPrivacyServerSideFixedClipping(
        kind(fraction_evaluate=0.0, **keys), 0.3, 3.5, len(COUNTS)
    )
    theirs = wrapper.start(LocalGrid(counts=COUNTS), initial(), num_rounds=3).arrays

    setup = setup_of(COUNTS, aggregator=aggregator)
    defense = GlobalDP(clip_norm=3.5, noise_multiplier=0.3)
    aggregate = Aggregator(
        setup.federation, [defense.in_aggregation(setup, np.random.default_rng(0))]
    )
    layout = Layout.of_arrays(tensors(plain(initial())))
    model = layout.pack(tensors(plain(initial())))
    for number in (1, 2, 3):
        arrays = {name: view.numpy() for name, view in layout.views(model).items()}
        sent = torch.stack([layout.pack(tensors(wander(n, number, arrays))) for n in range(3)])
        model = aggregate(Updates.by_count(number, layout, model, range(3), sent, COUNTS))
    torch.testing.assert_close(model, layout.pack(tensors(plain(theirs))), atol=1e-5, rtol=1e-5)
