import numpy as np
import pytest

from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.questions.unlearning.federation import TrainedFederation
from fedaudit.questions.unlearning.plan import TrialPlan
from fedaudit.questions.unlearning.positive_control import PositiveControl
from fedaudit.unlearning.requests import Request
from tests.helpers import audit, command, faults_of, finding, plan, tiny_spec, write_spec

CONVOLUTIONAL_HEAD = """
from torch import nn

def build(input_shape, num_classes):
    return nn.Sequential(nn.Conv2d(1, num_classes, 8), nn.Flatten())
"""


def spec(federation=(), limit=0.2, **unlearning):
    """Few federations, to be quick. Each client holds 100 digits."""
    return tiny_spec(
        data={"limit": 900},
        federation={"records_per_client": 100, "learning_rate": 0.03, **dict(federation)},
        unlearning={"trials": 10, "trials_per_federation": 10, **unlearning},
        policy={"max_asr_over_prior": limit},
    )


def asr(arm, attack, observer=None, metric="asr"):
    return finding(arm, attack, observer).metrics[metric].value


def exhibit(arm, name):
    (found,) = [each for each in arm.exhibits if each.id == name]
    return found


def rows(arm, name):
    return {row[0]: row[1:] for row in exhibit(arm, name).rows}


def only_arm(spec):
    (arm,) = audit(spec).arms
    return arm


SGD = {"optimizer": "sgd", "learning_rate": 0.3}


@pytest.fixture(scope="module")
def one_step():
    """Ascent by one full-batch step, for which ULIA's algebra is exact."""
    return only_arm(spec(SGD, epochs=1, learning_rate=0.01, trials=20))


def test_after_one_full_batch_step_g_is_parallel_to_the_true_gradient(one_step):
    assert finding(one_step, "ulia").details["cosine"] < -0.99


def test_ascent_gives_the_label_away_and_fails_the_policy(one_step):
    for attack in ("ulia", "local-only", "global-only"):
        assert asr(one_step, attack) == asr(one_step, attack, metric="asr_unknown_count") == 1
    assert asr(one_step, "calibrated", "server") == asr(one_step, "calibrated", "participant") == 1
    assert asr(one_step, "prior") == pytest.approx(0.1, abs=0.03)
    assert asr(one_step, "random-direction") < 0.35
    assert [cell.verdict for cell in one_step.cells] == ["fail", "fail"]


def test_every_report_holds_the_checks(one_step):
    checks = rows(one_step, "ulia-gradient")
    assert checks["ASR with the earlier rounds"] == checks["ASR without the earlier rounds"]
    assert rows(one_step, "nothing-to-forget")["ulia"][1].value < 0.35
    assert [control.held for control in one_step.controls] == [True, True]
    sweep = exhibit(one_step, "asr-by-threshold").series[0]
    assert sweep.y[0] < 0.5 < sweep.y[sweep.marked[0]]
    for series in exhibit(one_step, "example-request").series:
        assert series.marked == [np.argmax(series.y)]
    assert list(rows(one_step, "unlearning-time")) == ["sga-ewc", "retrain"]


def test_calibrated_reads_what_ulia_misses():
    arm = only_arm(spec(SGD, method="federaser", level="class", threshold="calibrated"))
    assert asr(arm, "calibrated", "server") == asr(arm, "calibrated", "participant") == 1
    assert asr(arm, "ulia") < 0.7
    assert finding(arm, "ulia").details["threshold"] != 0.9


def test_calibrated_tells_two_classes_apart(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(900) % 2
    np.savez(tmp_path / "two.npz", x=rng.normal(labels[:, None], 1, (900, 5)), y=labels)
    two = spec(SGD)
    two["data"]["source"] = str(tmp_path / "two.npz")
    arm = only_arm(two)
    assert asr(arm, "calibrated", "participant") == 1
    assert any("With two classes" in warning for warning in arm.warnings)


def test_a_change_that_becomes_the_global_model_leaves_ulia_no_guess():
    arm = only_arm(spec(SGD, merge="replace", labels=2))
    assert asr(arm, "ulia") == asr(arm, "ulia", metric="asr_unknown_count") == 0
    assert asr(arm, "global-only") > 0.8
    assert arm.verdict == "fail"


def test_clients_that_hold_every_label_are_not_testable_and_never_pass():
    arm = only_arm(spec(level="client", limit=0.5))
    assert asr(arm, "ulia") == asr(arm, "prior") == 1
    assert arm.verdict == "inconclusive"
    assert "not testable" in arm.reasons[0]


def test_a_method_that_does_not_forget_is_seen_beside_retraining():
    arm = only_arm(spec({"rounds": 4}, level="class", learning_rate=1e-12))
    accuracy = rows(arm, "forgetting")
    assert accuracy["Before"][0].value == accuracy["sga-ewc"][0].value > 0.5
    assert accuracy["retrain"][0].value == 0
    assert any("left the global model as it was and did not forget" in w for w in arm.warnings)
    assert arm.verdict != "pass"


def test_a_method_that_wrecks_the_model_is_seen_beside_retraining():
    arm = only_arm(spec({"rounds": 4}, method="rapid-retrain", learning_rate=1e-6, limit=0.85))
    accuracy = rows(arm, "forgetting")
    assert accuracy["rapid-retrain"][2].value < 0.3 < 0.7 < accuracy["retrain"][2].value
    assert "did not keep the rest" in arm.reasons[0]
    assert arm.verdict == "inconclusive"


@pytest.mark.parametrize(("rate", "finishes"), [(1e20, False), (3.0, True)])
def test_ascent_that_diverges_is_failed_unlearning_and_not_privacy(rate, finishes):
    arm = only_arm(spec(SGD, learning_rate=rate))
    assert any("Unlearning failed: sga-ewc diverged" in warning for warning in arm.warnings)
    assert (finding(arm, "ulia").skipped is None) == finishes
    assert arm.verdict != "pass"


def test_noise_at_the_server_stops_the_participant_alone():
    noisy = spec(SGD, trials=30, trials_per_federation=30, learning_rate=1e-4, limit=0.4) | {
        "defenses": [{"name": "central-dp", "clip_norm": 1.0, "noise_multiplier": 0.02}]
    }
    arm = audit(noisy).arms[1]
    assert {cell.observer: cell.evidence == "leak-found" for cell in arm.cells} == {
        "participant": False,
        "server": True,
    }
    assert arm.verdict == "fail"
    assert arm.guarantee is None
    assert "Fisher" in arm.no_guarantee


def test_without_a_server_a_neighbour_runs_every_attack():
    arm = only_arm(spec(SGD | {"topology": "ring", "clients": 4}))
    assert {each.observer for each in arm.findings} == {"participant"}
    assert asr(arm, "local-only") == asr(arm, "calibrated") == 1


def test_two_models_give_away_memorised_records_that_the_last_does_not(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "noise.npz", x=rng.normal(size=(900, 100)), y=np.arange(900) % 3)
    memorising = spec({"clients": 1, "local_epochs": 4}, method="retrain", fraction=0.1)
    memorising["data"]["source"] = str(tmp_path / "noise.npz")
    before, after, difference = (
        a for (a,) in rows(only_arm(memorising), "forgotten-membership").values()
    )
    assert min(before.value, difference.value) > 0.8
    assert after.value == pytest.approx(0.5, abs=0.12)


def test_the_attacker_never_holds_a_record_of_the_federation():
    arm = plan(spec({"partition": "dirichlet"}, trials=30, trials_per_federation=None)).arms[0].arm
    planned, held = (
        TrialPlan(arm.recipe, arm.partition, arm.spec.unlearning, 0),
        np.concatenate(arm.partition.records),
    )
    for job in planned.simulated:
        assert not np.isin(np.concatenate([*job.clients, job.probe]), held).any()
        assert not np.isin(np.concatenate(job.clients), job.strangers).any()
    assert not np.isin(planned.judged[0].strangers, held).any()
    assert sum(len(job.requests) for job in planned.simulated) == 40
    assert len({job.seed for job in (*planned.judged, *planned.simulated)}) == 10 + 8


def test_only_the_time_differs_between_two_runs_of_a_job():
    arm = plan(spec(method="federaser", trials=2)).arms[0].arm
    (job,) = TrialPlan(arm.recipe, arm.partition, arm.spec.unlearning, 0).judged
    one, other = job.run([], "cpu"), job.run([], "cpu")
    differing = [name for name in one if one[name].tobytes() != other[name].tobytes()]
    assert differing == ["yardstick/seconds"]


def test_a_model_with_no_output_layer_and_an_impossible_request_exit_with_2(tmp_path, capsys):
    (tmp_path / "net.py").write_text(CONVOLUTIONAL_HEAD)
    bad = spec(fraction=0.9) | {"model": {"name": "net.py:build"}}
    status, _, errors = command(capsys, "check", write_spec(tmp_path / "spec.toml", bad))
    assert status == 2
    assert "unlearning.fraction" in errors
    assert "no torch.nn.Linear" in errors


def test_a_frozen_output_layer_is_refused():
    (fault,) = faults_of(spec() | {"model": {"freeze": ["output"]}})
    assert "no trained matrix" in fault


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_positive_control_fails_when_the_attacks_are_blind(monkeypatch, tmp_path, is_broken):
    control = PositiveControl(plan(spec()).arms[0].arm.dataset, 0)
    if is_broken:
        answer = TrainedFederation.answer
        monkeypatch.setattr(
            TrainedFederation,
            "answer",
            lambda self, request, *rest: answer(self, Request(request.requester), *rest),
        )
    with Runner(Cache(tmp_path), 1) as runner:
        assert control.judge(runner.run(control.jobs())).held != is_broken
