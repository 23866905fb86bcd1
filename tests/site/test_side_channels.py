"""The verdicts on a run in which more than the rounds' models was sent."""

import numpy as np
import pytest
import torch

from fedaudit.audit.loading import load_spec
from fedaudit.federation.recording.folder import Folder
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.share import export_share
from fedaudit.federation.recording.site_writer import SiteWriter
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.jobs.cache import Cache
from fedaudit.site.recorded_simulation import record_spec
from tests.helpers import auc, command, finding, tiny_spec, write_spec
from tests.site.sites import LOOSE, NAMES, RIGHT, audit_at, site_spec, train, verdicts

PASSES = {"outsider": "pass", "participant": "pass", "server": "pass"}
STEPS = {"local_epochs": 8}


def rounds_of(folder):
    recording = Recording.open(folder)
    read = recording.folder.read_model
    return [
        (e.number, read(e.before), read(e.after), [read(update.model) for update in e.updates])
        for e in recording.entries
    ]


@pytest.fixture(scope="module")
def rounds(tmp_path_factory, records):
    return rounds_of(train(tmp_path_factory.mktemp("run"), records, steps=8))


@pytest.fixture
def audit(tmp_path, rounds, records):
    """Audit north's share of the run, after a function has added to the server's recording."""

    def audit(add, extras=None, policy=LOOSE, is_known=True):
        with RecordingWriter(tmp_path / "run") as writer:
            for number, before, after, models in rounds:
                sent = zip(NAMES, models, strict=True)
                updates = [Update(name, own, 150, extras=extras or {}) for name, own in sent]
                writer.add_round(number, before, after, updates)
            add(writer)
        if not is_known:
            folder = Folder(tmp_path / "run")
            folder.write_manifest(folder.read_manifest().model_copy(update={"extras": None}))
        export_share(Recording.open(tmp_path / "run"), "north", tmp_path / "share")
        tables = {"federation": RIGHT | STEPS, "membership": {"reference_models": 2}}
        spec = site_spec(tmp_path, records["north"], policy=policy, **tables)
        return audit_at(tmp_path / "share", spec).result.audit

    return audit


def said(arm, check):
    return " ".join(str(own) for own in arm.checks if own.id == check)


@pytest.mark.slow
def test_a_few_numbers_are_named_and_leave_the_pass(audit):
    arm = audit(lambda writer: writer.add_extras("south", "query", {"rows": [0] * 99}), {"loss": 1})
    assert verdicts(arm) == PASSES, arm.gaps
    assert "loss (train, 1 number)" in said(arm, "no-metrics-sent")


@pytest.mark.slow
def test_rows_that_are_sent_as_a_metric_bar_the_servers_pass(audit, records):
    arm = audit(lambda _: None, {"rows": records["north"]["x_train"].flatten().tolist()})
    assert verdicts(arm) == PASSES | {"server": "inconclusive"}
    assert "rows (train, 9,600 numbers)" in said(arm, "nothing-else-sent")


@pytest.mark.slow
def test_what_the_server_sends_beside_the_model_bars_the_participants_pass(audit):
    arm = audit(lambda writer: writer.add_extras(None, "train", {"prototypes": np.ones(99)}))
    assert verdicts(arm)["outsider"] == "pass" != verdicts(arm)["participant"]


@pytest.mark.slow
def test_an_older_recording_gives_the_server_no_pass(audit):
    arm = audit(lambda _: None, is_known=False)
    assert verdicts(arm) == PASSES | {"server": "inconclusive"}
    assert "older format" in said(arm, "every-message-recorded")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipients", "observer"), [(NAMES, "participant"), (["north"], "server")]
)
def test_whoever_gets_a_sites_own_model_is_judged_on_it(audit, overfitted, recipients, observer):
    best = rounds_of(overfitted)[0][3][0]

    def evaluate_across_sites(writer):
        writer.add_site_model("north", "submit_model", best)
        writer.add_sent_out("evaluate", best, recipients)

    arm = audit(evaluate_across_sites, policy={"max_auc": 0.65})
    assert auc(arm, "loss").value < 0.6 < 0.7 < auc(arm, "passed-loss").value
    assert {finding(arm, f"passed-{name}").observer for name in ("loss", "unmixing")} == {observer}
    assert verdicts(arm)[observer] == "fail" != verdicts(arm)["outsider"]
    assert (verdicts(arm)["participant"] == "fail") == (observer == "participant")


def test_a_rehearsal_behind_secure_aggregation_keeps_no_update(tmp_path):
    spec = write_spec(tmp_path / "spec.toml", tiny_spec(federation={"secure_aggregation": True}))
    recording = record_spec(load_spec(spec), tmp_path / "run", Cache().data_folder)
    assert recording.manifest.secure_aggregation
    assert {update.model for entry in recording.entries for update in entry.updates} == {None}


@pytest.mark.parametrize("is_list", [False, True])
def test_a_site_can_be_given_the_final_model(tmp_path, rounds, capsys, is_list):
    def sent(model):
        return {str(at): a for at, a in enumerate(model.values())} if is_list else model

    for number, before, _, models in rounds:
        writer = SiteWriter(tmp_path / "own", "flower", "1", "north", 3, len(rounds))
        writer.add_training(number, sent(before), Update("north", sent(models[0]), 150))
    _, earlier, final, _ = rounds[-1]
    for model, expected in ((earlier, 2), ({"weight": torch.ones(2)}, 2), (final, 0), (final, 2)):
        torch.save(model, tmp_path / "final.pt")
        assert command(capsys, "finish", tmp_path / "own", tmp_path / "final.pt")[0] == expected
    recording = Recording.open(tmp_path / "own")
    assert (recording.manifest.finished, recording.entries[-1].after_seen) == (True, True)
    torch.testing.assert_close(recording.latest_model(), sent(final))
