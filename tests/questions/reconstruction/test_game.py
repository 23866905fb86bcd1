"""Records that can be rebuilt by construction, and attacks that rebuild nothing."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedaudit
from fedaudit.attacks.reconstruction.traps import TrapWeights
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.questions.reconstruction.likeness import first_inputs, likeness
from fedaudit.questions.reconstruction.updates import SeenUpdate
from fedaudit.site.result import SiteResult
from fedaudit.sources.recorded.tampering import signs_of_tampering
from tests.helpers import audit, command, faults_of, finding, plan, tiny_spec, write_spec

LAZY = """
import numpy as np
import fedaudit


class OwnRecords(fedaudit.ReconstructionAttack):
    name = "own-records"

    def observe(self, view):
        return {"guesses": view.own_inputs[0].numpy()}


class ClassMeans(fedaudit.ReconstructionAttack):
    name = "class-means"

    def observe(self, view):
        x, y = view.own_inputs[0].numpy(), view.population.labels
        return {"guesses": np.stack([x[y == label].mean(axis=0) for label in np.unique(y)])}
"""


def spec(federation=(), steps=40, **tables):
    """Each client sends one step of SGD on about four records."""
    small = {"clients": 6, "records_per_client": 8, "rounds": 1, "local_epochs": 1}
    return tiny_spec(
        data={"limit": 900},
        model={"hidden": [128]},
        federation=small | {"optimizer": "sgd", "learning_rate": 0.1} | dict(federation),
        reconstruction={"steps": steps, **tables.pop("reconstruction", {})},
        policy={"max_rebuilt": 0.1},
        **tables,
    )


def share(arm, attack, observer="server", metric="rebuilt"):
    return finding(arm, attack, observer).metrics[metric].value


def test_small_updates_are_rebuilt_and_only_the_pictures_hold_records(tmp_path):
    pictures = tmp_path / "pictures.html"
    report = fedaudit.run(spec(steps=60), tmp_path / "out", workers=1, pictures=pictures)
    (arm,) = report.arms
    assert (report.verdict, [control.held for control in arm.controls]) == ("fail", [True, True])
    assert share(arm, "dense-readout", metric="copied") > 0.8
    assert share(arm, "gradient-matching") > 0.6
    assert share(arm, "label-counts", metric="labels_counted") > 0.8
    assert "<img" in pictures.read_text()
    assert pictures.stat().st_mode & 0o077 == 0
    assert "<img" not in (tmp_path / "out" / "report.html").read_text()


def test_class_means_and_the_attackers_own_records_score_nothing(tmp_path):
    (tmp_path / "lazy.py").write_text(LAZY)
    own = [f"{tmp_path}/lazy.py:{name}" for name in ("OwnRecords", "ClassMeans")]
    larger = {"records_per_client": 100}
    (arm,) = audit(spec(larger, steps=1, reconstruction={"extra_attacks": own})).arms
    assert share(arm, "own-records") == share(arm, "class-means", metric="copied") == 0
    means = finding(arm, "class-means", "server").metrics["rebuilt"]
    assert means.low <= 0 <= means.high
    assert abs(means.value) < 0.05


@pytest.mark.slow
def test_dp_sgd_leaves_nothing_to_rebuild():
    _, private = audit(spec(steps=10, defenses=[{"name": "dp-sgd", "epsilon": 4.0}])).arms
    assert share(private, "dense-readout") == share(private, "gradient-matching") == 0


@pytest.mark.slow
def test_a_server_that_cheats_gets_round_secure_aggregation():
    federation = {"secure_aggregation": True, "records_per_client": 60, "batch_size": 64}
    (arm,) = audit(spec(federation, steps=5, reconstruction={"malicious": True})).arms
    assert share(arm, "dense-readout") < 0.2
    assert share(arm, "trap-weights", "malicious-server") > 0.5


def test_the_codes_of_a_record_are_read_from_an_embedding():
    def model(input_shape, num_classes):
        return torch.nn.Sequential(torch.nn.EmbeddingBag(3000, 16), torch.nn.Linear(16, 4))

    rng = np.random.default_rng(0)
    data = {"source": {"x": rng.integers(3000, size=(300, 6)), "y": rng.integers(4, size=300)}}
    report = audit(spec() | {"data": data, "model": {"name": model}})
    assert share(report.arms[0], "token-readout", metric="rare_tokens") > 0.8
    assert report.verdict != "pass"


def test_the_attackers_records_lead_to_no_candidate():
    (_, game, *_) = plan(spec()).arms[0].games
    dataset, own = game.attacker.recipe.dataset, game.attacker.records()
    assert not np.shares_memory(own.source, dataset.features)
    assert set(game.attacker.own_rows) <= set(dataset.test)


def test_a_round_that_is_not_trained_is_refused():
    (fault,) = faults_of(spec(reconstruction={"rounds": [2]}))
    assert "round 2 is not trained" in fault


def test_a_trap_and_a_dead_model_are_noticed_and_an_honest_one_is_not():
    (_, game, *_) = plan(spec()).arms[0].games
    recipe = game.attacker.recipe
    network = recipe.network(0, "cpu")
    start, records = network.initial, Records.of(recipe.dataset, recipe.dataset.train)
    update = SeenUpdate(start, start, (0,), 4, 1)
    views = (game.attacker.view(network, update, own) for own in ({"ratio": 16.0}, {"spread": 1.0}))
    models = start, *map(TrapWeights().model_to_send, views), torch.zeros_like(start)
    # A careful server would hide the trap's second layer.
    later = network.layout.by_name["output.weight"].span
    models[2][later] = start[later] * 1e-6
    honest, binned, rare, dead = (" ".join(signs_of_tampering(network, m, records)) for m in models)
    assert honest == ""
    assert "one direction" in binned
    assert "fire for few records" in rare
    assert "cannot learn" in dead


@pytest.mark.slow
def test_a_site_rebuilds_its_records_from_the_updates_that_it_sent(tmp_path, capsys):
    tables = spec({"clients": 2, "batch_size": 64}, steps=5)
    tables["model"] = {"hidden": [1024]}
    tables["federation"]["records_per_client"], tables["data"]["test_fraction"] = 40, 0.5
    path, result = write_spec(tmp_path / "spec.toml", tables), tmp_path / "site.json"
    assert command(capsys, "record", path, "--out", tmp_path / "run")[0] == 0
    options = "--name", "client 0", "--out", result, "--workers", 1
    status, _, errors = command(capsys, "site", tmp_path / "run", path, *options)
    assert status == 3, errors
    # A thousand guesses beat the attacker's dozen records for every candidate, in or out.
    found = SiteResult.read(result).audit
    assert share(found, "dense-readout", "participant") > 0.8
    assert any("near most non-members" in gap for gap in found.gaps)


def test_a_small_client_is_attacked_in_a_round_in_which_it_trains():
    counts = [[8] * 10] * 5 + [[1] * 10]
    federation = {"partition": "table", "counts": counts, "rounds": 9, "client_fraction": 0.4}
    added = 0
    for seed in range(6):
        given = tiny_spec(data={"limit": 900}, federation=federation, reconstruction={}, seed=seed)
        given["federation"] = federation
        (game,) = (own for own in plan(given).arms[0].games if hasattr(own, "attempts"))
        target = game.attempts[0].jobs[0].target
        simulator = target.simulator(target.recipe.network(0, "cpu"))
        own = {number for number in range(1, 10) if 5 in simulator.sampled(number)}
        assert not own or own & set(game.rounds)
        added += len(game.rounds) > 2
    assert added


def test_silence_under_adam_is_no_pass_but_for_the_outsider():
    federation = {"clients": 2, "records_per_client": 300, "rounds": 3, "local_epochs": 2}
    tables = spec(federation | {"optimizer": "adam", "learning_rate": 0.001}, steps=2)
    tables["policy"] = {"max_rebuilt": 0.2}
    (arm,) = audit(tables).arms
    verdicts = {cell.observer: cell.verdict for cell in arm.cells}
    assert verdicts == {"outsider": "pass", "participant": "inconclusive", "server": "inconclusive"}
    assert any("train with adam" in gap for gap in arm.gaps)


def test_a_model_that_was_trained_on_few_records_gives_them_to_an_outsider():
    tables = spec({"clients": 2, "records_per_client": 12, "rounds": 10}, steps=2)
    tables["model"] = {"hidden": [512]}
    (arm,) = audit(tables).arms
    assert share(arm, "dense-readout", "outsider") > 0.5
    assert {cell.observer: cell.verdict for cell in arm.cells}["outsider"] == "fail"


@pytest.mark.parametrize(("optimizer", "options"), [("sgd", "ratio"), ("adam", "spread")])
def test_a_trap_catches_records_behind_convolutions(optimizer, options):
    tables = spec({"optimizer": optimizer, "learning_rate": 0.001}, steps=100)
    tables["model"] = {"name": "cnn", "channels": [16], "pool_last": False, "hidden": [64]}
    (_, game, *_) = plan(tables).arms[0].games
    attacker, trap = game.attacker, TrapWeights()
    dataset, network = attacker.recipe.dataset, attacker.recipe.network(0, "cpu")
    honest = SeenUpdate(network.initial, network.initial, (0,), 24, 1)
    view = attacker.view(network, honest, {options: 1.0})
    sent, records = trap.model_to_send(view), Records.of(dataset, dataset.train[:24])
    (after,) = train_clients(network, view.training, [ClientFit(0, sent, records, 0)])
    guesses = trap.observe(replace(view, before=sent, after=after))["guesses"]
    true, own = (first_inputs(x, are_ids=False) for x in (records, view.population))
    assert (likeness(guesses, true, own).ratio < 0.5).mean() > 0.3


def test_noise_is_stated_beside_the_update():
    defense = {"name": "local-dp", "noise_multiplier": 0.01, "clip_norm": 5.0}
    plain, noisy = audit(spec({"clients": 2}, steps=1, defenses=[defense])).arms
    assert not [own for own in plain.exhibits if own.id == "noise-beside-update"]
    (table,) = (own for own in noisy.exhibits if own.id == "noise-beside-update")
    ((_, size, at_client, at_server),) = table.rows
    assert float(size) * float(at_client) == pytest.approx(0.05, rel=0.1)
    assert float(at_server) == 0
