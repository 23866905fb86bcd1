"""Whole audits on small data, with leaks that are planted or that cannot be there."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fedaudit.attacks.membership.simple import Loss
from fedaudit.audit.reasons import reasons_of
from fedaudit.audit.verdict import decide
from fedaudit.federation.records import Records
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.questions.federations import federations_of
from fedaudit.questions.membership.controls import PositiveControl
from fedaudit.questions.membership.findings import Truth, judge_attack
from fedaudit.questions.policy import policy_model
from fedaudit.sources.federations import Federations
from fedaudit.sources.positions import AttackAssignment, AttackerPosition
from fedaudit.sources.scoring import score
from fedaudit.tasks.classification import Classification
from tests.helpers import auc, audit, faults_of, finding, plan, tiny_spec

SLOW = ["shadow-classifier"]


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Random labels on random features, so that all that is learnt is memorised."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("noise") / "noise.npz"
    features = rng.normal(size=(750, 40)).astype(np.float32)
    np.savez(path, x=features, y=rng.integers(4, size=750), patient=np.arange(750) // 3)
    return path


def memorising(source, **tables):
    training = {"clients": 4, "rounds": 4, "local_epochs": 6}
    return tiny_spec(
        data={"source": str(source), "limit": 750, **tables.pop("data", {})},
        model={"hidden": [32]},
        federation=training | tables.pop("federation", {}),
        membership={"reference_models": 4, **tables.pop("membership", {})},
        **tables,
    )


def test_the_matched_filter_runs_under_private_training_alone(noise):
    defense = {"name": "dp-sgd", "noise_multiplier": 1.0}
    training = {"optimizer": "sgd", "learning_rate": 0.1}
    membership = {"reference_models": 0, "skip": ["unmixing"]}
    spec = memorising(noise, federation=training, membership=membership, defenses=[defense])
    plain, private = audit(spec).arms
    assert "matched-filter" not in {found.attack for found in plain.findings}
    assert auc(private, "matched-filter", "server").low > 0.65
    assert auc(private, "matched-filter", "participant").low > 0.55


@pytest.mark.parametrize("topology", ["server", "full", "ring", "star"])
def test_every_attack_finds_memorised_records_under_its_own_observer(noise, topology):
    skip = [] if topology == "server" else SLOW
    spec = memorising(noise, federation={"topology": topology}, membership={"skip": skip})
    # At seed 0 the decoy's coins happen to oppose the target's, which is a false alarm.
    report = audit(spec | {"seed": 1, "policy": {"max_auc": 0.6}})
    (arm,) = report.arms
    expected = dict.fromkeys(["loss", "confidence", "entropy", "modified-entropy"], "outsider")
    expected |= dict.fromkeys(["shadow-classifier", "lira", "rmia"], "outsider")
    expected |= {"trajectory": "participant"}
    expected |= dict.fromkeys(["unmixing", "update-span", "touched-inputs"], "participant")
    if topology == "server":
        expected |= dict.fromkeys(["unmixing", "update-span", "touched-inputs"], "server")
        expected |= {"peer-trajectory": "participant"}
        expected |= {"local-trajectory": "server"}
    assert {found.attack: found.observer for found in arm.findings} == expected
    for found in arm.findings:
        if found.attack not in ("entropy", "update-span", "touched-inputs", *skip):
            assert found.metrics["auc"].low > 0.6, found.attack
            assert found.metrics["f1"].value > 0.6, found.attack
            assert len(found.clients) == len(found.classes) == 4
    assert [control.held for control in arm.controls] == [True, True]
    assert report.verdict == "fail"
    assert {cell.observer: cell.verdict for cell in arm.cells} == dict.fromkeys(
        expected.values(), "fail"
    )


def test_on_a_ring_the_worst_observer_of_a_holder_is_a_neighbour(noise):
    spec = memorising(noise, federation={"topology": "ring"}, membership={"skip": SLOW})
    for part in finding(audit(spec).arms[0], "trajectory").clients:
        holder, observer = (int(word[0]) for word in part.label.split("client ")[1:])
        assert (holder - observer) % 4 in (1, 3)


@pytest.mark.slow
def test_a_federation_that_learns_nothing_raises_no_alarm_and_gets_no_pass():
    spec = tiny_spec(
        data={"limit": 1797},
        federation={"learning_rate": 0.0, "rounds": 1, "local_epochs": 1},
        membership={"reference_models": 4},
        policy={"max_auc": 0.62, "max_tpr_at_1pct_fpr": 0.08},
    )
    report = audit(spec)
    (reason,) = report.reasons
    assert report.verdict == "inconclusive"
    assert "guessing the largest class" in reason
    assert all(abs(found.metrics["auc"].value - 0.5) < 0.05 for found in report.arms[0].findings)


def test_too_few_records_are_inconclusive_and_say_how_many_it_takes():
    spec = tiny_spec(
        data={"limit": 150},
        federation={"learning_rate": 0.0},
        membership={"reference_models": 2},
        policy={"max_auc": 0.55},
    )
    report = audit(spec)
    assert report.verdict == "inconclusive"
    assert "at least 200 records" in " ".join(report.reasons)
    assert "would most likely show a fail" in " ".join(report.reasons)
    assert any("cannot pass" in warning for warning in report.arms[0].warnings)


def test_a_spec_that_skips_a_replaced_attack_opens_and_names_the_new_one():
    (arm,) = plan(tiny_spec(membership={"skip": ["update-alignment"]})).arms
    assert any("unmixing has replaced" in warning for warning in arm.warnings())


def test_divergence_is_said_and_cannot_pass():
    wild = {"optimizer": "sgd", "learning_rate": 1e30}
    spec = tiny_spec(federation=wild, membership={"reference_models": 2, "skip": SLOW})
    report = audit(spec | {"policy": {"max_auc": 0.99, "max_tpr_at_1pct_fpr": 1}})
    assert report.verdict == "inconclusive"
    assert any("diverged" in warning for warning in report.arms[0].warnings)


def test_without_references_the_calibrated_attacks_are_skipped_and_the_others_run(noise):
    spec = memorising(noise, membership={"reference_models": 0})
    (arm,) = audit(spec).arms
    assert "1 reference model" in finding(arm, "lira").skipped
    assert auc(arm, "unmixing", "server").low > 0.6
    assert finding(arm, "loss").metrics["f1"].value is None
    assert (
        sum("did not finish" in gap for gap in arm.gaps)
        == sum(found.skipped is not None for found in arm.findings)
        == 6
    )


def test_one_reference_is_enough_for_rmia(noise):
    spec = memorising(noise, membership={"reference_models": 1, "skip": SLOW})
    assert auc(audit(spec).arms[0], "rmia").low > 0.6


@pytest.mark.slow
def test_a_group_shares_its_coin_and_is_more_exposed_than_its_records(noise):
    spec = memorising(noise, data={"group": "patient"}, federation={"local_epochs": 1})
    spec["membership"]["skip"] = SLOW
    arm = plan(spec).arms[0].arm
    federations = federations_of(arm)
    patients = arm.dataset.groups[federations.candidate_set.rows]
    for job in (*federations.targets, *federations.references):
        assert not set(patients[job.mask]) & set(patients[~job.mask])
    found = finding(audit(spec).arms[0], "loss")
    assert (found.unit, found.members + found.non_members) == ("group", 200)
    assert found.groups.metrics["auc"].value > found.metrics["auc"].value + 0.05


def test_repeats_are_pooled_but_are_no_new_records(noise):
    spec = memorising(noise, membership={"skip": SLOW}, federation={"local_epochs": 1})
    once, thrice = (auc(audit(spec | {"repeats": n}).arms[0], "loss") for n in (1, 3))
    assert once.value != thrice.value
    assert thrice.high - thrice.low > 0.9 * (once.high - once.low)


def test_clients_that_never_took_part_are_not_counted_as_members(noise):
    spec = memorising(noise, federation={"rounds": 1, "client_fraction": 0.5})
    spec["membership"]["skip"] = SLOW
    (arm,) = audit(spec).arms
    found = finding(arm, "unmixing", "server")
    assert found.members + found.non_members == 300
    assert len(found.clients) == 2
    assert any("No round sampled client" in gap for gap in arm.gaps)


def test_a_client_without_a_candidate_keeps_the_verdict_from_a_pass():
    counts = {"partition": "table", "counts": [[10] * 10, [10] * 10, [1] + [0] * 9]}
    spec = tiny_spec(federation=counts, membership={"candidates": 20, "reference_models": 2})
    (arm,) = audit(spec | {"policy": {"max_auc": 0.99, "max_tpr_at_1pct_fpr": 1}}).arms
    assert arm.verdict == "inconclusive"
    assert "No candidate belongs to client 2" in arm.reasons[0]


def test_references_are_sampled_as_the_target_is():
    federations = federations_of(
        plan(tiny_spec(federation={"client_fraction": 0.4, "rounds": 9}, membership={})).arms[0].arm
    )
    schedules = {
        tuple(
            tuple(job.simulator(job.recipe.network(0, "cpu")).sampled(number))
            for number in range(1, 10)
        )
        for job in (*federations.targets, *federations.references)
    }
    assert len(schedules) == 1
    assert len(set(*schedules)) > 1


@pytest.mark.parametrize("aggregator", ["fedavgm", "fedyogi"])
def test_a_server_optimiser_does_not_hide_one_of_two_clients_from_the_other(noise, aggregator):
    federation = {"clients": 2, "aggregator": aggregator}
    (arm,) = audit(memorising(noise, federation=federation, membership={"skip": SLOW})).arms
    own_model = auc(arm, "local-trajectory", "participant")
    assert own_model.low > 0.7
    assert auc(arm, "peer-trajectory").value > own_model.value - 0.05


def test_one_sites_exposed_patients_fail_the_policy_although_its_records_pass():
    rng, units = np.random.default_rng(0), np.repeat(np.arange(4000), 30)
    coins, holders = (rng.random(4000) < 0.5)[units], units % 10
    scores = rng.normal(size=len(units)) + 0.22 * (coins & (holders == 7))
    names = [f"site {number}" for number in range(10)]
    truth = Truth(
        coins[None], np.ones_like(coins)[None], 0 * units, holders, units, True, names, "a"
    )
    watch = AttackAssignment(Loss(), "outsider", (AttackerPosition(None, tuple(range(10))),))
    judgement = judge_attack(watch, {"0/scores": scores[None]}, truth)
    assert judgement.findings[0].clients[0].label == "site 7, whole groups"
    decision = decide(judgement, policy_model()(max_auc=0.6), [("membership", "outsider")])
    assert (decision.verdict, len(reasons_of(decision, judgement))) == ("fail", 1)


def test_records_that_are_no_candidates_are_always_trained_on():
    arm = plan(tiny_spec(membership={"candidates": 50})).arms[0].arm
    federations = federations_of(arm)
    (target,), candidate_set = federations.targets, federations.candidate_set
    trained = np.concatenate([client.rows for client in target.clients])
    assert len(candidate_set) == 50
    assert sorted(trained) == sorted(set(arm.dataset.train) - set(candidate_set.rows[~target.mask]))


def test_references_come_in_pairs_that_know_nothing_of_the_targets_coins():
    federations = federations_of(plan(tiny_spec(data={"limit": 1797}, membership={})).arms[0].arm)
    coins = np.array([job.mask for job in federations.references])
    assert (coins.sum(axis=0) == 8).all()
    assert np.abs((coins == federations.targets[0].mask).mean(axis=1) - 0.5).max() < 0.05
    assert replace(federations, reference_count=4).references == federations.references[:4]


def test_the_negative_control_catches_references_that_mirror_the_target(noise, monkeypatch):
    honest = Federations.job

    def mirrored(self, role, index):
        job = honest(self, role, index)
        return replace(job, mask=~honest(self, "target", 0).mask) if role == "reference" else job

    monkeypatch.setattr(Federations, "job", mirrored)
    spec = memorising(noise, membership={"reference_models": 1, "skip": SLOW})
    (negative,) = [c for c in audit(spec).arms[0].controls if c.kind == "negative"]
    assert not negative.held
    assert "rmia" in negative.detail


def test_the_positive_control_fails_when_training_is_broken(monkeypatch, tmp_path):
    dataset = plan(tiny_spec()).arms[0].arm.dataset
    monkeypatch.setattr(
        "fedaudit.federation.simulator.Simulator.train",
        lambda self, number, clients: self.models.expand(len(clients), -1).clone(),
    )
    control = PositiveControl(dataset, Classification(dataset.class_names), "server", 0)
    with Runner(Cache(tmp_path), 1) as runner:
        assert not control.judge(runner.run(control.jobs())).held


def test_the_direction_and_thresholds_come_from_the_references():
    rng = np.random.default_rng(0)
    coins, zeros = rng.random((3, 400)) < 0.5, np.zeros(400, int)
    answers = rng.normal(size=(3, 400, 2))
    answers[..., 0] -= 8 * coins  # Members are answered worse.
    signals = [{"signal/0/signal": own[:, :1], "heard": np.ones(1)} for own in answers]
    watch = AttackAssignment(Loss(), "outsider", (AttackerPosition(None, (0,)),))
    candidates = Records(answers[0], np.arange(400), zeros)
    chosen = SimpleNamespace(labels=zeros, holders=zeros, units=np.arange(400))
    results = score(watch, signals[:1], signals[1:], coins[1:], candidates, chosen)
    assert (results["0/guesses"][0] == coins[0]).mean() > 0.98
    assert results["0/scores"][0, coins[0]].mean() > results["0/scores"][0, ~coins[0]].mean()


@pytest.mark.slow
def test_labels_of_any_form_give_the_same_figures_under_their_own_names(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(120, 6)).astype(np.float32), rng.integers(3, size=120)
    forms = {"plain": y, "sparse": np.array([3, 7, 12])[y, None], "text": np.array(list("abc"))[y]}
    found = {}
    for name, labels in (forms | {"one-hot": np.eye(3)[y]}).items():
        np.savez(tmp_path / f"{name}.npz", x=x, y=labels)
        spec = tiny_spec(data={"source": str(tmp_path / f"{name}.npz")})
        spec["membership"] = {"reference_models": 2, "skip": SLOW}
        found[name] = finding(audit(spec).arms[0], "lira")
    assert all(own.metrics == found["plain"].metrics for own in found.values())
    assert {part.name for part in found["sparse"].classes} == {"3", "7", "12"}
    assert {part.name for part in found["text"].classes} == set("abc")


def test_a_plan_with_too_few_records_is_refused():
    (fault,) = faults_of(tiny_spec(membership={"candidates": 4000}))
    assert fault.startswith("membership.candidates: it is 4,000, and the clients hold 240 records")
    (fault,) = faults_of(tiny_spec(federation={"records_per_client": 2}, membership={}))
    assert "6 records are too few" in fault


def test_the_positive_control_holds_on_images_that_are_all_alike(tmp_path):
    rng = np.random.default_rng(0)
    head = 220 * (np.hypot(*np.mgrid[-16:16, -16:16]) < 12)
    images = head + rng.integers(0, 6, (300, 32, 32))
    np.savez(tmp_path / "scans.npz", x=images.astype(np.uint8), y=np.arange(300) % 2)
    dataset = plan(tiny_spec(data={"source": str(tmp_path / "scans.npz")})).arms[0].arm.dataset
    control = PositiveControl(dataset, Classification(dataset.class_names), "server", 0, SLOW)
    with Runner(Cache(), 1) as runner:
        assert control.judge(runner.run(control.jobs())).held


@pytest.mark.slow
def test_of_two_clients_a_skipped_attack_on_updates_is_missed_by_the_participant_too():
    membership = {"reference_models": 2, "skip": ["local-trajectory"]}
    policy = {"max_auc": 0.99, "max_tpr_at_1pct_fpr": 1, "observers": ["participant"]}
    report = audit(tiny_spec(federation={"clients": 2}, membership=membership, policy=policy))
    assert (report.verdict, "local-trajectory" in report.reasons[0]) == ("inconclusive", True)
