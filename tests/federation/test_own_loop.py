"""`federation.train`, local layers and secure aggregation."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedaudit.federation.records import Records
from tests.helpers import auc, audit, faults_of, plan, tiny_spec

WHOLE_BATCHES = {"batch_size": 1000, "local_epochs": 20, "optimizer": "adamw", "weight_decay": 0.1}
MEMBERSHIP = {"reference_models": 2}


def like_the_built_in_loop(model, dataset, context):
    inputs, labels = next(iter(torch.utils.data.DataLoader(dataset, batch_size=len(dataset))))
    rate = 0.01 * (1 + np.cos(np.pi * (context.round - 1) / 2)) / 2
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def simulator(**tables):
    arm = plan(tiny_spec(**tables)).arms[-1].arm
    clients = [Records.of(arm.dataset, rows) for rows in arm.partition.records]
    return arm.recipe.simulator(clients, 0, "cpu")


def test_a_function_equal_to_the_built_in_loop_gives_the_same_figures():
    keys = WHOLE_BATCHES | {"schedule": "cosine", "label_smoothing": 0.1, "max_grad_norm": 0.5}
    built_in, own = (
        audit(tiny_spec(federation=federation, membership=MEMBERSHIP)).arms[0]
        for federation in (keys, {"train": like_the_built_in_loop})
    )
    assert own.accuracy == built_in.accuracy
    for attack in ("loss", "lira", "local-trajectory"):
        assert auc(own, attack).value == pytest.approx(auc(built_in, attack).value, abs=0.003)


def test_a_client_keeps_its_state_between_rounds():
    def count(model, dataset, context):
        context.state["calls"] = context.state.get("calls", 0) + 1
        next(model.parameters()).data.fill_(10 * context.state["calls"] + context.client)
        model.output.bias.data.fill_(dataset[0][0].sum())

    *_, last = simulator(federation={"train": count})
    assert last.sent[:, 0].tolist() == [20, 21, 22]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("raise KeyError('rate')", "line 2"),
        ("next(model.parameters()).data.fill_(float('nan'))", "a NaN"),
        ("import torch; model.extra = torch.nn.Linear(1, 1)", "adds extra"),
    ],
)
def test_a_faulty_function_is_found_before_training_with_its_file(tmp_path, body, words):
    (tmp_path / "loop.py").write_text(f"def train(model, dataset, context):\n    {body}\n")
    (fault,) = faults_of(tiny_spec(federation={"train": f"{tmp_path}/loop.py:train"}))
    assert words in fault
    assert "loop.py" in fault


def test_a_file_that_hangs_on_import_is_broken_off(tmp_path, monkeypatch):
    monkeypatch.setattr("fedaudit.federation.own_loop.MOST_IMPORT_SECONDS", 0.2)
    (tmp_path / "loop.py").write_text("import time\nwhile True:\n    time.sleep(0.01)\n")
    (fault,) = faults_of(tiny_spec(federation={"train": f"{tmp_path}/loop.py:train"}))
    assert "it still ran after" in fault


def test_a_defence_that_needs_the_loop_says_so():
    own = {"train": like_the_built_in_loop}
    (fault,) = faults_of(tiny_spec(federation=own, defenses=[{"name": "l2"}]))
    assert "in your own function" in fault
    private = plan(tiny_spec(federation=own, defenses=[{"name": "dp-sgd", "epsilon": 8.0}]))
    assert any("not for yours" in flag.message for flag in private.arms[1].flags)


def test_local_layers_differ_between_clients_and_never_travel():
    federation = simulator(model={"norm": "batch"}, federation={"local_layers": ["*norm*"]})
    *_, last = federation
    layout = federation.network.layout
    for name in layout.by_name:
        served, sent = (
            [layout.views(row)[name] for row in rows] for rows in (federation.served, last.sent)
        )
        if "tracked" not in name:
            assert served[0].equal(served[1]) != ("norm" in name), name
            assert sent[0].equal(sent[1]) == ("norm" in name), name


def test_secure_aggregation_changes_no_weight_and_shows_the_server_only_the_sum():
    plain, summed = (list(simulator(federation={"secure_aggregation": on})) for on in (False, True))
    assert plain[-1].after.equal(summed[-1].after)
    weights = torch.tensor(summed[0].counts) / summed[0].total_count
    torch.testing.assert_close(summed[0].unmasked(0), weights @ plain[0].sent)
    spec = tiny_spec(federation={"secure_aggregation": True}, membership=MEMBERSHIP)
    assert any("a sum of 3" in flag.message for flag in plan(spec).arms[0].flags)


@pytest.mark.parametrize(
    "tables",
    [
        {"federation": {"secure_aggregation": True, "aggregator": "fedmedian"}},
        {"federation": {"secure_aggregation": True, "topology": "ring"}},
        {
            "federation": {"secure_aggregation": True},
            "defenses": [{"name": "metric-privacy", "noise_multiplier": 0.1}],
        },
    ],
)
def test_what_needs_single_updates_is_refused_under_secure_aggregation(tables):
    (fault,) = faults_of(tiny_spec(**tables))
    assert "secure_aggregation" in fault


def test_local_dp_clips_and_noises_what_a_client_sends():
    def updates(noise):
        defense = {"name": "local-dp", "clip_norm": 0.1, "noise_multiplier": noise}
        first = next(iter(simulator(defenses=[defense])))
        return first.sent - first.before

    assert updates(0.0).norm(dim=1).tolist() == pytest.approx([0.1] * 3, rel=1e-4)
    assert float((updates(2.0) - updates(0.0)).std()) == pytest.approx(0.2, rel=0.05)
