"""What DP-SGD really does at a client, against what its accountant is told."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from fedaudit.defenses.dp import private_training, record_gradients
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator, train_clients
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.privacy.accounting import Releases, epsilon_of
from fedaudit.support.seeding import derive_seed
from tests.defenses.noise.support import setup_of

SGD = {"optimizer": "sgd", "learning_rate": 1.0}


def model_of(shape=(5,), base=Path(), **keys):
    return ModelFactory.create(ModelSettings(**keys), base, shape, 3)


def records(count, width=5, scale=1.0):
    rng = np.random.default_rng(0)
    features = scale * rng.standard_normal((count, width), np.float32)
    return Records(features, np.arange(count), rng.integers(3, size=count))


def update(defense, setup, held):
    network, training = Network(setup.model, 0), LocalTraining.of(setup.federation)
    if defense:
        training = defense.in_training(training, setup)
    task = ClientFit(0, network.initial, held, seed=0)
    return train_clients(network, training, [task])[0] - network.initial


@pytest.mark.parametrize("held", [64, 20, 0])
def test_the_noise_follows_the_planned_size_whatever_the_client_holds(held):
    setup = setup_of((64,), model_of((100,), hidden=[100]), batch_size=16, local_epochs=2, **SGD)
    step = update(DPSGD(clip_norm=0.01, noise_multiplier=3.0), setup, records(held, 100))
    assert step.std() == pytest.approx(8**0.5 * 3 * 0.01 / 16, rel=0.03)


@pytest.mark.parametrize("scale", [1e3, 1e38])
def test_one_record_moves_a_step_by_at_most_the_clip_norm(scale):
    setup, defense = (
        setup_of((10,), batch_size=10, **SGD),
        DPSGD(clip_norm=0.5, noise_multiplier=1.0),
    )
    held = records(10)
    held.source[9] *= scale
    network = Network(setup.model, 0)
    held.labels[9] = network.logits(network.initial, held)[9].argmin()
    moved = (update(defense, setup, held) - update(defense, setup, held.take(slice(9)))).norm()
    assert moved <= 1.0001 * 0.5 / 10
    assert scale > 1e3 or moved > 0.999 * 0.5 / 10


@pytest.mark.parametrize(
    "keys", [SGD | {"aggregator": "fedprox", "weight_decay": 0.1, "momentum": 0.5}, {}]
)
def test_without_noise_or_clipping_a_full_batch_is_ordinary_training(keys):
    setup = setup_of((12,), batch_size=12, local_epochs=3, **keys)
    private = update(DPSGD(clip_norm=1e6, noise_multiplier=0.0), setup, records(12))
    torch.testing.assert_close(private, update(None, setup, records(12)))


def test_cutting_a_batch_into_parts_changes_nothing(monkeypatch):
    setup, defense = setup_of((30,), batch_size=10, **SGD), DPSGD(noise_multiplier=1.0)
    whole = update(defense, setup, records(30))
    monkeypatch.setattr(record_gradients, "_MOST_RECORDS", 3)
    torch.testing.assert_close(update(defense, setup, records(30)), whole)


def test_batches_are_drawn_by_independent_coins():
    plan = private_training.ClientPlan(steps=4000, rate=0.2, expected_batch=4, noise_multiplier=1)
    batches = list(private_training.poisson_batches(20, plan, seed=0))
    assert np.bincount(np.concatenate(batches)) / 4000 == pytest.approx(0.2, abs=0.025)
    assert np.var(list(map(len, batches))) == pytest.approx(20 * 0.2 * 0.8, rel=0.1)


def test_the_accountant_is_told_the_steps_that_are_taken_and_the_worst_client_counts():
    setup = setup_of((40, 400), rounds=3, local_epochs=2, batch_size=16)
    training = LocalTraining.of(setup.federation)
    fixed = DPSGD(noise_multiplier=1.5)
    small, large = fixed.in_training(training, setup).procedure.plans
    assert (small.steps, small.rate, large.steps, large.rate) == (6, 1 / 3, 50, 1 / 25)
    assert fixed.guarantees(setup)[0].epsilon == epsilon_of(Releases(18, 1 / 3), 1.5, 1e-5)
    for plan in DPSGD(epsilon=2.0).in_training(training, setup).procedure.plans:
        spent = epsilon_of(Releases(3 * plan.steps, plan.rate), plan.noise_multiplier, 1e-5)
        assert 1.98 < spent <= 2


@pytest.mark.parametrize("topology", ["server", "ring"])
def test_a_client_reports_its_planned_size(topology):
    setup = setup_of((8,) * 4, topology=topology)
    clients = [records(count) for count in (8, 7, 3, 8)]
    defenses = [DPSGD(noise_multiplier=1.0)]
    (round_,) = Simulator(Network(setup.model, 0), setup, clients, 0, defenses)
    assert round_.counts == (8, 8, 8, 8)


def test_a_group_has_its_own_larger_epsilon():
    setup, defense = setup_of(rounds=5, batch_size=10), DPSGD(noise_multiplier=2.0)
    record, group, replaced = defense.guarantees(replace(setup, largest_group=4))
    assert (record.unit, group.unit, replaced.relation) == ("record", "group", "replace")
    assert group.epsilon > 4 * record.epsilon
    assert "up to 4" in defense.caveats(replace(setup, largest_group=4))[0]


def test_a_round_is_the_one_that_opacus_takes_with_the_same_batches_and_noise():
    setup, held = setup_of((40,), model_of(hidden=[16]), batch_size=8, **SGD), records(40)
    defense, network = DPSGD(clip_norm=0.7, noise_multiplier=0.8), Network(setup.model, 0)
    (plan,) = defense.in_training(LocalTraining.of(setup.federation), setup).procedure.plans
    module = GradSampleModule(network.load(network.initial).train())
    optimizer = DPOptimizer(
        torch.optim.SGD(module.parameters(), 1.0),
        noise_multiplier=0.8,
        max_grad_norm=0.7,
        expected_batch_size=8,
        generator=torch.Generator().manual_seed(derive_seed(0, "noise")),
    )
    for batch in private_training.poisson_batches(40, plan, seed=0):
        inputs, labels = network.batch(held, batch)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(inputs.requires_grad_()), labels).backward()
        optimizer.step()
    torch.testing.assert_close(update(defense, setup, held), network.read() - network.initial)
