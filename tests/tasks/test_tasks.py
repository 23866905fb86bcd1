"""Each task: a planted leak is found, an untrained model gives none, and utility is a library's."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import somersd
from sklearn import metrics

from fedaudit.federation.records import Records
from fedaudit.questions.federations import federations_of
from tests.helpers import auc, audit, faults_of, plan

COX = f"{Path(__file__).parents[2]}/examples/own_task/cox.py:Cox"
RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 30)).astype(np.float32)
TARGETS = {
    "multi-label": (X[:, :3] + 2 * RNG.normal(size=(400, 3)) > 0).astype(int),
    "regression": X[:, :2] + 2 * RNG.normal(size=(400, 2)),
    COX: np.column_stack([RNG.exponential(np.exp(-X[:, 0] / 2)), RNG.random(400) < 0.6]),
}
each_task = pytest.mark.parametrize("task", TARGETS, ids=["multi-label", "regression", "cox"])


def spec(task, learning_rate=0.01, **tables):
    return {
        "task": {"name": task},
        "data": {"source": {"x": X, "y": TARGETS[task]}},
        "model": {"hidden": [64]},
        "federation": {
            "clients": 2,
            "rounds": 2,
            "local_epochs": 10,
            "learning_rate": learning_rate,
        },
        **tables,
    }


JUDGED = {"membership": {"reference_models": 2}, "policy": {"max_auc": 0.6}}


@each_task
@pytest.mark.slow
def test_memorised_targets_are_found(task):
    report = audit(spec(task, **JUDGED))
    assert auc(report.arms[0], "lira").low > 0.6
    (planted,) = [control for control in report.arms[0].controls if control.kind == "positive"]
    assert (report.verdict, planted.held) == ("fail", True)


@each_task
@pytest.mark.slow
def test_an_untrained_model_gives_no_leak(task):
    (arm,) = audit(spec(task, 0.0, **JUDGED)).arms
    assert arm.verdict != "fail"
    assert all(abs(found.metrics["auc"].value - 0.5) < 0.11 for found in arm.findings)


def reference(task, outputs, targets):
    if task == "multi-label":
        return metrics.roc_auc_score(targets, outputs, average="macro")
    return metrics.r2_score(targets, outputs)


@pytest.mark.parametrize("task", ["multi-label", "regression"])
def test_the_utility_is_scikit_learns(task):
    arm = plan(spec(task)).arms[0].arm
    job, test = federations_of(arm).targets[0], Records.of(arm.dataset, arm.dataset.test)
    network = arm.recipe.network(job.seed, "cpu")
    outputs = network.logits(torch.tensor(job.run([], "cpu")["models"][0]), test)
    expected = reference(task, outputs, network.task.targets(test.targets()).numpy())
    assert audit(spec(task)).arms[0].utility.value == pytest.approx(expected, abs=1e-5)


def test_the_c_index_without_censoring_is_somers_d_rescaled():
    task, rng = plan(spec(COX)).arms[0].arm.model.task, np.random.default_rng(0)
    risk = rng.integers(5, size=60)
    time = rng.exponential(np.exp(-risk / 2))
    found = task.utilities["c-index"].measure(np.column_stack([risk, time, np.ones(60)]))
    assert found == pytest.approx((1 + somersd(-time, risk).statistic) / 2)


def test_a_loss_that_belongs_to_a_batch_cannot_be_clipped_by_record():
    (fault,) = faults_of(spec(COX, defenses=[{"name": "dp-sgd", "epsilon": 8.0}]))
    assert "record" in fault


@pytest.mark.parametrize(("method", "forgets"), [("retrain", True), ("sga-ewc", False)])
def test_unlearning_says_whether_a_regression_forgot(method, forgets):
    request = {"method": method, "level": "client", "trials": 6, "learning_rate": 1e-6}
    (arm,) = audit(spec("regression", unlearning=request)).arms
    (table,) = [exhibit for exhibit in arm.exhibits if exhibit.id == "forgotten-membership"]
    before, after, _ = (row[1].value for row in table.rows)
    assert before > 0.65
    assert (after < 0.58) == forgets


def test_naming_forgotten_labels_is_refused_in_a_regression():
    policy = {"max_asr_over_prior": 0.1}
    (fault,) = faults_of(spec("regression", unlearning={}, policy=policy))
    assert "naming forgotten labels works on classes" in fault


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multi-label", "regression"])
def test_participation_noise_and_the_test_of_epsilon_work_for_it(task):
    defenses = [{"name": "dp-sgd", "epsilon": 8.0}, {"name": "central-dp", "noise_multiplier": 1.0}]
    tables = {"participation": {"trials": 4, "calibration_trials": 4}, "epsilon_audit": {}}
    tables = spec(task, defenses=defenses, **tables)
    tables["federation"] |= {"clients": 3, "local_epochs": 1}
    plain, *private = audit(tables).arms
    assert {found.question for found in plain.findings} == {"participation"}
    for arm in private:
        assert any("epsilon_lower_bound" in f.metrics for f in arm.findings)
        assert not arm.refutations
