"""Objects in place of files."""

import json
import threading

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedaudit
from tests.helpers import faults_of, plan, tiny_spec
from tests.jobs.jobs import Tally

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 4)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
CELL = """
import functools, numpy as np
from torch import nn

GAIN = np.ones(1)
gain = functools.cache(lambda: float(GAIN[0]))

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x * gain())

def build(shape, classes):
    return Net(shape[0], classes)
"""


def notebook(cell, file="<cell 1>"):
    names = {"__name__": "__main__"}
    exec(compile(cell, file, "exec"), names)
    return names


def spec_of(model="mlp", source=None, **tables):
    source = {"x": X, "y": Y} if source is None else source
    federation = {"clients": 2, "rounds": 2, "local_epochs": 3, "learning_rate": 0.1}
    return {"data": {"source": source}, "model": {"name": model}, "federation": federation} | tables


def outcome(spec, workers=1, **options):
    """The accuracy, and whether anything was trained for it."""
    tally = Tally()
    report = fedaudit.run(spec, workers=workers, progress=tally, **options)
    return report.arms[0].accuracy.value, any(jobs for jobs, _ in tally.begun)


def dataset_of(source, **keys):
    return plan(spec_of() | {"data": {"source": source, **keys}}).arms[0].arm.dataset


def test_a_frame_reads_as_the_file_that_holds_it(tmp_path):
    frame = pd.DataFrame(X.astype(float).round(2), columns=["a", "b", "c", 4]).assign(
        label=np.where(Y, "yes", "no"),
        code=[250, "V57", None, "E8"] * 50,
        band=pd.cut(X[:, 1], 3),
        patient=np.arange(200) // 2,
    )
    frame.to_csv(tmp_path / "rows.csv", index=False)
    sources = tmp_path / "rows.csv", frame, frame.set_index("patient")
    read = [dataset_of(source, group="patient", categorical=["code"]) for source in sources]
    assert len({dataset.fingerprint for dataset in read}) == 1
    plain = frame[["a", "b", "label"]]
    assert dataset_of(pyarrow.table(plain)).fingerprint == dataset_of(plain).fingerprint


def test_arrays_and_datasets_read_as_an_npz_does(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X[:150], y_train=Y[:150], x_test=X[150:], y_test=Y[150:])
    expected = dataset_of(tmp_path / "a.npz").fingerprint
    x, y = torch.tensor(X), torch.tensor(Y)
    arrays = {"x_train": x[:150], "y_train": list(Y[:150]), "x_test": X[150:], "y_test": y[150:]}
    pair = TensorDataset(x[:150], y[:150]), TensorDataset(x[150:], y[150:])
    for source in (arrays, pair, lambda: pair):
        assert dataset_of(source).fingerprint == expected
    whole = TensorDataset(x, y), (X, Y), [x, pd.Series(Y)], {"x": X, "y": Y}
    assert len({dataset_of(source).fingerprint for source in whole}) == 1


def test_arrays_that_change_in_place_are_read_again():
    x = X.copy()
    spec = fedaudit.load_spec(spec_of(source={"x": x, "y": Y}))
    assert outcome(spec)[0] > 0.9
    x[:, 0] = 0
    assert outcome(spec)[0] < 0.75


@pytest.mark.integration
def test_workers_get_a_notebooks_code(tmp_path):
    spec = spec_of(notebook(CELL)["build"], repeats=2)
    accuracy, _ = outcome(spec, workers=2, cache=tmp_path / "several")
    assert outcome(spec, cache=tmp_path / "one") == (accuracy, True)


def test_a_change_to_a_notebooks_code_is_never_missed():
    names = notebook(CELL)
    spec = spec_of(names["build"])
    accuracy, _ = outcome(spec)
    names["GAIN"][0] = 0
    assert outcome(spec)[0] < 0.75 < 0.9 < accuracy


def test_a_module_starts_from_its_own_weights_and_is_left_as_it_was():
    module = nn.Linear(4, 2, bias=False)
    module.weight.data = torch.tensor([[-50.0, 0, 0, 0], [50, 0, 0, 0]])
    assert outcome(spec_of(module))[0] > 0.95
    assert module.weight[1].tolist() == [50, 0, 0, 0]
    module.weight.data *= -1
    assert outcome(spec_of(module))[0] < 0.05


def test_a_sweep_keeps_objects_of_one_name_apart_and_the_report_serialises(tmp_path):
    def scaled(gain):
        return lambda shape, classes: nn.Sequential(nn.Hardtanh(-gain, gain), nn.Linear(4, classes))

    frame = pd.DataFrame(X).assign(label=Y)
    spec = spec_of(source=frame, sweep={"model.name": [scaled(9), scaled(1e-9)]})
    fedaudit.run(spec, tmp_path, workers=1)
    first, second = fedaudit.Report.read(tmp_path).arms
    assert [arm.settings["model.name"] for arm in (first, second)] == ["<lambda>", "<lambda 2>"]
    assert second.accuracy.value < 0.75 < first.accuracy.value
    written = json.loads((tmp_path / "report.json").read_text())["provenance"]["spec"]
    assert written["data"]["source"] == "<DataFrame>"


def test_a_defence_may_be_a_class_of_the_notebook():
    cell = "import fedaudit\nclass Own(fedaudit.Defense):\n    name = 'own'\n    size: int = 1"
    spec = spec_of(defenses=[{"name": notebook(cell)["Own"], "size": 2}])
    report = json.loads(fedaudit.run(spec, workers=1).to_json())
    assert report["arms"][1]["defense_settings"] == [{"name": "own", "size": 2}]


def test_faults_name_the_key_and_the_line():
    lock = threading.Lock()
    broken = notebook(CELL.replace("shape[0]", "shape[5]"))["build"]
    for spec, expected in (
        (spec_of(broken), "model.name: calling build((4,), 2) failed: <cell 1>, line 13"),
        (spec_of(lambda *_: lock and nn.Linear(4, 2)), "cannot be copied: cannot pickle"),
        (spec_of(source={"x": [[1], [2, 3]], "y": Y}), "data.source: 'x' is not an array"),
        (spec_of(source={"x": X, "y": Y[:9]}), "data.source, array 'y': it has 9 values"),
        (spec_of(source=X), "data.source: it does not say which array holds the labels"),
        (spec_of(source=(pd.DataFrame(X), Y)), "as in x.assign(label=y)"),
        (tiny_spec(data={"source": ["a.csv", "b.csv"]}), "Give text, in quotes"),
    ):
        assert expected in faults_of(spec)[0]
