import json
import shutil
from pathlib import Path

import pytest
import torch

from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.support.errors import InputError
from tests.federation.recording.support import PACK, SITES, files, model, sent_value, write

SAMPLE = Path(__file__).parent / "samples" / "version-1"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "copy"))


def read(path):
    return list(Recording.open(path).rounds(PACK))


def edit_manifest(path, **changes):
    manifest = path / "recording.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def test_the_stored_sample_of_version_1_reads():
    recording = Recording.open(SAMPLE)
    assert recording.manifest.sites == SITES
    assert recording.manifest.claim.sigma == 0.25
    assert torch.equal(read(SAMPLE)[0].sent_by(1), PACK(model(sent_value(1, 1))))


def test_the_stored_sample_of_version_2_reads():
    """A site's own, behind secure aggregation. It sent differences, and missed the last result."""
    recording = Recording.open(SAMPLE.with_name("version-2"))
    manifest, rounds = recording.manifest, list(recording.rounds(PACK))
    assert (manifest.recorded_by, manifest.secure_aggregation) == ("site", True)
    assert (recording.site_count, recording.counts_records) == (3, False)
    assert [entry.after_seen for entry in recording.entries] == [True, False]
    assert [entry.updates[0].further_arrays for entry in recording.entries] == [1, 1]
    assert [played.counts for played in rounds] == [(0.25,), (0.25,)]
    assert torch.equal(rounds[1].sent[0], PACK(model(1.5)))


def test_every_file_is_checked_for_truncation_change_and_loss(copy):
    for file in files(copy):
        whole = file.read_bytes()
        file.write_bytes(whole[:-5])
        with pytest.raises(InputError, match="truncated"):
            read(copy)
        at = whole.index(b"north") if file.name == "recording.json" else len(whole) - 3
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(InputError, match="altered"):
            read(copy)
        file.unlink()
        with pytest.raises(InputError, match="cannot read"):
            read(copy)
        file.write_bytes(whole)


@pytest.mark.parametrize("change", [{"rounds": []}, {"every": 2}, {"claim": None}, {"sha256": 1}])
def test_an_edited_manifest_is_refused(copy, change):
    edit_manifest(copy, **change)
    with pytest.raises(InputError, match="altered"):
        read(copy)


def test_a_manifest_saved_again_with_other_spacing_still_reads(copy):
    manifest = copy / "recording.json"
    text = json.dumps(json.loads(manifest.read_text()), indent=4, sort_keys=True)
    manifest.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert len(read(manifest)) == 1


def test_a_newer_format_is_named_as_such(copy):
    edit_manifest(copy, version=4, something_new=True)
    with pytest.raises(InputError, match=r"newer format version 4.*Upgrade"):
        read(copy)


@pytest.mark.parametrize("text", ["", "[]", '{"format": "other"}', "[" * 100_000])
def test_another_file_is_not_taken_for_a_recording(copy, text):
    (copy / "recording.json").write_text(text)
    with pytest.raises(InputError, match=r"not JSON|format is not"):
        read(copy)


def test_a_recording_without_rounds_is_refused(tmp_path):
    RecordingWriter(tmp_path)
    with pytest.raises(InputError, match="no finished round"):
        read(tmp_path)


def test_rounds_are_read_only_when_asked_for(tmp_path):
    recording = write(tmp_path, rounds=5)
    rounds = recording.rounds(PACK)
    recording.folder.path("models", recording.entries[3].updates[0].model).unlink()
    assert [next(rounds).number for _ in range(3)] == [1, 2, 3]
    with pytest.raises(InputError, match="cannot read"):
        next(rounds)


def test_a_folder_of_recordings_opens_only_while_it_holds_one(tmp_path):
    write(tmp_path / "monday")
    assert len(read(tmp_path)) == 3
    write(tmp_path / "tuesday")
    with pytest.raises(InputError, match=r"several recordings.*monday, tuesday"):
        read(tmp_path)


def test_arrays_that_never_travel_are_named_and_keep_their_first_value(tmp_path):
    """The server starts from the whole model, and from then on only the weight travels."""
    with RecordingWriter(tmp_path) as writer:
        shared = {"weight": model(1.0)["weight"]}
        writer.add_round(1, model(0.0), shared, [Update("a", shared, 1)])
        writer.add_round(2, shared, shared, [Update("a", shared, 1)])
    recording, whole = Recording.open(tmp_path), PACK(model(0.0) | shared)
    assert recording.shared_arrays == {"weight"}
    assert torch.equal(PACK(recording.latest_model()), whole)
    for played in read(tmp_path):
        assert torch.equal(played.sent[0], whole)
        assert torch.equal(played.after[0], whole)


def test_a_shared_array_that_one_round_omits_is_unchanged(tmp_path):
    with RecordingWriter(tmp_path) as writer:
        for number, name in enumerate(["weight", "bias"], 1):
            part = {name: model(9.0)[name]}
            writer.add_round(number, model(1.0), model(1.0) | part, [Update("a", part, 1)])
    for played in read(tmp_path):
        assert torch.equal(played.sent, played.after)


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_recording_says_that_it_does_not_know_what_else_was_sent(version):
    recording = Recording.open(SAMPLE.with_name(f"version-{version}"))
    assert not recording.extras(0).is_known


def test_the_stored_sample_of_version_3_reads():
    """South sent rows as a metric, and north's best model went to the other sites."""
    recording = Recording.open(SAMPLE.with_name("version-3"))
    assert torch.equal(next(recording.rounds(PACK)).sent_by(1), PACK(model(sent_value(1, 1))))
    assert [str(extra) for extra in recording.extras(0).items] == ["loss (evaluate, 1 number)"]
    assert [str(extra) for extra in recording.extras(1).bulk] == ["rows (query, 30 numbers)"]
    (passed,) = recording.passed_models(0)
    assert passed.to_sites
    assert torch.equal(PACK(recording.folder.read_model(passed.model)), PACK(model(5.0)))
