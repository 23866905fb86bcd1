"""What DP-SGD really does at a client, against what its accountant is told."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator, train_clients
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.privacy.accounting import Releases, epsilon_of
from fedaudit.privacy.gradients import passes
from fedaudit.privacy.randomness import SeededRandomness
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
    monkeypatch.setattr(passes, "_MOST_RECORDS", 3)
    torch.testing.assert_close(update(defense, setup, records(30)), whole)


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


def test_with_records_as_the_unit_a_group_has_its_own_larger_epsilon():
    setup, defense = setup_of(rounds=5, batch_size=10), DPSGD(noise_multiplier=2.0, unit="record")
    record, group, replaced = defense.guarantees(replace(setup, largest_group=4))
    assert (record.unit, group.unit, replaced.relation) == ("record", "group", "replace")
    assert group.epsilon > 4 * record.epsilon
    assert "up to 4" in defense.caveats(replace(setup, largest_group=4))[0]


def test_a_round_is_the_one_that_opacus_takes_with_the_same_batches_and_noise(monkeypatch):
    setup, held = setup_of((40,), model_of(hidden=[16]), batch_size=8, **SGD), records(40)
    defense, network = DPSGD(clip_norm=0.7, noise_multiplier=0.8), Network(setup.model, 0)
    (plan,) = defense.in_training(LocalTraining.of(setup.federation), setup).procedure.plans
    module = GradSampleModule(network.load(network.initial).train())
    optimizer = DPOptimizer(
        torch.optim.SGD(module.parameters(), 1.0),
        noise_multiplier=0.8,
        max_grad_norm=0.7,
        expected_batch_size=8,
    )
    draws, noise = SeededRandomness(0, torch.device("cpu")), iter(())
    monkeypatch.setattr(
        "opacus.optimizers.optimizer._generate_noise",
        lambda std, reference, **_: std * next(noise).view_as(reference),
    )
    for _ in range(plan.steps):
        inputs, labels = network.batch(held, draws.poisson_sample(40, plan.rate))
        parts = draws.normal(network.layout.size).split([p.numel() for p in module.parameters()])
        noise = iter(parts)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(inputs.requires_grad_()), labels).backward()
        optimizer.step()
    torch.testing.assert_close(update(defense, setup, held), network.read() - network.initial)


def pull_of_twelve_copies(unit=None, groups=None, largest_group=None):
    """Return how far twelve equal records move a step's sum, in clip norms."""
    setup = setup_of((12,), largest_group=largest_group, batch_size=12, **SGD)
    held = replace(records(1).take(np.zeros(12, int)), groups=groups)
    defense = DPSGD(clip_norm=0.01, noise_multiplier=0.0, unit=unit)
    return float(update(defense, setup, held).norm()) * 12 / 0.01


def test_the_unit_is_the_patient_or_else_a_record_with_its_copies():
    assert pull_of_twelve_copies() == pytest.approx(1, rel=1e-3)
    assert pull_of_twelve_copies(None, np.arange(12) % 3, 4) == pytest.approx(3, rel=1e-3)
    assert pull_of_twelve_copies("record", np.arange(12) % 3, 4) == pytest.approx(12, rel=1e-3)


def test_a_patients_epsilon_is_planned_on_patients_whatever_their_number_of_records():
    setup = setup_of((400,), largest_group=23, rounds=3, batch_size=25)
    claim = DPSGD(noise_multiplier=2.0).guarantees(replace(setup, client_groups=(100,)))[0]
    assert (claim.unit, claim.epsilon) == ("group", epsilon_of(Releases(12, 1 / 4), 2.0, 1e-5))
    assert "malicious-server" in claim.observers
    assert "data.group" in str(DPSGD(epsilon=1.0, unit="group").faults(setup_of()))


SHARED = SGD | {"secure_aggregation": True}


@pytest.mark.parametrize(
    ("keys", "colluders", "honest"), [({}, 0, 5), ({}, 2, 4), ({"min_clients": 4}, 0, 3)]
)
def test_the_honest_sites_add_the_full_noise_between_them_at_one_scale(keys, colluders, honest):
    sizes, model = (5, 10, 20, 40, 80, 160), model_of((100,), hidden=[100])
    setup = setup_of(sizes, model, colluders=colluders, **SHARED)
    defense = DPSGD(noise_multiplier=3.0, shared_noise=True, **keys)
    (round_,) = Simulator(Network(model, 0), setup, [records(0, 100)] * 6, 0, [defense])
    in_the_sum = (round_.sent - round_.before) * torch.tensor(round_.counts)[:, None]
    assert in_the_sum.std(1).tolist() == pytest.approx([3 / honest**0.5] * 6, rel=0.03)
    epsilons = {}
    for claim in reversed(defense.guarantees(setup)):
        if claim.relation == "add-or-remove":
            epsilons |= {o: min(claim.epsilon, epsilons.get(o, np.inf)) for o in claim.observers}
    fewest = keys.get("min_clients", 6)
    faced = {"participant": honest, "outsider": fewest, "server": fewest - colluders}
    for observer, sites in (faced | {"malicious-server": 1}).items():
        expected = epsilon_of(Releases(1), 3 * (sites / honest) ** 0.5, 1e-5)
        assert epsilons[observer] == pytest.approx(expected)


@pytest.mark.parametrize(("keys", "is_opened"), [({}, False), ({"min_clients": 3}, True)])
def test_a_sum_that_lacks_a_sites_noise_is_not_opened(keys, is_opened):
    setup, defense = setup_of(**SHARED), DPSGD(epsilon=1.0, shared_noise=True, **keys)
    simulator = Simulator(Network(setup.model, 0), setup, [records(9)] * 4, 0, [defense])
    round_ = simulator.aggregate(1, [0, 1, 2], simulator.train(1, [0, 1, 2]))
    assert (round_.unmasked(0) is not None) == is_opened
    assert round_.after.equal(round_.before) != is_opened


@pytest.mark.parametrize(
    "keys",
    [
        {"secure_aggregation": False},
        {"optimizer": "adam"},
        {"momentum": 0.9},
        {"local_epochs": 2},
        {"max_grad_norm": 1.0},
        {"schedule": "cosine"},
        {"local_layers": ["output"]},
        {"client_sampling": "poisson", "client_fraction": 0.9},
    ],
)
def test_shared_noise_is_refused_outside_its_conditions(keys):
    defense = DPSGD(noise_multiplier=1.0, shared_noise=True)
    assert not defense.faults(setup_of(**SHARED))
    (fault,) = defense.faults(setup_of(**SHARED | keys))
    assert fault.place == "shared_noise"
    assert fault.cause in defense.guarantees(setup_of(**SHARED | keys)).reason


def test_the_served_model_can_be_the_mean_of_the_last_global_models():
    setup = setup_of((9, 9), rounds=5, average_last=3)
    simulator = Simulator(Network(setup.model, 0), setup, [records(9)] * 2, 0)
    models = torch.cat([round_.after for round_ in simulator])
    torch.testing.assert_close(simulator.served[0], models[2:].mean(0))
