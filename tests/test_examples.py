"""The worked examples, each from a table to the merged pass on its own framework."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedaudit.federation.recording.reader import Recording

pytestmark = pytest.mark.integration
EXAMPLES = Path(__file__).parents[1] / "examples"
SITES = ["north", "south", "west"]


def run_to_a_proven_pass(framework, out, rounds):
    """Run an example, with fewer rounds and no reference models, which a proof does not need."""
    script, spec = EXAMPLES / framework / "run.py", out.with_suffix(".toml")
    text = (EXAMPLES / "consortium" / "site.toml").read_text()
    text = text.replace("reference_models = 2", "reference_models = 0")
    spec.write_text(text.replace("rounds = 2", f"rounds = {rounds}"))
    subprocess.run([sys.executable, "-B", script, out, "--spec", spec], check=True, timeout=1800)
    report = json.loads((out / "report" / "report.json").read_text())
    assert report["verdict"] == "pass"
    assert [arm["settings"]["site"] for arm in report["arms"]] == SITES
    for arm in report["arms"]:
        proven = {cell["observer"] for cell in arm["cells"] if cell["rests_on_proof"]}
        assert proven >= {"outsider", "participant", "server"}
        assert arm["guarantee"]["unit"] == "group"
        assert arm["guarantee"]["epsilon"] == pytest.approx(1, abs=0.02)


def test_flower_behind_secure_aggregation(tmp_path):
    run_to_a_proven_pass("flower", out := tmp_path / "run", rounds=1)
    own = [Recording.open(out / site / "recordings") for site in SITES]
    assert all(each.manifest.secure_aggregation and each.manifest.finished for each in own)
    last = [(each.folder, each.entries[-1].updates[0]) for each in own]
    sent = [folder.read_model(update.model)["0"].numpy() for folder, update in last]
    mean = np.average(sent, axis=0, weights=[update.count for _, update in last])
    np.testing.assert_allclose(np.load(out / "weights.npz")["arr_0"], mean, atol=1e-3)


def test_nvflare_in_its_simulator(tmp_path):
    run_to_a_proven_pass("nvflare", out := tmp_path / "run", rounds=2)
    recording = Recording.open(out / "north" / "share")
    assert recording.manifest.finished
    assert [entry.is_mean for entry in recording.entries] == [True, True]
