"""A server that stops in the middle of a run, and starts again with the same folder."""

import pytest

from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.support.errors import InputError
from tests.federation.recording.support import SITES, add_round, files, mean_value, model, write


@pytest.fixture
def stopped(tmp_path):
    writer = RecordingWriter(tmp_path / "run")
    writer.add_extras("north", "evaluate", {"loss": 0.5})
    for number in (1, 2):
        add_round(writer, number)
    return tmp_path / "run"


def test_it_goes_on_as_if_it_had_never_stopped(stopped, tmp_path):
    with RecordingWriter(stopped) as writer:
        add_round(writer, 3)
    recording = Recording.open(stopped)
    assert recording.fingerprint == write(tmp_path / "whole").fingerprint
    assert (recording.manifest.finished, recording.manifest.restarts) == (True, (3,))
    assert [extra.name for extra in recording.extras(0).items] == ["loss"]


@pytest.mark.parametrize("saved", [1, 2])
def test_it_may_count_from_1_again_and_start_from_an_older_model_in_another_type(stopped, saved):
    checkpoint = {name: array.half() for name, array in model(mean_value(saved)).items()}
    with RecordingWriter(stopped) as writer:
        writer.add_round(1, checkpoint, model(9.0), [Update("east", model(9.0), 1)])
    recording = Recording.open(stopped)
    assert [entry.number for entry in recording.entries] == [1, 2, 3]
    assert recording.entries[2].before == recording.entries[saved - 1].after
    assert (recording.manifest.sites, recording.follows_on) == ((*SITES, "east"), True)


@pytest.mark.parametrize("start", [0.0, 7.0])
def test_a_new_run_leaves_the_stopped_one_as_it_is(stopped, start):
    before, alarms = {file: file.read_bytes() for file in files(stopped)}, []
    with RecordingWriter(stopped, alarm=alarms.append) as writer:
        writer.add_extras("south", "query", {"rows": 1})
        writer.save()
        writer.add_round(1, model(start), model(1.0))
    assert {file: file.read_bytes() for file in files(stopped)} == before
    assert Recording.open(stopped.with_name("run-2")).manifest.rounds_run == 1
    assert "run-2" in alarms[0]


def test_a_run_that_was_recorded_beside_the_folder_goes_on_there(stopped):
    RecordingWriter(stopped).add_round(1, model(7.0), model(8.0))
    with RecordingWriter(stopped) as writer:
        assert writer.earlier.rounds == 3
        writer.add_round(1, model(8.0), model(9.0))
    assert Recording.open(stopped.with_name("run-2")).manifest.rounds_run == 2
    assert not stopped.with_name("run-3").exists()


def test_a_folder_that_the_recorder_has_left_is_not_taken_for_the_last_run(stopped):
    with RecordingWriter(stopped) as writer:
        writer.add_round(1, model(7.0), model(8.0))
    with pytest.raises(InputError, match="after this one, in run-2"):
        Recording.open(stopped)
    assert Recording.open(stopped / "recording.json").manifest.rounds_run == 2
