"""NVFlare's own workflows in its simulator. The sites add 1 and 3 to a weight that starts at 9."""

import subprocess
import sys
from pathlib import Path

import pytest

from fedaudit.federation.recording.extras import describe
from fedaudit.federation.recording.reader import Recording

pytestmark = pytest.mark.integration


def simulate(folder, job):
    script = Path(__file__).with_name("workflows.py")
    subprocess.run([sys.executable, "-B", script, folder, job], check=True, timeout=600)
    recording = Recording.open(max(folder.glob("recording*")))
    rounds = recording.rounds(lambda arrays: arrays["numpy_key"].flatten()[-1:])
    steps = [(r.before.item(), r.sent.flatten().tolist(), r.after.item()) for r in rounds]
    assert recording.manifest.finished
    return recording, steps


def test_a_server_step_cyclic_training_and_cross_site_evaluation_are_recorded_as_run(tmp_path):
    recording, (halved, *hops) = simulate(tmp_path, "several")
    assert halved == (9, [10, 12], 5.5)
    assert recording.follows_on
    assert all(sent == [after] and after - before in (1, 3) for before, sent, after in hops)
    assert hops[-1][-1] == 5.5 + 2 * (1 + 3)
    for site, best in enumerate((-1, -3)):
        (passed,) = recording.passed_models(site)
        assert passed.to_sites
        assert recording.folder.read_model(passed.model)["numpy_key"][0, 0] == best
    assert {(e.task, e.name) for e in recording.extras(0).items} == {
        ("tracking", "loss"),
        ("evaluate", "accuracy"),
    }
    assert describe(recording.extras(1).bulk) == "rows (train, 40 numbers)"
    assert recording.extras(None).items == ()

    own = Recording.open(*tmp_path.glob("own/south-run-*"))
    assert set(own.extras(0).items) == set(recording.extras(1).items)
    assert [update.model for entry in own.entries for update in entry.updates] == [
        update.model for entry in recording.entries for update in entry.updates if update.site == 1
    ]
    assert own.passed_models(0)[0].model == recording.passed_models(1)[0].model


def test_a_job_with_no_custom_code_runs_and_its_filtered_model_is_the_start(tmp_path):
    recording, steps = simulate(tmp_path, "stock")
    assert steps == [(4, [5, 5], 5)]
    assert recording.extras(0).items == ()


def test_a_second_simulation_is_recorded_apart_at_the_sites(tmp_path):
    for _ in range(2):
        simulate(tmp_path, "stock")
    own = [Recording.open(folder).manifest for folder in sorted((tmp_path / "own").iterdir())]
    assert [manifest.rounds_run for manifest in own] == [1] * 4
    assert own[0].run == own[2].run != own[1].run == own[3].run
