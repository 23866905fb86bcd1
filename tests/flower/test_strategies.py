"""The simulator's aggregators against Flower's own strategies, fed the same clients' models."""

import numpy as np
import pytest
from flwr.serverapp import strategy as strategies

from tests.federation.support import simulator
from tests.flower.support import LocalGrid, plain, record

SIZES = (30, 12, 5, 18)
CASES = {
    "fedavg": (strategies.FedAvg, {}, {}),
    "fedavgm": (strategies.FedAvgM, {"server_learning_rate": 0.1, "server_momentum": 0.5}, {}),
    "fedmedian": (strategies.FedMedian, {}, {}),
    "fedprox": (strategies.FedProx, {"proximal_mu": 0.5}, {}),
    "fedopt": (strategies.FedAvg, {}, {}),
    "fedopt with a rate": (
        strategies.FedAvgM,
        {"server_learning_rate": 0.7},
        {"server_learning_rate": 0.7},
    ),
    "fedadam": (strategies.FedAdam, {}, {}),
    "fedadam with settings": (
        strategies.FedAdam,
        {"eta": 0.03, "beta_1": 0.5, "beta_2": 0.9, "tau": 0.01},
        {"server_learning_rate": 0.03, "beta_1": 0.5, "beta_2": 0.9, "tau": 0.01},
    ),
    "fedyogi": (strategies.FedYogi, {}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_three_rounds_with_unequal_clients_match_flower(case):
    strategy, theirs, ours = CASES[case]
    federation = simulator(SIZES, aggregator=case.split()[0], **ours)
    rounds, layout = list(federation), federation.network.layout

    def arrays(weights):
        return {name: tensor.numpy() for name, tensor in layout.unpack(weights).items()}

    grid = LocalGrid(
        lambda node, number, _: arrays(rounds[number - 1].sent[node]), "abcd", SIZES, mods=()
    )
    released = {}
    strategy(fraction_evaluate=0.0, **theirs).start(
        grid,
        record(arrays(rounds[0].before[0])),
        num_rounds=3,
        evaluate_fn=lambda number, model: released.update({number: plain(model)}),
    )
    for round_ in rounds:
        assert (round_.after - round_.before).abs().max() > 1e-4
        for name, expected in arrays(round_.after[0]).items():
            np.testing.assert_allclose(released[round_.number][name], expected, atol=1e-5, rtol=0)
