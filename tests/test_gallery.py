"""Known leaks, each proved by a few lines that use no attack of ours, and federations that pass."""

import csv

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import fedaudit
from fedaudit.questions.federations import federations_of
from tests.helpers import audit, finding, plan

POLICY = {"max_auc": 0.6, "max_tpr_at_1pct_fpr": 1}
GENTLE = {"clients": 2, "rounds": 3, "optimizer": "sgd", "learning_rate": 0.002}


def spec_of(source, model=None, policy=POLICY, **federation):
    return {
        "data": source if isinstance(source, dict) and "source" in source else {"source": source},
        "model": model or {"hidden": [64]},
        "federation": GENTLE | federation,
        "membership": {"reference_models": 2},
        "policy": policy,
    }


def blobs(records=300, features=100, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(4, size=records)
    return {
        "x": (rng.normal(size=(records, features)) + np.eye(4, features)[y]).astype("f"),
        "y": y,
    }


class Run:
    """The target federation of an audit, with every round, and the truth about its candidates."""

    def __init__(self, spec):
        arm = plan(spec).arms[0].arm
        job = federations_of(arm).targets[0]
        self.network = arm.recipe.network(job.seed, "cpu")
        self.rounds = list(job.simulator(self.network))
        self.records = job.candidate_set.candidates(arm.dataset)
        self.x = self.records.features().reshape(len(self.records), -1)
        self.members, self.holders = job.mask, job.candidate_set.holders

    def array(self, weights, suffix="weight"):
        views = self.network.layout.views(weights)
        return (
            next(array for name, array in views.items() if name.endswith(suffix)).double().numpy()
        )

    def losses(self):
        logits = torch.tensor(self.network.logits(self.rounds[-1].after[0], self.records))
        labels = torch.tensor(self.records.labels)
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none").numpy()


def nearness_to_span(rows, x, rank):
    basis = np.linalg.svd(rows, full_matrices=False)[2][:rank]
    return np.linalg.norm(x @ basis.T, axis=1) / np.linalg.norm(x, axis=1)


def verdicts(report):
    return {cell.observer: cell.verdict for cell in report.arms[0].cells}


@pytest.mark.parametrize(
    "federation",
    [
        {},
        {"momentum": 0.9, "batch_size": 8},
        {"weight_decay": 0.0001, "client_fraction": 0.5, "rounds": 6},
        {"topology": "ring", "clients": 3},
    ],
    ids=["plain", "momentum", "decay-and-sampling", "ring"],
)
def test_members_lie_in_the_span_of_their_clients_updates(federation):
    spec = spec_of(blobs(), **federation)
    run = Run(spec)
    own, heard = run.holders == 0, [r for r in run.rounds if 0 in r.senders]
    rows = np.vstack([run.array(r.sent_by(0) - r.received_by(0)) for r in heard])
    nearness = nearness_to_span(rows, run.x[own], run.members[own].sum())
    assert roc_auc_score(run.members[own], nearness) > 0.9
    assert roc_auc_score(run.members, -run.losses()) < 0.6
    report = audit(spec)
    assert report.verdict == "fail"
    spans = [f for f in report.arms[0].findings if f.attack == "update-span"]
    assert max(f.metrics["auc"].value for f in spans) > 0.9


def test_secure_aggregation_does_not_hide_few_records_in_a_wide_layer():
    spec = spec_of(blobs(240, 200), {"hidden": [128]}, clients=4, secure_aggregation=True)
    run = Run(spec)
    rows = np.vstack([run.array(r.after[0] - r.before[0]) for r in run.rounds])
    assert roc_auc_score(run.members, nearness_to_span(rows, run.x, run.members.sum())) > 0.9
    assert verdicts(audit(spec))["server"] == "fail"


def test_a_head_on_frozen_layers_shows_the_features_that_it_saw():
    def model(input_shape, num_classes):
        body = torch.nn.Sequential(torch.nn.Linear(100, 128), torch.nn.Tanh()).requires_grad_(False)
        return torch.nn.Sequential(
            body, torch.nn.Linear(128, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4)
        )

    spec = spec_of(blobs(), {"name": model})
    run = Run(spec)
    own = run.holders == 0
    features = run.network.load(run.network.initial)[0](torch.tensor(run.x[own])).numpy()
    rows = np.vstack([run.array(r.sent_by(0) - r.before[0]) for r in run.rounds])
    nearness = nearness_to_span(rows, features, run.members[own].sum())
    assert roc_auc_score(run.members[own], nearness) > 0.9
    assert audit(spec).verdict == "fail"


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_rare_code_moves_its_own_embedding(optimizer):
    def model(input_shape, num_classes):
        return torch.nn.Sequential(torch.nn.EmbeddingBag(500, 4), torch.nn.Linear(4, 2))

    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(10, size=(400, 3)), 10 + np.arange(400)])
    data = {"x": x, "y": rng.integers(2, size=400)}
    spec = spec_of(
        data,
        {"name": model},
        optimizer=optimizer,
        learning_rate=0.01 if optimizer == "sgd" else 1e-4,
    )
    run = Run(spec)
    moved = np.abs(run.array(run.rounds[-1].after[0] - run.network.initial)).max(axis=1)
    assert roc_auc_score(run.members, moved[run.x[:, 3]]) > 0.95
    report = audit(spec)
    assert verdicts(report)["participant"] == "fail"
    assert finding(report.arms[0], "touched-inputs", "participant").metrics["auc"].value > 0.9


def in_bags(table, x):
    sizes = (x > 0).sum(1)
    return torch.nn.functional.embedding_bag(x[x > 0], table.weight, sizes.cumsum(0) - sizes)


class Codes(torch.nn.Module):
    def __init__(self, embed):
        super().__init__()
        self.table, self.head, self.embed = torch.nn.Embedding(500, 4), torch.nn.Linear(4, 2), embed

    def forward(self, x):
        return self.head(self.embed(self.table, x))


@pytest.mark.parametrize(
    ("embed", "visits"),
    [
        (lambda table, x: table(x[:, :3]).sum(1) + table(x[:, 3]), 1),
        (lambda table, x: table.weight[x].sum(1), 1),
        (lambda table, x: table(x).sum(1), 10),
        (in_bags, 1),
    ],
    ids=["used twice", "indexed", "many visits", "in bags"],
)
@pytest.mark.slow
def test_a_patients_code_is_found_however_it_is_looked_up(embed, visits):
    rng, patients = np.random.default_rng(0), np.arange(300).repeat(visits)
    x = np.column_stack([rng.integers(10, size=(len(patients), 3)), 10 + patients])
    data = {"x": x, "y": rng.integers(2, size=len(x)), "patient": patients}
    spec = spec_of({"source": data, "group": "patient"}, {"name": lambda: Codes(embed)})
    spec["federation"] |= {"learning_rate": 0.05, "batch_size": 128}
    run = Run(spec)
    moved = np.abs(run.array(run.rounds[-1].after[0] - run.network.initial)).max(axis=1)
    assert roc_auc_score(run.members, moved[run.x[:, 3]]) > 0.95
    assert finding(audit(spec).arms[0], "touched-inputs", "participant").metrics["auc"].value > 0.9


class Logistic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(304))

    def forward(self, x):
        return x @ self.weight


def over_places():
    spread = torch.nn.Unflatten(1, (304, 1)), torch.nn.ZeroPad1d(10)
    return torch.nn.Sequential(
        *spread,
        torch.nn.Conv1d(304, 2, 3, padding="same"),
        torch.nn.AvgPool1d(21),
        torch.nn.Flatten(),
    )


def behind_a_norm():
    return torch.nn.Sequential(
        torch.nn.LayerNorm(304), torch.nn.Linear(304, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    )


@pytest.mark.parametrize(
    ("model", "array"), [(Logistic, "weight"), (over_places, "weight"), (behind_a_norm, "1.weight")]
)
def test_a_rare_column_moves_its_own_weights_in_any_first_layer(model, array):
    rng = np.random.default_rng(0)
    x = np.hstack([np.eye(300), rng.normal(size=(300, 4))]).astype("f")
    spec = spec_of({"x": x, "y": rng.integers(2, size=300)}, {"name": model}, rounds=1)
    run = Run(spec)
    step = run.array(run.rounds[-1].after[0] - run.network.initial, array)
    step = np.moveaxis(np.atleast_2d(step), 1, -1).reshape(-1, 304)[:, :300]
    moved = np.linalg.norm(step - np.median(step, axis=1, keepdims=True), axis=0)
    assert roc_auc_score(run.members, moved[run.x[:, :300].argmax(axis=1)]) > 0.9
    assert finding(audit(spec).arms[0], "touched-inputs", "participant").metrics["auc"].value > 0.9


def test_one_rare_token_late_in_a_text_lies_in_the_span():
    def model():
        table = torch.nn.Embedding(210, 128).requires_grad_(False)
        layers = torch.nn.Linear(128, 96), torch.nn.Tanh(), torch.nn.Flatten()
        return torch.nn.Sequential(table, *layers, torch.nn.Linear(96 * 40, 2))

    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(10, size=(200, 39)), 10 + np.arange(200)])
    spec = spec_of({"x": x, "y": rng.integers(2, size=200)}, {"name": model}, rounds=1)
    run = Run(spec)
    own, (first,) = run.holders == 0, run.rounds
    tokens = run.network.load(run.network.initial)[0].weight.numpy()[run.x[own, -1]]
    rows = run.array(first.sent_by(0) - first.before[0], "1.weight")
    nearness = nearness_to_span(rows, tokens, run.members[own].sum() + 10)
    assert roc_auc_score(run.members[own], nearness) > 0.9
    assert finding(audit(spec).arms[0], "update-span", "participant").metrics["auc"].value > 0.9


def test_running_statistics_leak_with_no_learning_at_all():
    def model(input_shape, num_classes):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 4))

    spec = spec_of(blobs(400, 300), {"name": model}, learning_rate=0.0, batch_size=200)
    run = Run(spec)
    own = run.holders == 0
    pull = run.x[own] @ run.array(run.rounds[0].sent_by(0), "running_mean")
    assert roc_auc_score(run.members[own], pull) > 0.75
    assert verdicts(audit(spec))["server"] == "fail"


def test_a_rare_outcome_fails_although_the_average_is_within_the_limit():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(1500, 20)), columns=[f"f{n}" for n in range(20)])
    table["stroke"] = (rng.random(1500) < 0.08).astype(int)
    training = {"optimizer": "adam", "learning_rate": 0.01, "local_epochs": 8, "batch_size": 128}
    policy = {"max_auc": 0.75, "max_tpr_at_1pct_fpr": 1, "observers": ["outsider"]}
    spec = spec_of({"source": table, "label": "stroke"}, policy=policy, **training)
    run = Run(spec)
    rare = run.records.labels == 1
    assert roc_auc_score(run.members[rare], -run.losses()[rare]) > 0.85
    assert roc_auc_score(run.members, -run.losses()) < 0.65
    report = audit(spec)
    assert report.verdict == "fail"
    assert "class 1 of stroke" in report.reasons[0]
    assert "records whose stroke is 1" in report.to_html().partition("<nav")[0]


def test_equal_records_are_one_unit():
    data = blobs(300, 40)
    data["y"] = np.random.default_rng(1).permutation(data["y"])
    copies = {name: np.repeat(array, 6, axis=0) for name, array in data.items()}
    training = {"optimizer": "adam", "learning_rate": 0.01, "local_epochs": 2}
    spec = spec_of(copies, policy=POLICY | {"observers": ["outsider"]}, **training)
    run = Run(spec)
    _, unit = np.unique(run.x, axis=0, return_inverse=True)
    assert not set(unit[run.members]) & set(unit[~run.members])
    assert roc_auc_score(run.members, -run.losses()) > 0.75
    assert audit(spec).verdict == "fail"


def test_mislabelled_records_are_the_most_exposed_and_are_listed_first(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=1200)
    x = (rng.normal(size=(1200, 30)) + 5 * np.eye(4, 30)[y]).astype("f")
    y[:100] = (y[:100] + 1) % 4
    np.savez(tmp_path / "d.npz", x=x, y=y)
    training = {"optimizer": "adam", "learning_rate": 0.01, "local_epochs": 12, "batch_size": 128}
    policy = {"max_auc_most_exposed": 0.7, "max_tpr_at_1pct_fpr": 1}
    spec = spec_of(str(tmp_path / "d.npz"), policy=policy, **training)
    spec["membership"]["reference_models"] = 4
    report = fedaudit.run(spec, tmp_path / "out", workers=1, exposed=tmp_path / "exposed.csv")
    assert report.verdict == "fail"
    assert "most exposed" in report.to_html().partition("<nav")[0]
    with (tmp_path / "exposed.csv").open() as file:
        rows = [int(row["row"]) for row in csv.DictReader(file)]
    assert np.mean(np.array(rows[:40]) < 100) > 0.8
    assert (tmp_path / "exposed.csv").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_many_records_on_few_features_pass_against_everybody():
    training = {"learning_rate": 0.3, "batch_size": 128, "rounds": 2}
    report = audit(spec_of(blobs(4000, 4), {"hidden": []}, {"max_auc": 0.6}, **training))
    assert (report.verdict, report.arms[0].utility.beats_chance) == ("pass", True)


@pytest.mark.slow
def test_a_federation_passes_under_dp_sgd():
    spec = spec_of(blobs(2500, 60), {"hidden": [16]}, learning_rate=0.5, batch_size=128)
    spec["defenses"] = [{"name": "dp-sgd", "epsilon": 0.2}]
    report = audit(spec)
    assert report.verdict == "pass", report.reasons
