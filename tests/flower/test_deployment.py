"""The example app, on a real SuperLink and three SuperNodes."""

import importlib
import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedaudit.federation.recording.reader import Recording
from fedaudit.support.errors import InputError
from tests.helpers import command

pytestmark = pytest.mark.integration
EXAMPLE = Path(__file__).parents[2] / "examples" / "flower"


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        yield importlib.import_module("run")


@pytest.fixture(scope="module")
def consortium(example, tmp_path_factory):
    """Each interface's run without and with recorders, and then one that is killed in round 3."""
    out = tmp_path_factory.mktemp("consortium")
    with example.Deployment(out / "flower", example.set_up_sites(out)) as flower:
        example.train(flower, out / "plain", {})
        example.train(flower, out / "recorded", {"recording": str(out / "recording")})
        legacy = legacy_app(example.APP, out / "legacy-app")
        example.train(flower, out / "legacy-plain", {}, legacy)
        example.train(flower, out / "legacy-recorded", {"recording": str(out / "legacy")}, legacy)
        flower.submit({"recording": str(out / "killed"), "rounds": 50}, out / "killed.log")
        deadline = time.monotonic() + example.SECONDS_TO_TRAIN
        while rounds_in(out / "killed") < 2:
            assert time.monotonic() < deadline, (out / "killed.log").read_text()
            time.sleep(0.05)
    return out


def legacy_app(app, folder):
    shutil.copytree(app, folder)
    shutil.copy(Path(__file__).with_name("legacy_app.py"), folder / "hospitals")
    project = folder / "pyproject.toml"
    text = project.read_text().replace("server_app:app", "legacy_app:server")
    project.write_text(text.replace("client_app:app", "legacy_app:client"))
    return folder


def rounds_in(folder):
    try:
        return Recording.open(folder).manifest.rounds_run
    except InputError:
        return 0


@pytest.mark.parametrize("runs", [("plain", "recorded"), ("legacy-plain", "legacy-recorded")])
def test_the_recorders_change_no_bit_of_the_weights(consortium, runs):
    plain, recorded = (consortium / run / "weights.safetensors" for run in runs)
    assert plain.read_bytes() == recorded.read_bytes()


def test_a_server_killed_in_round_3_leaves_two_rounds_readable(consortium):
    killed, whole = (Recording.open(consortium / name) for name in ("killed", "recording"))
    assert not killed.manifest.finished
    assert [entry.after for entry in killed.entries] == [e.after for e in whole.entries[:2]]
    played = list(killed.rounds(lambda arrays: arrays["3.bias"]))
    assert [len(each.senders) for each in played] == [3, 3]


def test_each_site_audits_its_share_and_the_results_merge(example, consortium):
    verdict = example.audit(consortium, consortium / "recording")
    report = json.loads((consortium / "report" / "report.json").read_text())
    assert report["verdict"] == verdict != "pass"
    assert [arm["settings"]["site"] for arm in report["arms"]] == list(example.SITES)
    for arm in report["arms"]:
        (found,) = (each for each in arm["findings"] if each["attack"] == "update-alignment")
        assert found["metrics"]["auc"]["low"] > 0.5


def test_a_legacy_run_is_audited_alike_from_the_servers_recording_and_the_sites_own(
    consortium, capsys
):
    site, aucs = consortium / "north", []
    final = load_file(consortium / "legacy-recorded" / "weights.safetensors")
    spec, result = site / "quick.toml", site / "legacy.json"
    spec.write_text((site / "site.toml").read_text() + "[membership]\nreference_models = 0\n")
    for folder in (consortium / "legacy", site / "own-recording"):
        recording = Recording.open(folder)
        assert (recording.manifest.finished, len(recording.entries)) == (True, 2)
        torch.testing.assert_close(recording.latest_model(), final, rtol=0, atol=0)
        options = ["--name", "north", "--out", result, "--workers", 1]
        status, _, errors = command(capsys, "site", folder, spec, *options)
        assert status in (3, 4), errors
        findings = json.loads(result.read_text())["audit"]["findings"]
        aucs += [f["metrics"]["auc"] for f in findings if f["attack"] == "update-alignment"]
    servers, own = aucs
    assert own["low"] > 0.5
    assert own["value"] == pytest.approx(servers["value"], abs=0.01)
