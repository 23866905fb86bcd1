"""A user's own network goes through every question and every defence."""

import numpy as np
import pytest
import safetensors.torch

import fedaudit
from fedaudit.defenses.registry import DEFENSES
from tests.data.samples import as_npz, noise
from tests.helpers import audit, faults_of

pytestmark = pytest.mark.slow

NETWORK = """\
from torch import nn


class Network(nn.Module):
    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(input_shape[0], 2, 3), nn.BatchNorm2d(2), nn.ReLU())
        self.body = nn.Sequential(nn.LazyLinear(12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(12, num_classes)
        self.unused = nn.Linear(2, 2)

    def forward(self, images):
        return self.head(self.body(self.stem(images).view(len(images), -1)))
"""
NOISE = {"clip_norm": 5.0, "noise_multiplier": 0.05}
QUESTIONS = {
    "membership": {"reference_models": 2},
    "participation": {"target": 0, "trials": 2, "calibration_trials": 2},
    "unlearning": {"trials": 2, "epochs": 1},
}


@pytest.fixture
def spec(tmp_path, create):
    rows = np.arange(60)
    (tmp_path / "d.npz").write_bytes(as_npz(x=noise(60, 8, 8), y=rows // 20, patient=rows // 2))
    (tmp_path / "net.py").write_text(NETWORK)
    start = create(name="net.py:Network").build(1).state_dict()
    safetensors.torch.save_file(start, tmp_path / "start.safetensors")

    def spec(freeze="stem", **tables):
        return {
            "data": {"source": f"{tmp_path}/d.npz", "group": "patient"},
            "model": {
                "name": f"{tmp_path}/net.py:Network",
                "weights": f"{tmp_path}/start.safetensors",
                "freeze": freeze,
                "normalize": {"mean": 0.5, "std": 0.3},
            },
            "federation": {
                "clients": 2,
                "rounds": 2,
                "class_weights": [1.0, 2.0, 1.0],
                "augment": ["flip"],
            },
            "epsilon_audit": {"trials": 4, "records": 20},
            **tables,
        }

    return spec


def answered(arm):
    """The questions that have findings, none of which may have been skipped."""
    assert [(finding.attack, finding.skipped) for finding in arm.findings if finding.skipped] == []
    return {finding.question for finding in arm.findings}


def test_every_question_and_defence_in_worker_processes(spec):
    # Stacked, since each arm costs forty simulated deletion requests.
    defenses = [
        {"name": "central-dp", **NOISE, "also": [{"name": "local-dp", **NOISE}]},
        {"name": "global-dp", **NOISE, "also": [{"name": "l2"}, {"name": "confidence-clipping"}]},
        {
            "name": "metric-privacy",
            **NOISE,
            "also": [{"name": "augmixcloak"}, {"name": "percentile-privacy"}],
        },
    ]
    names = {part["name"] for stack in defenses for part in (stack, *stack.get("also", []))}
    assert names == set(DEFENSES) - {"dp-sgd"}
    report = fedaudit.run(spec(defenses=defenses, **QUESTIONS), workers=2)
    assert [answered(arm) for arm in report.arms] == [set(QUESTIONS)] * 4


def test_dp_sgd_asks_for_batch_norm_to_be_frozen_and_then_works(spec):
    tables = {"defenses": [{"name": "dp-sgd", **NOISE}], **QUESTIONS}
    (fault,) = faults_of(spec(**tables))
    assert "body.1" in fault
    assert answered(audit(spec(["stem", "body.1"], **tables)).arms[1]) == set(QUESTIONS)


@pytest.mark.parametrize("method", ["federaser", "rapid-retrain"])
def test_the_other_ways_to_unlearn(spec, method):
    (arm,) = audit(spec(unlearning={"trials": 2, "method": method})).arms
    assert answered(arm) == {"unlearning"}
