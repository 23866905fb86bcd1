"""The example app, on a real SuperLink and three SuperNodes."""

import importlib
import json
import time
from pathlib import Path

import pytest

from fedaudit.federation.recording.reader import Recording
from fedaudit.support.errors import InputError

pytestmark = pytest.mark.integration
EXAMPLE = Path(__file__).parents[2] / "examples" / "flower"


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        yield importlib.import_module("run")


@pytest.fixture(scope="module")
def consortium(example, tmp_path_factory):
    """The same run without and with the recorder, and then one that is killed in round 3."""
    out = tmp_path_factory.mktemp("consortium")
    with example.Deployment(out / "flower", example.set_up_sites(out)) as flower:
        example.train(flower, out / "plain", {})
        example.train(flower, out / "recorded", {"recording": str(out / "recording")})
        flower.submit({"recording": str(out / "killed"), "rounds": 50}, out / "killed.log")
        deadline = time.monotonic() + example.SECONDS_TO_TRAIN
        while rounds_in(out / "killed") < 2:
            assert time.monotonic() < deadline, (out / "killed.log").read_text()
            time.sleep(0.05)
    return out


def rounds_in(folder):
    try:
        return Recording.open(folder).manifest.rounds_run
    except InputError:
        return 0


def test_the_recorder_changes_no_bit_of_the_weights(consortium):
    plain, recorded = (consortium / run / "weights.safetensors" for run in ("plain", "recorded"))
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
