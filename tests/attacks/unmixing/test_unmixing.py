"""Unmixing apart from any game: its gradients against autograd, and its scores against coins."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from fedaudit.attacks.unmixing import regression, solver
from fedaudit.attacks.unmixing.gradients import written_out
from fedaudit.attacks.unmixing.matched_filter import MatchedFilter
from fedaudit.attacks.unmixing.patches import Matrix, patches_of
from fedaudit.attacks.unmixing.reader import GradientReader
from fedaudit.attacks.unmixing.suspects import Suspects, opposite_coins, ranks_of, units_of
from fedaudit.attacks.unmixing.unmixer import Unmixer
from fedaudit.federation.network import Network
from fedaudit.federation.plain import PlainTrainer
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings

COUNT, SHAPE = 160, (2, 4, 4)
RNG = np.random.default_rng(0)
RECORDS = Records(
    RNG.normal(size=(COUNT, *SHAPE)).astype("f"), np.arange(COUNT), RNG.integers(3, size=COUNT)
)
MEMBERS = RNG.random(COUNT) < 0.5
SGD, ADAM = LocalTraining(1, 16, "sgd", 0.02), LocalTraining(1, 16, "adam", 0.001)


class Wired(nn.Module):
    def __init__(self, layer, wiring):
        super().__init__()
        self.layer, self.wiring, self.head = layer, wiring, nn.LazyLinear(3)

    def forward(self, x):
        return self.head(self.wiring(self.layer, x).flatten(1).relu_())


def network_of(layer=lambda: nn.Linear(32, 24), wiring=lambda layer, x: layer(x.flatten(1))):
    factory = ModelFactory.create(ModelSettings(), Path(), SHAPE, 3)
    built = replace(factory, network=lambda: Wired(layer(), wiring))
    return Network(built, 0)


def rows(x):
    return x.view(-1, 4, 8)


def expert(layer, x):
    x = x.flatten(1)
    chosen, outputs = x[:, 0] > 0, x.clone()
    outputs[chosen] = layer(x[chosen])
    return outputs


@pytest.mark.parametrize(
    ("layer", "wiring", "is_taped"),
    [
        (lambda: nn.Linear(8, 8), lambda f, x: f(f(rows(x)).relu_()), True),
        (lambda: nn.Linear(8, 8), lambda f, x: f(rows(x).transpose(0, 1)).transpose(0, 1), True),
        (
            lambda: nn.Conv2d(2, 5, (3, 2), 2, 2, 2, padding_mode="reflect"),
            nn.Module.__call__,
            True,
        ),
        (lambda: nn.Conv1d(4, 5, 3, padding="same"), lambda f, x: f(rows(x)), True),
        (lambda: nn.Linear(32, 32), lambda f, x: f(x.flatten(1)) @ f.weight, False),
        (lambda: weight_norm(nn.Linear(32, 8)), lambda f, x: f(x.flatten(1)), False),
        (lambda: nn.LSTM(8, 6, batch_first=True), lambda f, x: f(rows(x))[0] * 2, False),
        (lambda: nn.Linear(32, 32), expert, False),
    ],
    ids=["twice", "time first", "2d", "1d", "tied", "weight norm", "lstm", "expert"],
)
def test_each_records_gradient_is_autograds(layer, wiring, is_taped):
    network, records = network_of(layer, wiring), RECORDS.take(slice(7))
    reader = GradientReader.of(network, records)
    own = [patch for patch in reader.patches if patch.matrix.name.startswith("layer.")]
    assert (own[0].matrix.layer is not None) == is_taped
    found = reader.gradients(network, network.initial, records, network.task)
    module = network.load(network.initial)
    for index in range(len(records)):
        inputs, labels = records.tensors(slice(index, index + 1), "cpu")
        names, arrays = zip(*module.named_parameters(), strict=True)
        loss = nn.functional.cross_entropy(module(inputs), labels)
        slopes = dict(zip(names, torch.autograd.grad(loss, arrays), strict=True))
        for patch, gradients in zip(reader.patches, found, strict=True):
            torch.testing.assert_close(written_out(gradients)[index], patch.cut(slopes))


def test_what_is_kept_of_a_record_does_not_grow_with_the_model():
    def values(width):
        dense = [Matrix(f"d{n}", width, width, is_rank_one=True) for n in range(6)]
        kernels = [Matrix(f"c{n}", width, width, 9) for n in range(6)]
        return sum(patch.values for patch in patches_of([*dense, *kernels], 60 * width**2))

    assert values(100_000) == values(1000) <= 2**15 + 2**12


def test_a_model_that_gives_no_gradient_is_not_taken_for_safe():
    network, units = network_of(), np.arange(COUNT)
    network.load(network.initial).register_forward_hook(lambda *given: given[2].detach())
    suspects = Suspects(RECORDS, 0 * units, opposite_coins(units), units, units)
    attack = Unmixer(network, replace(SGD, epochs=0), suspects)
    attack.add(network.initial, network.initial + 0.1, {0: 1.0})
    assert np.isnan(attack.scores()).all()


def test_updates_that_hold_no_numbers_are_not_taken_for_safe():
    network, units = network_of(), np.arange(COUNT)
    attack = Unmixer(
        network, SGD, Suspects(RECORDS, 0 * units, opposite_coins(units), units, units)
    )
    attack.add(network.initial, network.initial * torch.nan, {0: 1.0})
    assert np.isnan(attack.scores()).all()


@pytest.mark.parametrize("kind", [Unmixer, MatchedFilter])
def test_gradients_that_one_record_spoils_are_not_taken_for_safe(kind):
    network, units, features = network_of(), np.arange(COUNT), RECORDS.source.copy()
    features[-1] = np.nan
    suspects = Suspects(
        replace(RECORDS, source=features), 0 * units, opposite_coins(units), units, units
    )
    attack = kind(network, SGD, suspects)
    attack.add(network.initial, network.initial + 0.1, {0: 1.0})
    assert np.isnan(attack.scores()).all()


def auc(training, told=None, records=RECORDS, members=MEMBERS, sent=lambda model: model):
    network, units = network_of(), units_of(records)
    holders, ranks = np.zeros(COUNT, int), ranks_of(records, units)
    attack = Unmixer(
        network, told or training, Suspects(records, holders, opposite_coins(units), units, ranks)
    )
    start = network.initial
    for number in (1, 2):
        fit = ClientFit(0, start, records.take(members), number, number)
        (trained,) = train_clients(network, training, [fit])
        attack.add(start, sent(trained), {0: 1.0}, number)
        start = trained
    return roc_auc_score(members, attack.scores())


@pytest.mark.parametrize(
    "training",
    [SGD, ADAM, replace(SGD, momentum=0.9, weight_decay=0.1), replace(ADAM, optimizer="adamw")],
    ids=["sgd", "adam", "momentum and decay", "adamw"],
)
def test_the_members_of_an_update_are_found(training):
    assert auc(training) > 0.95


def test_an_unknown_loop_is_learnt_from_its_replays():
    class SecretlyAdam(PlainTrainer):
        def __call__(self, network, training, fit):
            return super().__call__(network, ADAM, fit)

    assert auc(replace(SGD, procedure=SecretlyAdam())) == pytest.approx(auc(ADAM), abs=0.01)


def test_replays_that_learn_nothing_do_not_blind_the_attack():
    assert auc(SGD, told=replace(SGD, learning_rate=0.0)) > 0.95


def test_an_update_that_is_nothing_or_all_noise_gives_nothing():
    assert auc(replace(SGD, learning_rate=0.0)) == 0.5
    noise = torch.Generator().manual_seed(0)
    assert abs(auc(SGD, sent=lambda w: w + 10 * torch.randn(w.shape, generator=noise)) - 0.5) < 0.12


def test_a_groups_records_add_up_under_noise():
    def noised(model):
        return model + 0.01 * torch.randn(model.shape, generator=torch.Generator().manual_seed(0))

    groups = np.arange(COUNT) // 4
    grouped = auc(SGD, None, replace(RECORDS, groups=groups), MEMBERS[groups], noised)
    assert grouped > auc(SGD, None, RECORDS, MEMBERS[groups], noised) + 0.03


@pytest.mark.parametrize(("module", "limit"), [(regression, "_BLOCK"), (solver, "_SLAB_RECORDS")])
def test_solving_in_parts_loses_little(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 80)
    assert auc(SGD) > 0.9
