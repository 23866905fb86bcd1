"""The trainer that a site deploys, from the outside."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import fedaudit
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.federation.network import Network
from fedaudit.federation.own_loop import ClientDataset, try_loop
from fedaudit.privacy.ledger import Ledger
from fedaudit.privacy.randomness import SecretRandomness, SeededRandomness
from fedaudit.support.settings import InMemory
from fedaudit.support.usercode import UserCode
from tests.defenses.noise.support import setup_of
from tests.defenses.noise.test_dp_sgd import SGD, records, update

CPU = torch.device("cpu")
QUIET = {"noise_multiplier": 1e-7, "clip_norm": 0.5}
X = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
Y, PATIENTS = torch.arange(12) % 3, list("aaaabbcdeeee")
DATA = TensorDataset(X, Y)


class Unread(TensorDataset):
    def __getitem__(self, index):
        raise AssertionError("A record was read.")


@pytest.fixture
def trainer(tmp_path):
    def make(defense=QUIET, federation=None, tables=None, ledger="site.ledger", **options):
        spec = {
            "federation": SGD | {"rounds": 3, "batch_size": 12} | (federation or {}),
            "defenses": [{"name": "dp-sgd", **defense}],
        }
        return fedaudit.PrivateTrainer(spec | (tables or {}), ledger=tmp_path / ledger, **options)

    return make


def seeded(build=lambda: nn.Linear(5, 3)):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def step(trainer, model=None, dataset=DATA, **options):
    model = seeded() if model is None else model
    before = weights(model)
    trainer.train(model, dataset, **options)
    return weights(model) - before


def plain_step(groups, loss=nn.functional.cross_entropy):
    model, total = seeded(), 0
    for group in set(groups):
        rows = [row for row, own in enumerate(groups) if own == group]
        found = torch.autograd.grad(
            sum(loss(model(X[[r]]), Y[[r]]) for r in rows), [*model.parameters()]
        )
        gradient = torch.cat([part.flatten() for part in found])
        total += gradient * min(1, 0.5 / gradient.norm())
    return -total / len(set(groups))


IDS = [ord(name) for name in PATIENTS]
SPELLINGS = [(own, float(own), f" {own}", f"00{own}")[row % 4] for row, own in enumerate(IDS)]


@pytest.mark.parametrize("groups", [PATIENTS, np.array(IDS), list(torch.tensor(IDS)), SPELLINGS])
def test_a_round_is_a_plain_loop_over_patients(trainer, groups):
    torch.testing.assert_close(step(trainer(), groups=groups), plain_step(PATIENTS))


@pytest.mark.parametrize(
    "item",
    [
        lambda x, y: (x.double().numpy(), int(y)),
        lambda x, y: (x.tolist(), y[None].int()),
        lambda x, y: {"name": "a.png", "img": x, "label": y},
    ],
)
def test_items_may_take_the_usual_forms(trainer, item):
    dataset = [item(*pair) for pair in DATA]
    torch.testing.assert_close(step(trainer(), dataset=dataset), plain_step(range(12)))


def test_an_own_loss_keeps_its_class_weights(trainer):
    by_class = torch.tensor([0.01, 0.1, 1.0])
    found = step(trainer(loss=nn.CrossEntropyLoss(by_class)), groups=PATIENTS)
    expected = plain_step(PATIENTS, nn.CrossEntropyLoss(by_class, reduction="sum"))
    torch.testing.assert_close(found, expected)


def test_records_may_differ_in_length(trainer):
    model = seeded(lambda: nn.Sequential(nn.Conv1d(1, 3, 2), nn.AdaptiveAvgPool1d(1), nn.Flatten()))
    dataset = [(x[None, : 2 + row % 3], y) for row, (x, y) in enumerate(DATA)]
    expected = torch.autograd.grad(
        sum(nn.functional.cross_entropy(model(x[None]), y[None]) for x, y in dataset) / -12,
        [*model.parameters()],
    )
    found = step(trainer({"noise_multiplier": 1e-8, "clip_norm": 99.0}), model, dataset)
    torch.testing.assert_close(found, nn.utils.parameters_to_vector(expected))


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.01 * torch.randn(5), y


@pytest.mark.parametrize("kind", [TensorDataset, Jittered])
def test_copies_of_a_record_are_one_unit(trainer, kind):
    copies = kind(X[[0] * 12], Y[[0] * 12])
    assert step(trainer(), dataset=copies).norm() == pytest.approx(0.5 / 12, rel=1e-3)


def test_groups_that_split_a_patient_of_the_audits_records_are_refused(trainer):
    setup, held = setup_of((12,), batch_size=12, **SGD), records(12)
    dataset = ClientDataset(setup.model, replace(held, groups=np.arange(12) // 3))
    shuffled = Subset(dataset, [*range(0, 12, 2), *range(1, 12, 2)])
    for own, groups in ((dataset, np.arange(12) % 4), (shuffled, np.arange(12) // 3)):
        with pytest.raises(fedaudit.InputError, match="split a group"):
            trainer().train(setup.model.build(0), own, groups=groups)


def test_an_encoding_from_the_records_is_told_at_once(trainer, caplog):
    setup, own = setup_of((12,), batch_size=12, **SGD), trainer()
    dataset = ClientDataset(setup.model, records(12), fitted_on_training=("List the wards.",))
    own.train(setup.model.build(0), dataset)
    assert "List the wards." in caplog.text
    assert any("not proven" in assumption for assumption in own.spent.assumptions)


def test_a_bad_record_is_not_quoted_and_cannot_stop_a_run_that_has_begun(trainer, caplog):
    bad = TensorDataset(X, Y.where(torch.arange(12) != 6, 4711))
    with pytest.raises(fedaudit.InputError, match="a record cannot") as refusal:
        step(trainer(), dataset=bad, groups=PATIENTS)
    assert "4711" not in str(refusal.value)
    assert refusal.value.__context__ is None
    assert "items [6]" in caplog.text
    step(trainer(), groups=PATIENTS)
    others = [row for row in range(12) if row != 6]
    without = step(trainer(), dataset=Subset(DATA, others), groups=[PATIENTS[r] for r in others])
    torch.testing.assert_close(step(trainer(), dataset=bad, groups=PATIENTS), without)


def test_an_audit_that_runs_the_trainer_spends_nothing(trainer, tmp_path):
    setup, held = setup_of((12,), batch_size=12, **SGD), records(12)
    made_on_import = trainer({"epsilon": 1.0}, budget=1.0)
    before = (tmp_path / "site.ledger").read_bytes()

    def train(model, dataset, context):
        made_on_import.train(model, dataset)
        trainer({"epsilon": 1.0}, ledger="new.ledger").train(model, dataset)

    try_loop(UserCode.read(InMemory(train), tmp_path, "federation.train"), setup.model, held)
    assert (tmp_path / "site.ledger").read_bytes() == before
    assert not (tmp_path / "new.ledger").exists()
    step(made_on_import)
    assert made_on_import.spent.epsilon > 0


def test_it_takes_the_step_that_the_simulator_audits(trainer):
    keys = {
        "local_epochs": 2,
        "momentum": 0.5,
        "weight_decay": 0.1,
        "class_weights": [1.0, 2.0, 3.0],
    }
    setup, held = setup_of((12,), batch_size=12, **SGD | keys), records(12)
    network, simulated = Network(setup.model, 0), update(DPSGD(**QUIET), setup, held)
    for run, dataset in enumerate(
        [ClientDataset(setup.model, held), TensorDataset(*network.batch(held, slice(None)))]
    ):
        model = copy.deepcopy(network.load(network.initial))
        torch.testing.assert_close(
            step(trainer(QUIET, keys, run=str(run)), model, dataset), simulated
        )


def test_the_noise_and_the_weight_follow_the_size_that_the_run_began_with(trainer):
    for held in (12, 5, 0):
        own, model = trainer({"noise_multiplier": 50.0}, {"batch_size": 3}), nn.Linear(5, 4000)
        before = weights(model)
        assert own.train(model, TensorDataset(X[:held], Y[:held])) == 12
        assert (weights(model) - before).std() == pytest.approx(4**0.5 * 50 / 3, rel=0.04)


def test_shared_noise_is_a_share_and_the_ledger_knows_both_epsilons(trainer, tmp_path):
    federation = {"clients": 6, "colluders": 2, "secure_aggregation": True, "rounds": 1}
    own = trainer({"noise_multiplier": 50.0, "shared_noise": True}, federation)
    assert step(own, nn.Linear(5, 4000)).std() == pytest.approx(50 / 4**0.5 / 12, rel=0.04)
    assert Ledger(tmp_path / "site.ledger").planned().noise_in_sum == pytest.approx(50 / 4**0.5)
    shared, alone = Ledger(tmp_path / "site.ledger").guarantees
    assert alone.epsilon > 2 * shared.epsilon == 2 * own.spent.epsilon


def test_no_seed_repeats_the_noise_or_the_dropout_and_none_is_disturbed(trainer):
    def draws():
        torch.manual_seed(0), random.seed(0)
        state, secret = torch.get_rng_state(), SecretRandomness(CPU)
        with secret.layers():
            found = torch.rand(4).tolist(), random.random(), np.random.rand()  # noqa: NPY002
        assert torch.get_rng_state().equal(state)
        return *found, secret.normal(2).tolist(), secret.poisson_sample(99, 0.5).tolist()

    with torch.random.fork_rng():
        assert all(first != second for first, second in zip(draws(), draws(), strict=True))


@pytest.mark.parametrize("draws", [SecretRandomness(CPU), SeededRandomness(0, CPU)])
def test_the_noise_is_normal_and_each_unit_has_its_own_coin(draws):
    assert stats.kstest(draws.normal(100_000), "norm").pvalue > 1e-9
    batches = [draws.poisson_sample(20, 0.2) for _ in range(4000)]
    assert np.bincount(np.concatenate(batches)) / 4000 == pytest.approx(0.2, abs=0.045)
    assert np.var(list(map(len, batches))) == pytest.approx(20 * 0.2 * 0.8, rel=0.16)


def test_simulated_noise_has_whole_tails_and_no_ties_between_its_halves():
    noise = SeededRandomness(0, CPU).normal(4_000_001)
    assert noise.shape == (4_000_001,)
    assert noise.dtype == torch.float32
    assert int((noise.abs() > 4).sum()) == pytest.approx(8e6 * stats.norm.sf(4), rel=0.25)
    first, second = noise[:2_000_000].numpy(), noise[2_000_001:].numpy()
    for power in (1, 2):
        assert abs(np.corrcoef(first**power, second**power)[0, 1]) < 0.003


def test_a_run_ends_at_its_epsilon_and_then_reads_no_record(trainer):
    model = seeded()
    for _ in range(3):
        trainer({"epsilon": 1.0}, budget=1.2).train(model, DATA)
    assert trainer().spent.epsilon == pytest.approx(1, abs=0.01)
    with pytest.raises(fedaudit.BudgetSpent, match="planned rounds"):
        trainer({"epsilon": 1.0}).train(model, Unread(X, Y))
    with pytest.raises(fedaudit.BudgetSpent, match="budget"):
        trainer({"epsilon": 9.0}, run="again").train(model, Unread(X, Y))


def test_the_model_is_untouched_unless_the_round_was_paid(trainer, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    own, model = trainer(), seeded().eval()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(fedaudit.InputError, match="No space"):
        own.train(model, DATA)
    assert weights(model).equal(weights(seeded()))
    assert (model.weight.grad, model.training, own.spent.epsilon) == (None, False, 0)


def test_a_frozen_batch_norm_stays_as_it_is(trainer):
    model = nn.Sequential(nn.BatchNorm1d(5).requires_grad_(False).eval(), nn.Linear(5, 3))
    assert step(trainer(), model)[10:].all()
    assert not model[0].running_mean.any()


@pytest.mark.parametrize(
    ("keys", "call", "said"),
    [
        ({}, {"model": nn.Sequential(nn.BatchNorm1d(5)).eval()}, "GroupNorm"),
        ({}, {"model": nn.Linear(5, 3).bfloat16()}, "float32"),
        ({}, {"dataset": DataLoader(DATA)}, ".dataset"),
        ({}, {"groups": PATIENTS[1:]}, "11 ids for 12"),
        ({}, {"groups": [np.nan, *IDS[1:]]}, "missing"),
        ({"tables": {"data": {"group": "patient"}}}, {}, "Pass groups="),
        ({"tables": {"defenses": []}}, {}, "needs one"),
        ({"defense": {"epsilon": 1.0, "also": [{"name": "l2"}]}}, {}, "leave out 'l2'"),
        ({"defense": {"noise_multiplier": 0.0}}, {}, "guarantees nothing"),
        ({"defense": {"epsilon": 1.0, "shared_noise": True}}, {}, "secure_aggregation"),
        ({"federation": {"class_weights": "balanced"}}, {}, "as a list"),
    ],
)
def test_mistakes_are_refused_before_any_record_is_read(trainer, keys, call, said):
    with pytest.raises(fedaudit.InputError, match=said):
        trainer(**keys).train(**{"model": seeded(), "dataset": Unread(X, Y)} | call)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")
def test_a_round_on_a_gpu_is_the_same(trainer):
    found = step(trainer(), seeded().cuda(), groups=PATIENTS)
    torch.testing.assert_close(found.cpu(), plain_step(PATIENTS))
