"""A user's own attack and defence, as in examples/own_method."""

from pathlib import Path

import pytest

import fedaudit
from tests.helpers import auc, audit, faults_of, finding, plan, tiny_spec, write_spec

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_method" / "audit.toml"
HEAD = "import fedaudit\nclass Mine(fedaudit.QueryAttack):\n    name = 'mine'\n"


def with_attack(folder, source):
    (folder / "mine.py").write_text(source)
    membership = {"reference_models": 0, "extra_attacks": ["mine.py:Mine"]}
    return write_spec(folder / "spec.toml", tiny_spec(membership=membership))


@pytest.mark.slow
def test_the_example_runs_in_worker_processes():
    plain, sparse = fedaudit.run(EXAMPLE, workers=2).arms
    assert auc(plain, "calibrated-margin").low > 0.55
    assert sparse.defense_settings == [{"name": "top-k", "share": 0.05}]
    assert auc(sparse, "calibrated-margin").value < auc(plain, "calibrated-margin").value
    (rounds,) = [exhibit for exhibit in sparse.exhibits if exhibit.id == "rounds"]
    assert rounds.rows[0] == [1, round(0.05 * (64 * 64 + 64 + 64 * 10 + 10))]


def test_an_edited_attack_is_not_answered_from_the_cache(tmp_path):
    found = []
    for sign in "+-":
        body = f"    def score(self, e): return {sign}e.targets['answers'].max(-1)\n"
        found.append(auc(audit(with_attack(tmp_path, HEAD + body)).arms[0], "mine").value)
    assert found[0] == pytest.approx(1 - found[1])
    assert found[0] != pytest.approx(0.5)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("class Mine: pass", "'Mine' is not a fedaudit.QueryAttack or fedaudit.RoundAttack"),
        (HEAD, "'Mine' lacks score"),
        (HEAD.replace("'mine'", "'lira'") + "    score = None", "the name 'lira' is taken"),
        (HEAD + "    score = None\n    observer = 'server'", "the observer of 'mine' is 'server'"),
        ("import absent_module", "mine.py, line 1: ModuleNotFoundError"),
    ],
)
def test_a_faulty_attack_is_refused_before_training(tmp_path, source, expected):
    (fault,) = faults_of(with_attack(tmp_path, source))
    assert expected in fault


@pytest.mark.parametrize(
    ("body", "expected"),
    [("return 1 / 0", "mine.py, line 4: ZeroDivisionError"), ("return [1]", "scores of shape")],
)
def test_an_attack_that_fails_in_a_job_is_bad_input(tmp_path, body, expected):
    with pytest.raises(fedaudit.InputError, match=expected):
        audit(with_attack(tmp_path, f"{HEAD}    def score(self, evidence): {body}\n"))


def test_any_change_of_setting_changes_the_jobs_and_a_new_policy_does_not():
    def keys(**tables):
        return {job.key for job in plan(tiny_spec(**tables)).arms[0].games[0].jobs()}

    changes = [{"seed": 1}, {"data": {"limit": 301}}, {"model": {"hidden": [17]}}]
    for change in [*changes, {"federation": {"batch_size": 31}}]:
        assert keys(**change).isdisjoint(keys())
    assert keys(membership={}, policy={"max_auc": 0.7}) == keys(membership={})


OTHER_QUESTIONS = """
import numpy as np
import fedaudit

class Drift(fedaudit.RoundAttack):
    name = "drift"

    def observe(self, view):
        bias = list(view.seen.arrays(view.seen.after - view.seen.before).values())[-1]
        view.state["total"] = view.state.get("total", 0) + bias.numpy()
        return {}

    def finish(self, view):
        return {"drift": view.state["total"][view.candidates.labels].mean()}

    def score(self, evidence):
        return evidence.targets["drift"][:, None]

class NeedsTheServer(Drift):
    needs = "updates"

class FallingBias(fedaudit.UnlearningAttack):
    name, needs = "falling-bias", "updates"

    def observe(self, view):
        return {"scores": -view.output.biases(view.local.delta).numpy()}

class Peeking(FallingBias):
    needs = "global-models"
"""


def asking(folder, question, attack, federation=None, **keys):
    (folder / "mine.py").write_text(OTHER_QUESTIONS)
    table = {question: {"extra_attacks": [f"mine.py:{attack}"], **keys}}
    return write_spec(folder / "spec.toml", tiny_spec(federation=federation or {}, **table))


def test_an_own_attack_on_participation_keeps_state_and_finds_an_unusual_client(tmp_path):
    skewed = {"partition": "dirichlet", "alpha": 0.1}
    keys = {"target": 0, "trials": 12, "calibration_trials": 2, "stand_in": False}
    (arm,) = audit(asking(tmp_path, "participation", "Drift", skewed, **keys)).arms
    assert auc(arm, "drift", "participant").low > 0.5
    (fault,) = faults_of(asking(tmp_path, "participation", "NeedsTheServer"))
    assert "the server knows who took part" in fault


def test_an_own_attack_on_unlearning_is_shown_what_it_needs_and_no_more(tmp_path):
    keys = {"trials": 10, "trials_per_federation": 40, "epochs": 1}
    (arm,) = audit(asking(tmp_path, "unlearning", "FallingBias", **keys)).arms
    assert finding(arm, "falling-bias", "server").metrics["asr"].value > 0.8
    with pytest.raises(fedaudit.InputError, match="has no attribute 'local'"):
        audit(asking(tmp_path, "unlearning", "Peeking", **keys))
