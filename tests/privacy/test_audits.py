"""Whole audits that end in a proof: of a site with a ledger, and of an Opacus loop."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import fedaudit
from fedaudit.privacy.accounting import Releases, epsilon_of
from fedaudit.privacy.ledger import Ledger
from tests.helpers import audit, command, tiny_spec, write_spec
from tests.site.sites import NAMES, audit_at, site_records, site_spec, verdicts

pytestmark = pytest.mark.slow

LOOP = """
import torch
from opacus import PrivacyEngine

def train(model, dataset, context, noise=3.0):
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        data_loader=torch.utils.data.DataLoader(dataset, batch_size=50, shuffle=True),
        noise_multiplier=noise,
        max_grad_norm=1.0,
    )
    for inputs, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
"""


def record(folder, model, train, rounds=3):
    """Record a run in which north trains, and the others stand still."""
    with fedaudit.RecordingWriter(folder) as writer:
        for number in range(1, rounds + 1):
            before = copy.deepcopy(model.state_dict())
            weight = train(number)
            sent = [copy.deepcopy(model.state_dict()), before, before]
            after = {name: sum(own[name] for own in sent) / 3 for name in before}
            updates = [fedaudit.Update(*pair, weight) for pair in zip(NAMES, sent, strict=True)]
            writer.add_round(number, before, after, updates)
            model.load_state_dict(after)
    return folder


def patients_spec(folder):
    rng = np.random.default_rng(0)
    stays = pd.DataFrame(rng.normal(size=(450, 4)), columns=list("abcd"))
    stays = stays.assign(patient=np.arange(450) // 3, sick=(stays.a > 0).astype(int))
    stays["split"] = np.where(stays.patient < 100, "train", "test")
    stays.to_csv(folder / "stays.csv", index=False)
    spec = {
        "data": {"source": "stays.csv", "label": "sick", "group": "patient", "split": "split"},
        "model": {"hidden": [8]},
        "federation": {"rounds": 3, "optimizer": "sgd", "learning_rate": 0.5},
        "defenses": [{"name": "dp-sgd", "epsilon": 1.0, "planned_size": 100}],
        "membership": {"reference_models": 0},
        "policy": {"max_auc": 0.6},
        "site": {"name": "north", "ledger": "north.ledger"},
    }
    return write_spec(folder / "site.toml", spec)


@pytest.mark.parametrize("slip", [None, "did not pay for the update of round 2", "more groups"])
def test_a_small_site_passes_by_its_ledger_unless_it_slipped(tmp_path, slip):
    spec = patients_spec(tmp_path)
    site, trainer = fedaudit.prepare(spec), fedaudit.PrivateTrainer(spec, budget=1.0)
    records, groups = site.train_set, site.groups
    if slip == "more groups":  # A few stays have ids of their own, under a size that is stated.
        records, groups = list(records), [*range(-9, 0), *groups[9:]]

    def train(number):
        weight = trainer.train(site.model, records, groups=groups)
        if number == 2 and slip and "round 2" in slip:
            next(site.model.parameters()).data[0, 0] += 1e-4
        return weight

    arm = audit_at(record(tmp_path / "recording", site.model, train), spec).result.audit
    if slip:
        assert (arm.guarantee, arm.verdict) == (None, "inconclusive")
        assert slip in arm.no_guarantee
        return
    assert set(verdicts(arm).values()) == {"pass"}
    assert all(cell.rests_on_proof for cell in arm.cells)
    assert (arm.defense, arm.guarantee.unit) == ("dp-sgd", "group")
    assert arm.guarantee.epsilon == trainer.spent.epsilon
    (everywhere,) = arm.other_guarantees
    cost = Ledger(tmp_path / "north.ledger").planned()
    thrice = epsilon_of(Releases(3 * 3 * cost.steps, cost.rate), cost.noise_multiplier, 1e-5)
    assert (everywhere.sites, everywhere.epsilon) == (3, pytest.approx(thrice, rel=0.005))


def test_a_damaged_ledger_stops_a_sites_audit(tmp_path, capsys):
    spec = patients_spec(tmp_path)
    recording = record(tmp_path / "recording", fedaudit.prepare(spec).model, lambda number: 9, 1)
    (tmp_path / "north.ledger").write_text("{")
    status, _, errors = command(capsys, "site", recording, spec, "--out", tmp_path / "north.json")
    assert (status, "truncated" in errors) == (2, True)


def test_a_simulated_opacus_loop_gets_the_epsilon_of_its_whole_run(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    federation = {"clients": 2, "rounds": 3, "train": f"{tmp_path / 'loop.py'}:train"}
    spec = tiny_spec(data={"limit": 350, "test_fraction": 0.2}, federation=federation)
    (arm,) = audit(spec).arms
    assert arm.defense == "opacus"
    assert arm.guarantee.epsilon == pytest.approx(epsilon_of(Releases(9, 1 / 3), 3.0, 1e-5))


@pytest.mark.parametrize(
    ("ledger", "noise", "fault"),
    [(True, 3.0, None), (False, 3.0, None), (False, 2.0, "do not hold the noise")],
)
def test_a_sites_opacus_loop_gets_it_too(tmp_path, ledger, noise, fault):
    own, loop = site_records()["north"], {}
    exec(LOOP, loop)
    tables = {"site": {"ledger": "north.ledger"}} if ledger else {}
    tables["federation"] = {} if ledger else {"train": "loop.py:train"}
    spec = site_spec(tmp_path, own, width=16, **tables)
    (tmp_path / "loop.py").write_text(LOOP)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.ReLU(), torch.nn.Linear(16, 10))
    dataset = torch.utils.data.TensorDataset(
        *(torch.tensor(own[k]) for k in ("x_train", "y_train"))
    )

    def train(number):
        with fedaudit.opacus_round(
            trained := copy.deepcopy(model), ledger=tmp_path / "north.ledger"
        ):
            loop["train"](trained, dataset, None, noise)
        model.load_state_dict(trained.state_dict())
        return 150

    arm = audit_at(record(tmp_path / "recording", model, train), spec).result.audit
    if fault:
        assert fault in arm.no_guarantee
    else:
        assert arm.guarantee.epsilon == pytest.approx(epsilon_of(Releases(9, 1 / 3), 3.0, 1e-5))
        assert arm.defense == "opacus"
