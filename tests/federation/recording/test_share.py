import pytest
import torch

from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.share import export_share
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.support.errors import InputError
from tests.federation.recording.support import PACK, add_round, files, model, write
from tests.helpers import command


def share_of(recording, site, out, **options):
    export_share(recording, site, out, **options)
    return Recording.open(out)


def test_a_share_holds_the_global_models_and_its_own_updates_only(tmp_path):
    whole = write(tmp_path / "run")
    share = share_of(whole, "south", tmp_path / "share")
    released = {model.sha256 for e in whole.entries for model in (e.before, e.after)}
    own = {entry.updates[1].model.sha256 for entry in whole.entries}
    assert {file.stem for file in files(tmp_path / "share" / "models")} == released | own
    assert share.fingerprint == whole.fingerprint
    for part, full in zip(share.rounds(PACK), whole.rounds(PACK), strict=True):
        assert (part.senders, part.counts, part.total_count, part.notes) == ((1,), (20,), 100, {})
        assert torch.equal(part.sent[0], full.sent[1])
        assert torch.equal(part.after, full.after)
    assert {file.stat().st_mode & 0o777 for file in files(tmp_path / "share")} == {0o600}


def test_it_can_withhold_the_other_names(tmp_path):
    share = share_of(write(tmp_path / "run"), "south", tmp_path / "share", hide_names=True)
    everything = b"".join(file.read_bytes() for file in files(tmp_path / "share"))
    assert b"north" not in everything
    assert (share.site_count, share.site_index("south", "site")) == (3, 0)


def test_only_the_requester_hears_of_an_unlearning_round(tmp_path):
    with RecordingWriter(tmp_path / "run") as writer:
        add_round(writer, 1, unlearning="north")
    whole = Recording.open(tmp_path / "run")
    assert share_of(whole, "north", tmp_path / "a").entries[0].unlearning == 0
    assert share_of(whole, "west", tmp_path / "b").entries[0].unlearning is None


@pytest.mark.parametrize(("released", "is_mean"), [(2.5, True), (2.0, False), (2.6, False)])
def test_it_says_whether_the_step_was_the_mean(tmp_path, released, is_mean):
    with RecordingWriter(tmp_path / "run") as writer:
        updates = [Update("a", model(1.0), 1), Update("b", model(3.0), 3)]
        writer.add_round(1, model(0.0), model(released), updates)
    share = share_of(Recording.open(tmp_path / "run"), "a", tmp_path / "share")
    assert share.entries[0].is_mean is is_mean


def test_a_run_in_which_every_client_failed_is_named_as_such(tmp_path, capsys):
    with RecordingWriter(tmp_path / "run") as writer:
        for number in (1, 2):
            writer.add_round(number, model(0.0), model(0.0), failed=3)
    for options in ([], ["--site", "north", "--out", tmp_path / "share"]):
        status, _, output = command(capsys, "share", tmp_path / "run", *options)
        assert status == 2
        assert "no site sent an update in any round, and 6 requests" in " ".join(output.split())


def test_a_wrong_site_is_refused(tmp_path):
    whole = write(tmp_path / "run")
    with pytest.raises(InputError, match="Use 'south'"):
        export_share(whole, "suoth", tmp_path / "share")
    share = share_of(whole, "south", tmp_path / "share")
    with pytest.raises(InputError, match="share of 'south'"):
        share.site_index("north", "site")
    with pytest.raises(InputError, match="already"):
        export_share(share, "south", tmp_path / "again")
    with pytest.raises(InputError, match="not an empty folder"):
        export_share(whole, "north", tmp_path / "share")
