"""The example job, in NVFlare's own simulator."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fedaudit.federation.layout import Layout
from fedaudit.federation.recording.inference import is_mean
from fedaudit.federation.recording.reader import Recording
from tests.helpers import command

pytestmark = pytest.mark.integration
EXAMPLE = Path(__file__).parents[2] / "examples" / "nvflare"
TWO_RUNS = """
import shutil, sys
from pathlib import Path
import run

out = Path(sys.argv[1])
run.set_up(out)
for name, recording in (("plain", None), ("recorded", out / "recording")):
    shutil.copy(run.train(out, name, recording), out / f"{name}.pt")
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """The same job without and with the recorder. NVFlare takes over its process's logging."""
    out = tmp_path_factory.mktemp("nvflare")
    subprocess.run(
        [sys.executable, "-B", "-c", TWO_RUNS, out], cwd=EXAMPLE, check=True, timeout=900
    )
    return out


def final_model(out, name):
    return torch.load(out / f"{name}.pt")["model"]


def test_the_recorder_changes_no_bit_of_the_weights(out):
    torch.testing.assert_close(
        final_model(out, "recorded"), final_model(out, "plain"), rtol=0, atol=0
    )


def test_the_recorded_differences_add_up_to_the_saved_model(out):
    recording, final = Recording.open(out / "recording"), final_model(out, "recorded")
    layout = Layout.of_arrays(final)
    rounds = list(recording.rounds(layout.pack))
    assert (recording.manifest.finished, recording.manifest.sites) == (True, ("north", "south"))
    assert [played.counts for played in rounds] == [(60, 60)] * 2
    assert all(is_mean(played, layout.parameters) for played in rounds)
    assert torch.equal(rounds[0].before[0], layout.pack(torch.load(out / "initial.pt")))
    assert torch.equal(rounds[-1].after[0], layout.pack(final))


def test_a_site_audits_its_share(out, capsys):
    site = out / "north"
    command(capsys, "share", out / "recording", "--site", "north", "--out", site / "share")
    options = ["--out", site / "result.json", "--workers", 1]
    status, _, errors = command(capsys, "site", site / "share", site / "site.toml", *options)
    assert status in (3, 4), errors
    findings = json.loads((site / "result.json").read_text())["audit"]["findings"]
    (found,) = (each for each in findings if each["attack"] == "update-alignment")
    assert found["observer"] == "participant"
    assert found["metrics"]["auc"]["low"] > 0.5
