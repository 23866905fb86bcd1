"""A user's own Opacus loop gets the ε of its whole run, and none once it is broken."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import wrap_data_loader
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.privacy.accounting import Releases, epsilon_of
from fedaudit.privacy.ledger import BudgetSpent, Ledger
from fedaudit.privacy.opacus_rehearsal import WatchedLoop, loop_guarantee
from fedaudit.privacy.opacus_round import opacus_round
from fedaudit.privacy.opacus_watch import Breach
from fedaudit.support.errors import InputError
from fedaudit.support.settings import InMemory
from fedaudit.support.usercode import UserCode

FEATURES = np.random.default_rng(0).normal(size=(48, 6)).astype(np.float32)
LABELS = (np.arange(48) % 4 == 0).astype(np.int64)
ROUNDS = 2


def train(model, dataset, context=None, quirk="", inner=None, **options):
    """Train as Flower's example does: a new engine each round, for one epoch."""
    x, y = next(iter(DataLoader(dataset, len(dataset))))
    dataset = TensorDataset((x - x.mean(0)) if quirk == "centres on the records" else x, y)
    if quirk == "doubles the records":
        dataset = ConcatDataset([dataset, dataset])
    if quirk == "oversamples":
        dataset = Subset(dataset, [*torch.where(y == 1)[0].repeat(3), *range(48)][:48])
    if quirk == "seeds by the round":
        torch.manual_seed(context.round)
    seeded = torch.Generator().manual_seed(1) if quirk == "seeds the batches" else None
    plain = DataLoader(dataset, 16, shuffle=True, generator=seeded)
    rate = 0.1 * (float(y.float().mean()) if quirk == "takes its rate from the labels" else 1)
    inner = inner or torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    weights = torch.tensor([1.0, 3.0]) if quirk == "weighs a mean" else None
    criterion = nn.CrossEntropyLoss(weights, reduction="sum" if quirk == "sums" else "mean")
    criterion.ignore_index = 1 if quirk == "ignores padding" else -100
    settings = {"noise_multiplier": 1.5, "max_grad_norm": 1.0, "criterion": criterion} | options
    with warnings.catch_warnings(action="ignore"):
        private, optimizer, *ghost, loader = PrivacyEngine().make_private(
            module=model, optimizer=inner, data_loader=plain, **settings
        )
        criterion = ghost[0] if ghost and quirk != "ignores the ghost's loss" else criterion
        if quirk == "splits its batches":
            loader = wrap_data_loader(data_loader=loader, max_batch_size=7, optimizer=optimizer)
        if quirk == "halves the noise in round 2" and context.round == 2:
            optimizer.noise_multiplier /= 2
        if quirk == "adds to the gradient":
            optimizer.attach_step_hook(lambda own: own.params[0].grad.add_(x.mean()))
        batches = plain if quirk == "keeps the old loader" else loader
        for inputs, labels in 2 * list(loader) if quirk == "reuses its batches" else batches:
            optimizer.zero_grad()
            inputs = torch.dropout(inputs, 0.2, quirk == "drops out")
            if quirk == "normalises the batch":
                inputs = nn.BatchNorm1d(6, affine=False, track_running_stats=False)(inputs)
            criterion(private(inputs), labels).backward()
            if quirk == "divides by the true size":
                optimizer.expected_batch_size = len(labels)
            is_skipped = quirk == "steps plainly in round 2" and context.round == 2
            (inner if is_skipped else optimizer).step()
    if quirk == "steps once more":
        inner.step()
    if quirk == "seeds when it is done":
        torch.manual_seed(0)


def watched(quirk="", file=None, **options):
    network = Network(ModelFactory.create(ModelSettings(hidden=[8]), Path(), (6,), 2), 0)
    loop = file or InMemory(partial(train, quirk=quirk, **options))
    training = LocalTraining.of(FederationSettings())
    training = replace(training, own_loop=UserCode.read(loop, Path(), "federation.train"))
    records, trainer = Records(FEATURES, np.arange(48), LABELS), WatchedLoop()
    weights = network.initial
    for number in range(1, ROUNDS + 1):
        weights = trainer(network, training, ClientFit(0, weights, records, number, number))
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quirk": "splits its batches"},
        {"quirk": "drops out"},
        {"quirk": "sums", "loss_reduction": "sum"},
        {"grad_sample_mode": "ghost"},
        {"clipping": "per_layer", "max_grad_norm": [0.5] * 4},
    ],
    ids=str,
)
def test_a_sound_loop_gets_the_epsilon_of_all_its_rounds(options):
    claim = loop_guarantee([watched(**options).arrays()])
    assert claim.epsilon == pytest.approx(epsilon_of(Releases(ROUNDS * 3, 1 / 3), 1.5, 1e-5))
    assert claim.unit == "record"


def test_a_round_with_less_noise_counts_as_it_was():
    claim = loop_guarantee([watched("halves the noise in round 2").arrays()])
    assert claim.epsilon > epsilon_of(Releases(3, 1 / 3), 0.75, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "breach"),
    [
        ({"quirk": "steps once more"}, Breach.OTHER_CHANGE),
        ({"quirk": "steps plainly in round 2"}, Breach.NO_STEP),
        ({"poisson_sampling": False}, Breach.NOT_POISSON),
        ({"quirk": "keeps the old loader"}, Breach.NOT_POISSON),
        ({"quirk": "reuses its batches"}, Breach.NOT_POISSON),
        ({"quirk": "doubles the records"}, Breach.MORE_RECORDS),
        ({"noise_multiplier": 0.0}, Breach.NO_NOISE),
        ({"quirk": "seeds by the round"}, Breach.SEEDED),
        ({"quirk": "seeds when it is done"}, Breach.SEEDED),
        ({"quirk": "seeds the batches"}, Breach.SEEDED),
        ({"quirk": "adds to the gradient"}, Breach.OTHER_GRADIENT),
        ({"quirk": "divides by the true size"}, Breach.OTHER_GRADIENT),
        ({"quirk": "ignores the ghost's loss", "grad_sample_mode": "ghost"}, Breach.OTHER_GRADIENT),
        ({"quirk": "centres on the records"}, Breach.RECORDS_MIX),
        ({"quirk": "weighs a mean"}, Breach.RECORDS_MIX),
        ({"quirk": "oversamples"}, Breach.RECORDS_MIX),
        ({"quirk": "takes its rate from the labels"}, Breach.RECORDS_MIX),
        ({"loss_reduction": "sum"}, Breach.WRONG_REDUCTION),
    ],
    ids=str,
)
def test_a_broken_loop_gets_no_epsilon_and_is_told_why(options, breach):
    assert breach.value in loop_guarantee([watched(**options).arrays()]).reason


def test_a_seed_at_the_top_of_the_file_would_repeat_in_every_new_process(tmp_path):
    file = tmp_path / "loop.py"
    file.write_text(
        "import torch\nfrom tests.privacy.test_opacus import train\ntorch.manual_seed(7)"
    )
    assert watched(file=f"{file}:train").breaches == {Breach.SEEDED}


def site_round(model, ledger, **options):
    dataset = TensorDataset(torch.from_numpy(FEATURES), torch.from_numpy(LABELS))
    torch.manual_seed(0)
    with opacus_round(model, ledger=ledger, budget=3.5):
        train(model, dataset, **options)


def new_model():
    torch.manual_seed(0)
    return nn.Linear(6, 2)


def test_at_a_site_each_round_is_paid_for_and_no_seed_repeats_it(tmp_path):
    models = [new_model() for _ in range(3)]
    for model in models[:2]:
        site_round(model, tmp_path / "ledger")
    assert not models[0].weight.equal(models[1].weight)
    assert Ledger(tmp_path / "ledger").spent.epsilon == epsilon_of(Releases(6, 1 / 3), 1.5, 1e-5)
    with pytest.raises(BudgetSpent):
        site_round(models[2], tmp_path / "ledger")
    assert models[2].weight.equal(new_model().weight)


@pytest.mark.parametrize(
    ("quirk", "said"),
    [
        ("steps once more", "changed outside"),
        ("weighs a mean", "no weights"),
        ("ignores padding", "ignored targets"),
        ("normalises the batch", "BatchNorm"),
    ],
)
def test_at_a_site_a_broken_round_is_undone(tmp_path, quirk, said):
    model = new_model()
    inner = torch.optim.Adam(model.parameters())
    with pytest.raises(InputError, match=said):
        site_round(model, tmp_path / "ledger", quirk=quirk, inner=inner)
    assert not inner.state
    assert model.weight.equal(new_model().weight)
    assert Ledger(tmp_path / "ledger").rounds_paid() == 0


def test_at_a_site_momentum_from_before_the_ledger_is_refused(tmp_path):
    model = new_model()
    inner = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.from_numpy(FEATURES)).sum().backward()
    inner.step()
    with pytest.raises(InputError, match="remembers gradients"):
        site_round(model, tmp_path / "ledger", inner=inner)


def test_an_audit_watches_a_sites_own_function_and_spends_nothing(tmp_path):
    def paying(model, dataset, context):
        with opacus_round(model, ledger=tmp_path / "ledger", rounds=1):
            train(model, dataset)

    claim = loop_guarantee([watched(file=InMemory(paying)).arrays()])
    assert claim.epsilon == pytest.approx(epsilon_of(Releases(ROUNDS * 3, 1 / 3), 1.5, 1e-5))
    assert not list(tmp_path.iterdir())
