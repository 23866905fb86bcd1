import pytest
import torch
from torch.nn import functional

from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.unlearning.fisher import fisher_of
from fedaudit.unlearning.rapid_retrain import PreconditionedTrainer
from tests.unlearning.federations import make_clients, make_network

AWKWARD_MODEL = """
from torch import nn

class Awkward(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.twice, self.unused = nn.Linear(16, 16), nn.Linear(2, 2)
        self.last = nn.Linear(16, classes)

    def forward(self, inputs):
        hidden = self.twice(self.twice(inputs.flatten(1)).tanh())
        return self.last(hidden if hidden.isfinite().all() else -hidden)

def build(input_shape, num_classes):
    return Awkward(num_classes)
"""


def single_gradients(network, weights, records):
    module, rows = network.load(weights), []
    parameters = [p for p in module.parameters() if p.requires_grad]
    for inputs, label in zip(*records.tensors(slice(None), network.device), strict=True):
        loss = functional.cross_entropy(module(inputs[None]), label[None])
        parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
        rows.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(rows)


@pytest.mark.parametrize(
    "model",
    [
        {"hidden": [8, 8], "dropout": 0.5},
        {"hidden": [8], "freeze": ["dense1"]},
        {"name": "cnn", "channels": [2], "norm": "batch"},
        {"name": "awkward.py:build"},
    ],
)
def test_the_fisher_is_the_mean_square_of_single_records_gradients(model, tmp_path):
    (tmp_path / "awkward.py").write_text(AWKWARD_MODEL)
    network, (records,) = make_network(tmp_path, **model), make_clients([12])
    expected = single_gradients(network, network.initial, records).square().mean(0)
    fisher = fisher_of(network, network.initial, records)
    flat = torch.cat([part.flatten() for part in fisher.values()])
    torch.testing.assert_close(flat, expected, rtol=1e-4, atol=1e-8)


def test_the_first_step_is_the_mean_gradient_over_the_root_of_the_fisher():
    network, (records,) = make_network(), make_clients([12])
    gradients = single_gradients(network, network.initial, records)
    expected = -0.01 * gradients.mean(0) / (gradients.square().mean(0).sqrt() + 1e-8)
    task = ClientFit(0, network.initial, records, seed=0)
    trained = PreconditionedTrainer()(network, LocalTraining(1, 12, "adam", 0.01), task)
    torch.testing.assert_close(trained - network.initial, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("class_weights", [None, (1.0, 2.0, 3.0, 4.0)])
def test_a_stack_of_unequal_clients_takes_the_steps_of_single_ones(class_weights):
    network = make_network(hidden=[8, 6], normalize={"mean": 0.2, "std": 0.5})
    training = LocalTraining(2, 8, "adam", 0.01, class_weights=class_weights)
    clients = enumerate(make_clients([5, 21, 16]))
    tasks = [ClientFit(client, network.initial, own, client) for client, own in clients]
    singly = torch.stack([PreconditionedTrainer()(network, training, task) for task in tasks])
    stacked = PreconditionedTrainer().train(network, training, tasks)
    torch.testing.assert_close(stacked, singly, rtol=1e-3, atol=1e-5)


def test_batch_norm_and_dropout_cannot_blow_a_step_up():
    network, (records,) = make_network(hidden=[32], norm="batch", dropout=0.5), make_clients([4])
    task, end = ClientFit(0, network.initial, records, 0), network.layout.parameters
    trained = PreconditionedTrainer()(network, LocalTraining(1, 4, "adam", 0.01), task)
    assert 0 < (trained - network.initial)[:end].abs().max() <= 0.0101
