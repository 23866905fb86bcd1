"""Flower apps of scikit-learn and Keras, recorded and audited from the app's own function."""

import os
import runpy

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg

from fedaudit.federation.recording.updates import Update
from fedaudit.federation.recording.writer import RecordingWriter
from fedaudit.flower import Recorder
from tests.flower.support import NAMES, LocalGrid
from tests.helpers import auc, write_spec
from tests.site.sites import audit_at, site_records

os.environ.setdefault("KERAS_BACKEND", "torch")
LINEAR = """
from sklearn.linear_model import LogisticRegression

def build():
    return LogisticRegression(C=100, max_iter=20, warm_start=True, solver="saga")

def start():
    import numpy
    return [numpy.zeros((10, 64)), numpy.zeros(10)]

def fit(arrays, x, y):
    model = build()
    model.coef_, model.intercept_ = arrays
    model.fit(x.astype(float), y)
    return [model.coef_, model.intercept_]
"""
KERAS = """
import keras
from keras import layers

def build(learning_rate=0.01):
    model = keras.Sequential([
        keras.Input((8, 8, 1)),
        layers.Conv2D(16, 3, activation="relu"),
        layers.Flatten(),
        layers.Dropout(0.1),
        layers.Dense(10, activation="softmax"),
    ])
    model.compile(keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy")
    return model

def start():
    keras.utils.set_random_seed(0)
    return build().get_weights()

def fit(arrays, x, y):
    model = build()
    model.set_weights(arrays)
    model.fit(x, y, epochs=10, batch_size=75, verbose=0)
    return model.get_weights()
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("code", "shape"), [(LINEAR, (64,)), (KERAS, (8, 8, 1))], ids=["linear", "keras"]
)
def test_a_run_that_sends_lists_of_arrays_is_audited_with_no_port(tmp_path, code, shape):
    (tmp_path / "task.py").write_text(code)
    task, records = runpy.run_path(str(tmp_path / "task.py")), site_records()
    for own in records.values():
        own |= {key: own[key].reshape(-1, *shape) for key in ("x_train", "x_test")}

    def train(node, number, arrays):
        own, listed = records[NAMES[node]], [arrays[str(n)] for n in range(len(arrays))]
        sent = task["fit"](listed, own["x_train"], own["y_train"])
        return {str(n): array for n, array in enumerate(sent)}

    strategy = Recorder(FedAvg(fraction_evaluate=0.0), tmp_path / "run")
    strategy.start(LocalGrid(train, counts=[150] * 3), ArrayRecord(task["start"]()), num_rounds=2)
    np.savez(tmp_path / "records.npz", **records["north"])
    tables = {
        "data": {"source": "records.npz"},
        "model": {"name": "task.py:build"},
        "federation": {"local_epochs": 10, "batch_size": 75},
        "membership": {"reference_models": 0},
        "policy": {"max_auc": 0.6},
    }
    arm = audit_at(tmp_path / "run", write_spec(tmp_path / "site.toml", tables)).result.audit
    assert (arm.verdict, arm.utility.value > 0.4) == ("fail", True)
    assert auc(arm, "loss").value > 0.53
    assert [c.id for c in arm.checks if c.kind == "not-what-ran" and c.outcome == "failed"] == []


def test_a_run_that_sends_trees_is_pointed_to_the_finished_model(tmp_path):
    said, trees = [], {"0": np.frombuffer(b'{"learner":{}}', np.uint8)}
    writer = RecordingWriter(tmp_path, alarm=said.append)
    writer.add_round(1, {"0": trees["0"][:0]}, trees, [Update("north", trees, 9)])
    assert "only the finished model" in said[0]
