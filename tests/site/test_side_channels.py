"""The verdicts on a run in which more than the rounds' models was sent."""

import pytest
import torch

from fedaudit.audit.loading import load_spec
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.share import export_share
from fedaudit.federation.recording.site_writer import SiteWriter
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.jobs.cache import Cache
from fedaudit.site.recorded_simulation import record_spec
from tests.helpers import auc, command, finding, tiny_spec, write_spec
from tests.site.sites import NAMES, audit_at, site_spec, train, verdicts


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


@pytest.mark.slow
@pytest.mark.parametrize(("recipients", "holder"), [(NAMES, "participant"), (["north"], "server")])
def test_whoever_gets_a_sites_own_model_is_judged_on_it(
    tmp_path, rounds, records, overfitted, recipients, holder
):
    best = rounds_of(overfitted)[0][3][0]
    with RecordingWriter(tmp_path / "run") as writer:
        for number, before, after, models in rounds:
            sent = zip(NAMES, models, strict=True)
            writer.add_round(number, before, after, [Update(name, own, 150) for name, own in sent])
        writer.add_site_model("north", "submit_model", best)
        writer.add_sent_out("evaluate", best, recipients)
    export_share(Recording.open(tmp_path / "run"), "north", tmp_path / "share")
    spec = site_spec(tmp_path, records["north"], policy={"max_auc": 0.65})
    arm = audit_at(tmp_path / "share", spec).result.audit
    assert auc(arm, "loss").value < 0.6 < 0.7 < auc(arm, "passed-loss").value
    assert {finding(arm, f"passed-{name}").observer for name in ("loss", "unmixing")} == {holder}
    assert verdicts(arm)[holder] == "fail" != verdicts(arm)["outsider"]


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
