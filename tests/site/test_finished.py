"""`fedaudit model`, on a model that was trained by a loop of the test's own."""

import pytest
import torch
from torch import nn

import fedaudit
from tests.helpers import auc, command
from tests.site.sites import LOOSE, RIGHT, WIDTH, site_spec


def saved(path, own, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    x, y = torch.tensor(own["x_train"]), torch.tensor(own["y_train"])
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.save(model.state_dict(), path)
    return path


def test_an_overfitted_model_fails_with_no_reference(tmp_path, records, capsys):
    weights, spec = (
        saved(tmp_path / "w.pt", records["north"], 200),
        site_spec(tmp_path, records["north"]),
    )
    options = "--out", tmp_path / "out", "--workers", 1, "--exposed", tmp_path / "exposed.csv"
    status, shown, _ = command(capsys, "model", weights, spec, *options)
    report = fedaudit.Report.read(tmp_path / "out")
    assert (status, report.source) == (3, "model")
    assert auc(report.arms[0], "quantile").low > 0.6
    assert "Do not release this model" in " ".join(shown.split())
    assert any("takes on trust" in warning for warning in report.arms[0].warnings)
    assert len((tmp_path / "exposed.csv").read_text().splitlines()) == 151


@pytest.mark.parametrize(
    ("expected", "verdict"),
    [({"min_utility": 0.2}, "pass"), ({"min_utility": 0.95}, "inconclusive"), ({}, "inconclusive")],
)
def test_it_passes_only_with_the_utility_that_is_expected(tmp_path, records, expected, verdict):
    tables = {
        "membership": {"reference_models": 2},
        "federation": RIGHT | {"rounds": 1, "local_epochs": 2},
    }
    spec = site_spec(tmp_path, records["north"], policy=LOOSE | expected, **tables)
    weights = saved(tmp_path / "w.pt", records["north"], 2)
    report = fedaudit.audit_finished_model(weights, spec, workers=1)
    assert report.verdict == verdict, report.reasons


def test_what_it_cannot_test_is_no_pass_and_has_a_remedy(tmp_path, records):
    policy = LOOSE | {
        "min_utility": 0.2,
    }
    spec = site_spec(tmp_path, records["north"], policy=policy, participation={})
    weights = saved(tmp_path / "w.pt", records["north"], 2)
    reasons = " ".join(fedaudit.audit_finished_model(weights, spec, workers=1).reasons)
    assert "cannot be tested for participation" in reasons
    assert "Describe the training in [federation]" in reasons


def test_its_weights_are_inverted_by_an_outsider(tmp_path, records):
    policy = {"min_utility": 0.2, "max_rebuilt": 0.5}
    spec = site_spec(tmp_path, records["north"], policy=policy, reconstruction={"steps": 2})
    weights = saved(tmp_path / "w.pt", records["north"], 2)
    (arm,) = fedaudit.audit_finished_model(weights, spec, workers=1).arms
    found = {(f.attack, f.observer) for f in arm.findings if f.question == "reconstruction"}
    assert found == {("dense-readout", "outsider"), ("gradient-matching", "outsider")}
    assert [cell.observer for cell in arm.cells if cell.question == "reconstruction"] == [
        "outsider"
    ]
