"""A site's recorder among a job's other components, under the events of NVFlare's client."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.utils.event import fire_event_to_components
from nvflare.app_common.logging.job_log_streamer import JobLogStreamer
from nvflare.app_common.streamers.file_retriever import FileRetriever
from nvflare.app_opt.tensor_stream.client import TensorClientStreamer
from nvflare.app_opt.tensor_stream.utils import clean_task_result
from nvflare.fuel.utils.fobs.decomposers.via_downloader import LazyDownloadRef

from fedaudit.federation.recording.extras import describe
from fedaudit.federation.recording.folder import Folder
from fedaudit.federation.recording.reader import Recording
from fedaudit.nvflare import Recorder, SiteRecorder
from fedaudit.support.errors import InputError
from tests.nvflare.test_recorder import model, result


def train(folder, *components, received=None, public=(), site="north", workspace=None):
    """Run one task at a site whose recorder was added to the job last."""
    handlers, context = [*components, SiteRecorder(folder, sites=2)], FLContext()
    properties = {
        ReservedKey.ENGINE: SimpleNamespace(handlers=handlers),
        ReservedKey.IDENTITY_NAME: site,
        ReservedKey.RUN_NUM: "simulate_job" if workspace else "job",
        FLContextKey.ARGS: SimpleNamespace(workspace=workspace and workspace / site),
        FLContextKey.TASK_NAME: "train",
        FLContextKey.TASK_ID: "1",
        FLContextKey.TASK_DATA: result(received or model(0.0)),
        FLContextKey.TASK_RESULT: result(model(1.0)),
    }
    for key, value in properties.items():
        context.set_prop(key, value, private=True, sticky=False)
    for key, value in public:
        context.set_prop(key, value, private=False, sticky=False)
    for event in (EventType.AFTER_TASK_DATA_FILTER, EventType.AFTER_TASK_RESULT_FILTER):
        fire_event_to_components(event, handlers, context)
    return folder / "north-run-job"


@pytest.mark.parametrize(
    ("make", "name"), [(JobLogStreamer, "logs"), (lambda: FileRetriever("data"), "streams")]
)
def test_a_channel_that_it_cannot_see_is_noted(tmp_path, make, name):
    extras = Recording.open(train(tmp_path, make())).extras(0)
    assert describe(extras.bulk) == f"{name} (job, size unknown)"


def test_public_properties_count_since_they_travel_with_the_result(tmp_path):
    folder = train(tmp_path, public=[("rows", np.arange(40.0).tolist())])
    assert describe(Recording.open(folder).extras(0).items) == "rows (train, 40 numbers)"


def test_it_reads_an_update_before_the_tensor_streamer_takes_it_out(tmp_path):
    streamer = TensorClientStreamer()
    streamer.send_tensors_to_server = clean_task_result
    recording = Recording.open(train(tmp_path, streamer))
    (update,) = recording.entries[0].updates
    assert recording.folder.read_model(update.model)["weight"].tolist() == [1.0] * 4
    assert recording.extras(0).items == ()


def test_a_model_that_goes_straight_to_another_process_is_not_lost_in_silence(tmp_path, caplog):
    folder = train(tmp_path, received={"weight": LazyDownloadRef("server", "batch", "T0")})
    assert Folder(folder).read_manifest().lost_messages
    assert "Train in process" in caplog.text


def test_each_simulation_has_a_recording_of_its_own_which_its_sites_share(tmp_path):
    own, workspace = tmp_path / "own", tmp_path / "workspace"
    for rounds in (2, 1):
        workspace.mkdir()
        for site in ("north", "south") * rounds:  # Each task has a new process.
            train(own, site=site, workspace=workspace)
        shutil.rmtree(workspace)
    runs = {}
    for manifest in (Folder(folder).read_manifest() for folder in sorted(own.iterdir())):
        runs.setdefault(manifest.run, []).append((*manifest.sites, manifest.rounds_run))
    assert sorted(runs.values()) == [[("north", n), ("south", n)] for n in (1, 2)]


@pytest.mark.parametrize("make", [Recorder, lambda folder: SiteRecorder(folder, sites=2)])
def test_a_folder_that_the_simulator_would_erase_is_refused(make):
    with pytest.raises(InputError, match="absolute path"):
        make("recordings")
