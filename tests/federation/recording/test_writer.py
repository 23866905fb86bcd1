import errno
import os
import shutil
import stat

import numpy as np
import pytest
import torch

from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.support.errors import InputError
from tests.federation.recording.support import (
    COUNTS,
    PACK,
    SITES,
    add_round,
    files,
    mean_value,
    model,
    sent_value,
    write,
)


def test_rounds_read_back_as_written(tmp_path):
    recording = write(tmp_path / "run")
    rounds = list(recording.rounds(PACK))
    assert recording.manifest.sites == SITES
    assert recording.manifest.finished
    assert [played.number for played in rounds] == [1, 2, 3]
    second = rounds[1]
    assert torch.equal(second.before[0], PACK(model(mean_value(1))))
    assert torch.equal(second.after[0], PACK(model(mean_value(2))))
    assert torch.equal(second.sent_by(2), PACK(model(sent_value(2, 2))))
    assert (second.counts, second.total_count, second.notes) == (COUNTS, 100, {"distance": 1.5})


def test_it_is_readable_after_every_round_and_unfinished_until_closed(tmp_path):
    writer = RecordingWriter(tmp_path)
    for number in (1, 2):
        add_round(writer, number)
        recording = Recording.open(tmp_path)
        assert len(list(recording.rounds(PACK))) == number
        assert not recording.manifest.finished


def test_a_loop_that_crashes_leaves_it_unfinished(tmp_path):
    def crash():
        with RecordingWriter(tmp_path) as writer:
            add_round(writer, 1)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crash()
    assert not Recording.open(tmp_path).manifest.finished


def test_only_the_owner_can_read_it_whatever_the_umask(tmp_path):
    (tmp_path / "run").mkdir(0o777)
    umask = os.umask(0)
    try:
        write(tmp_path / "run")
    finally:
        os.umask(umask)
    paths = [tmp_path / "run", *(tmp_path / "run").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


def test_thinning_keeps_every_nth_round_and_both_ends(tmp_path):
    recording = write(tmp_path, rounds=8, every=3)
    assert [played.number for played in recording.rounds(PACK)] == [3, 6]
    ends = [recording.folder.read_model(end.model) for end in (recording.initial, recording.latest)]
    assert [float(end["bias"][0]) for end in ends] == pytest.approx([0, mean_value(8)])
    assert len(files(tmp_path / "models")) == 2 + 2 * (2 + 3)


def test_thinning_never_drops_an_unlearning_round(tmp_path):
    with RecordingWriter(tmp_path, every=5) as writer:
        add_round(writer, 1)
        add_round(writer, 2, unlearning="south")
    assert [(e.number, e.unlearning) for e in Recording.open(tmp_path).entries] == [(2, 1)]


def test_global_only_writes_no_update(tmp_path):
    recording = write(tmp_path, global_only=True)
    assert len(files(tmp_path / "models")) == 4
    assert {(r.senders, r.left_out) for r in recording.rounds(PACK)} == {((), ())}
    assert recording.manifest.sites == SITES


@pytest.mark.parametrize("name", ["../../outside", "/etc/site", "a\\b", "CON", "\x00\n\ud800", ""])
def test_a_name_never_becomes_a_path(tmp_path, name):
    root = tmp_path / "a" / "b" / "run"
    with RecordingWriter(root) as writer:
        writer.add_round(1, model(0.0), model(1.0), [Update(name, model(1.0), 1)])
    stems = {file.stem for file in files(tmp_path)} - {"recording"}
    assert all(len(bytes.fromhex(stem)) == 32 for stem in stems)
    assert all(root in file.parents for file in files(tmp_path))
    assert Recording.open(root).manifest.sites[0].isprintable()


def test_arrays_are_paired_by_name_in_any_order_and_type(tmp_path):
    backwards = {name: array.double().numpy() for name, array in reversed(model(2.0).items())}
    backwards["weight"] = np.asfortranarray(backwards["weight"])
    half = {name: array.bfloat16() for name, array in model(2.0).items()}
    with RecordingWriter(tmp_path) as writer:
        updates = [Update("a", backwards, np.int64(3)), Update("b", half, 1)]
        writer.add_round(1, model(0.0), model(1.0), updates)
    (played,) = Recording.open(tmp_path).rounds(PACK)
    assert torch.equal(played.sent, PACK(model(2.0)).expand(2, -1))


def test_tied_weights_and_counters_are_written(tmp_path):
    tied = torch.ones(2)
    arrays = {"a": tied, "b": tied, "count": np.array(7)}
    with RecordingWriter(tmp_path) as writer:
        writer.add_round(1, arrays, arrays)
    recording = Recording.open(tmp_path)
    read = recording.folder.read_model(recording.latest.model)
    assert {name: a.tolist() for name, a in read.items()} == {"a": [1, 1], "b": [1, 1], "count": 7}


@pytest.mark.parametrize(
    "bad",
    [model(float("nan")), {"weight": torch.ones(5)}, {"bias": np.array(["a", "b"])}, {}, None],
)
def test_an_unusable_update_is_left_out_and_the_rest_kept(tmp_path, bad):
    with RecordingWriter(tmp_path) as writer:
        updates = [Update("a", bad, 5), Update("b", model(2.0), 7)]
        writer.add_round(1, model(0.0), model(1.0), updates)
    (played,) = Recording.open(tmp_path).rounds(PACK)
    assert (played.senders, played.left_out, played.total_count) == ((1,), (0,), 7)
    assert torch.equal(played.sent[0], PACK(model(2.0)))


@pytest.mark.parametrize(
    ("sent", "count", "said"),
    [
        ({"weight": torch.ones(5)}, 1, "other shapes for weight"),
        ({"module.weight": torch.ones(2, 3)}, 1, "none of its arrays, module.weight"),
        ({}, 1, "holds no arrays"),
        (model(1.0) | {"variate": torch.ones(2)}, 1, "beside the model's"),
        (model(1.0), float("nan"), "weight nan"),
    ],
)
def test_what_cannot_be_kept_is_said_once_and_in_the_first_round(tmp_path, sent, count, said):
    alarms = []
    with RecordingWriter(tmp_path, alarm=alarms.append) as writer:
        for number in (1, 2):
            writer.add_round(number, model(0.0), model(1.0), [Update("north", sent, count)])
    (alarm,) = alarms
    assert all(part in alarm for part in (said, "round 1", "'north'"))


def test_the_models_arrays_are_kept_from_among_others(tmp_path):
    with RecordingWriter(tmp_path) as writer:
        sent = model(2.0) | {"variate": torch.ones(2), "note": np.array("text")}
        writer.add_round(1, model(0.0), model(1.0), [Update("a", sent, 1, extras={"b": sent})])
    recording = Recording.open(tmp_path)
    assert recording.entries[0].updates[0].further_arrays == 3
    assert torch.equal(next(recording.rounds(PACK)).sent[0], PACK(model(2.0)))


def test_a_round_without_a_starting_model_is_lost_and_the_next_one_starts_the_recording(tmp_path):
    with RecordingWriter(tmp_path) as writer:
        writer.add_round(1, {}, model(mean_value(1)), [Update("north", model(1.0), 1)])
        add_round(writer, 2)
    assert (writer.lost, Recording.open(tmp_path).initial.round) == ([1], 1)


@pytest.mark.parametrize("writes_left", range(6))
def test_a_full_disk_is_reported_and_costs_only_its_rounds(tmp_path, monkeypatch, writes_left):
    alarms = []
    writer = RecordingWriter(tmp_path, alarm=alarms.append)
    add_round(writer, 1)
    before, room = files(tmp_path), iter(range(writes_left))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        add_round(writer, 2)
    assert "round 2" in alarms[0]
    assert "No space left" in alarms[0]
    assert files(tmp_path / "models") == [file for file in before if file.parent.name == "models"]
    add_round(writer, 3)
    writer.close()
    assert [played.number for played in Recording.open(tmp_path).rounds(PACK)] == [1, 3]
    assert writer.lost == [2]
    assert "LACKS THESE ROUNDS: 2" in alarms[-1]


def test_it_never_overwrites_a_recording(tmp_path):
    write(tmp_path)
    with pytest.raises(InputError, match="not an empty folder"):
        RecordingWriter(tmp_path)


@pytest.mark.parametrize("every", [0, -1, 1.5, "2"])
def test_every_is_a_whole_number(tmp_path, every):
    with pytest.raises(InputError, match="every"):
        RecordingWriter(tmp_path, every=every)


def test_rounds_must_rise_and_names_differ(tmp_path):
    writer = RecordingWriter(tmp_path)
    with pytest.raises(InputError, match="Count from 1"):
        add_round(writer, 0)
    with pytest.raises(InputError, match="one name"):
        writer.add_round(1, model(0.0), model(1.0), [Update("a", None, 1)] * 2)


def test_a_folder_that_is_deleted_in_the_run_does_not_end_the_training(tmp_path):
    with RecordingWriter(tmp_path / "run") as writer:
        add_round(writer, 1)
        shutil.rmtree(tmp_path / "run")
        add_round(writer, 2)
    assert writer.lost == [2]
