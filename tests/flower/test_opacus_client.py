"""A client in the shape of Flower's Opacus example: a new engine, and its own ε, in each round."""

import numpy as np
import pytest
import torch
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server.strategy import FedAvg
from opacus import PrivacyEngine
from opacus.accountants import PRVAccountant
from torch import nn
from torch.utils.data import DataLoader

import fedaudit
from fedaudit.federation.recording.reader import Recording
from fedaudit.flower import SiteRecorder
from fedaudit.privacy.ledger_check import verify
from fedaudit.privacy.ledger_format import read_ledger
from tests.flower.support import NAMES, LegacyGrid

ROUNDS = 3
IMAGES = torch.rand(64, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))


def arrays_of(model):
    return [array.numpy() for array in model.state_dict().values()]


class Hospital(NumPyClient):
    def __init__(self, ledger, noise, printed):
        self.ledger, self.noise, self.printed = ledger, noise, printed

    def fit(self, parameters, config):
        model, engine = network(), PrivacyEngine(accountant="rdp")
        names = model.state_dict()
        model.load_state_dict(dict(zip(names, map(torch.tensor, parameters), strict=True)))
        items = [{"img": image, "label": row % 10} for row, image in enumerate(IMAGES)]
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9),
            data_loader=DataLoader(items, batch_size=32, shuffle=True),
            noise_multiplier=self.noise,
            max_grad_norm=1.0,
        )
        with fedaudit.opacus_round(model, ledger=self.ledger, rounds=ROUNDS):
            for batch in loader:
                optimizer.zero_grad()
                nn.CrossEntropyLoss()(model(batch["img"]), batch["label"]).backward()
                optimizer.step()
        self.printed.append(engine.get_epsilon(1e-5))
        return arrays_of(model), len(items), {}

    def evaluate(self, parameters, config):
        return 2.3, 16, {"accuracy": 0.1}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_site_gets_the_epsilon_of_the_whole_run_and_not_of_one_round(tmp_path):
    noises, printed = (1.0, 1.5, 1.0), [[], [], []]

    def client(context):
        node = context.node_id
        return Hospital(tmp_path / f"{NAMES[node]}.ledger", noises[node], printed[node]).to_client()

    grid = LegacyGrid()
    grid.app = ClientApp(client, [SiteRecorder(tmp_path, sites=3, rounds=ROUNDS)])
    grid.serve(FedAvg(initial_parameters=ndarrays_to_parameters(arrays_of(network()))), ROUNDS)
    for name, noise, of_rounds in zip(NAMES[:2], noises, printed, strict=False):
        entries = read_ledger(tmp_path / f"{name}.ledger").entries
        recording = Recording.open(tmp_path / f"{name}-run-1")
        assert "accuracy" in verify(entries, recording, 0).faults[0]
        (claim,) = verify(entries, recording, 0, ["eval_loss", "accuracy"]).guarantees
        reference = PRVAccountant()
        reference.history = [(noise, 0.5, 2 * ROUNDS)]
        assert claim.epsilon == pytest.approx(reference.get_epsilon(1e-5, eps_error=0.05), abs=0.1)
        assert claim.epsilon > 1.3 * np.max(of_rounds)
