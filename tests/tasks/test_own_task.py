"""A task from outside the package, through the spec, the verdict and every kind of report."""

import json

import pytest

import fedaudit
from tests.helpers import audit, command, faults_of, tiny_spec, write_spec

DIGIT_VALUE = """
import numpy as np
import fedaudit


def miss(rows):
    return float(np.abs(rows[:, 0] - rows[:, 1]).mean())


class DigitValue(fedaudit.Task):
    name = "digit-value"
    reads = "class"
    num_outputs = 1
    utilities = {"miss": fedaudit.Utility("usual miss", miss, 2.5, higher_is_better=False)}

    def record_losses(self, outputs, targets):
        return (outputs[:, 0] - targets).square()

    def random_targets(self, targets, rng):
        return rng.integers(4, size=len(targets))
"""


@pytest.fixture
def spec(tmp_path):
    def make(code=DIGIT_VALUE, **tables):
        (tmp_path / "task.py").write_text(code)
        return tiny_spec(task={"name": f"{tmp_path / 'task.py'}:DigitValue"}, **tables)

    return make


@pytest.mark.slow
def test_it_appears_in_the_spec_the_verdict_and_the_reports(spec, tmp_path, capsys):
    tables = spec(
        model={"hidden": [64, 64]},
        federation={"clients": 1, "rounds": 3, "local_epochs": 40},
        membership={"reference_models": 2},
        policy={"max_auc": 0.6},
    )
    path = write_spec(tmp_path / "spec.toml", tables)
    assert fedaudit.load_spec(path).task.name.endswith(":DigitValue")
    status, shown, _ = command(
        capsys, "run", path, "--out", tmp_path / "out", "--workers", 1, "--details"
    )
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (status, report["verdict"]) == (3, "fail")
    (arm,) = report["arms"]
    assert (arm["utility"]["name"], arm["accuracy"], arm["gaps"]) == ("miss", None, [])
    assert arm["utility"]["low"] < arm["utility"]["value"] < arm["utility"]["high"] < 2.5
    assert [control["held"] for control in arm["controls"]] == [True, True]
    attacks = {finding["attack"] for finding in arm["findings"]}
    assert {"loss", "lira", "rmia", "local-trajectory", "unmixing"} <= attacks
    assert not attacks & {"confidence", "entropy", "modified-entropy", "shadow-classifier"}
    for text in (shown, (tmp_path / "out" / "report.html").read_text()):
        assert "usual miss" in text.lower()
        assert "accuracy" not in text.lower()


def test_a_signal_that_shows_nothing_fails_the_control_and_cannot_pass(spec):
    blind = "\n    def signal(self, outputs, targets):\n        return 0 * outputs\n"
    report = audit(spec(DIGIT_VALUE + blind, membership={"reference_models": 0}, policy={}))
    (positive,) = [control for control in report.arms[0].controls if control.kind == "positive"]
    assert not positive.held
    assert report.verdict != "pass"


@pytest.mark.parametrize("defense", ["confidence-clipping", "augmixcloak"])
def test_a_defence_about_classes_is_refused_with_the_reason(spec, defense):
    (fault,) = faults_of(spec(membership={}, defenses=[{"name": defense}]))
    assert f"{defense} works on classes, and the task 'digit-value' predicts none" in fault
