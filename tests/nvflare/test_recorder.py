"""The recorder under NVFlare's events, fired here in the order in which its server fires them."""

import json

import numpy as np
import pytest
import torch
from nvflare import FedJob
from nvflare.apis.dxo import DXO, DataKind, MetaKey
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReservedKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import make_reply
from nvflare.apis.signal import Signal
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.workflows.base_fedavg import make_fedavg_metrics_aggregation_info
from nvflare.app_common.workflows.fedavg import FedAvg

from fedaudit.federation.recording.reader import Recording
from fedaudit.nvflare import Recorder


def model(value):
    return {"weight": np.full(4, value, np.float32), "batches": np.float64(1)}


def result(arrays, kind=DataKind.WEIGHTS, steps=5, **meta):
    return DXO(kind, arrays, {MetaKey.NUM_STEPS_CURRENT_ROUND: steps, **meta}).to_shareable()


class Server:
    def __init__(self, folder):
        self.recorder, self.abort = Recorder(folder), Signal()
        self.fire(EventType.START_RUN)

    def fire(self, event, site=None, properties=()):
        context, peer = FLContext(), FLContext()
        peer.set_prop(ReservedKey.IDENTITY_NAME, site)
        context.set_peer_context(peer)
        for key, value in {ReservedKey.RUN_ABORT_SIGNAL: self.abort, **dict(properties)}.items():
            context.set_prop(key, value, private=True, sticky=False)
        self.recorder.handle_event(event, context)

    def train(self, number, start, results, filtered=lambda result: result):
        task = result(model(start))
        task.set_header(AppConstants.CURRENT_ROUND, number)
        for site, own in results.items():
            self.fire(AppEventType.BEFORE_TRAIN_TASK, site, {AppConstants.TRAIN_SHAREABLE: task})
            self.fire(EventType.BEFORE_TASK_RESULT_FILTER, site, {FLContextKey.TASK_RESULT: own})
            accepted = {AppConstants.TRAINING_RESULT: filtered(own)}
            self.fire(AppEventType.AFTER_CONTRIBUTION_ACCEPT, site, accepted)

    def release(self, value):
        released = {AppConstants.GLOBAL_MODEL: make_model_learnable(model(value), {})}
        self.fire(AppEventType.AFTER_SHAREABLE_TO_LEARNABLE, properties=released)

    def end(self, folder):
        self.fire(EventType.END_RUN)
        recording = Recording.open(folder)
        return recording, list(recording.rounds(lambda arrays: arrays["weight"].float()))


def test_models_differences_weights_and_failures_are_recorded(tmp_path):
    server = Server(tmp_path)
    results = {
        "north": result({"weight": torch.full([4], 3.0)}),
        "south": result(model(0.5), DataKind.WEIGHT_DIFF, variates=model(9.0)),
        "west": make_reply(ReturnCode.EXECUTION_EXCEPTION),
    }
    server.train(0, 1.0, results)
    info = make_fedavg_metrics_aggregation_info(site_weights=[{"name": "south", "weight": 2.5}])
    aggregate = FLModel(params=model(2.5), meta={AppConstants.METRICS_AGGREGATION_INFO: info})
    server.fire(AppEventType.AFTER_AGGREGATION, None, {AppConstants.AGGREGATION_RESULT: aggregate})
    server.release(2.5)
    server.train(None, 2.5, {"north": result({"accuracy": 0.9}, DataKind.METRICS)})
    recording, (played,) = server.end(tmp_path)
    assert (recording.manifest.finished, recording.counts_records) == (True, False)
    assert (played.sent[:, 0].tolist(), played.counts) == ([3.0, 1.5], (5, 2.5))
    assert (played.before[0, 0], played.after[0, 0], recording.entries[0].failed) == (1, 2.5, 1)
    assert [bool(update.further_arrays) for update in recording.entries[0].updates] == [False, True]


def test_it_keeps_what_the_server_got_unless_only_a_filter_makes_a_model_of_it(tmp_path):
    def overwrite(own):
        own["DXO"]["data"]["weight"] *= 0
        return result(model(7.0))

    server, quantised = Server(tmp_path), {"weight": np.ones(4, np.uint8)}
    server.train(0, 1.0, {"north": result(model(3.0)), "south": result(quantised)}, overwrite)
    server.release(7.0)
    assert server.end(tmp_path)[1][0].sent[:, 0].tolist() == [3.0, 7.0]


def test_a_workflow_that_announces_no_model_loses_no_update_and_stays_unfinished(tmp_path):
    server = Server(tmp_path)
    for number in (0, 1):
        server.train(number, number, {"north": result(model(number + 1.5))})
    recording, rounds = server.end(tmp_path)
    assert [(r.after[0, 0], r.sent[0, 0]) for r in rounds] == [(1, 1.5), (1, 2.5)]
    assert [entry.after_seen for entry in recording.entries] == [True, False]
    assert not recording.manifest.finished


@pytest.mark.parametrize("mishap", ["abort", "fault"])
def test_a_job_that_is_aborted_or_not_fully_recorded_stays_unfinished(tmp_path, caplog, mishap):
    server = Server(tmp_path)
    server.train(0, 1.0, {"north": result(model(2.0))})
    server.release(2.0)
    if mishap == "abort":
        server.abort.trigger(True)
    else:
        server.fire(AppEventType.BEFORE_TRAIN_TASK)
    assert not server.end(tmp_path)[0].manifest.finished
    assert ("RECORDING FAILED" in caplog.text) == (mishap == "fault")


def test_a_second_run_gets_a_folder_of_its_own_and_an_empty_one_is_reported(tmp_path, caplog):
    for _ in range(2):
        Server(tmp_path / "run").fire(EventType.END_RUN)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "run-2"]
    assert "NOTHING WAS RECORDED" in caplog.text


def test_an_exported_job_names_the_recorder_and_holds_none_of_its_source(tmp_path):
    job = FedJob("job")
    job.to_server(FedAvg(num_clients=2))
    Recorder(tmp_path / "run", every=2).add_to(job)
    job.export_job(str(tmp_path))
    (config,) = tmp_path.rglob("config_fed_server.json")
    (component,) = json.loads(config.read_text())["components"]
    assert component["args"] == {"directory": str(tmp_path / "run"), "every": 2}
    assert not list(tmp_path.rglob("*.py"))
    with pytest.raises(ValueError, match="can only be assigned"):
        job.to_clients(Recorder("run"))


def test_a_late_result_does_not_take_the_place_of_the_next(tmp_path):
    server = Server(tmp_path)
    server.train(0, 0.0, {"north": result(model(1.0))})
    server.release(1.0)
    server.train(1, 1.0, {"north": result(model(2.0))})
    late = result(model(7.0))
    late.add_cookie(AppConstants.CONTRIBUTION_ROUND, 0)
    rejected = {AppConstants.TRAINING_RESULT: late, AppConstants.AGGREGATION_ACCEPTED: False}
    server.fire(AppEventType.AFTER_CONTRIBUTION_ACCEPT, "south", rejected)
    server.train(1, 1.0, {"south": result(model(4.0))})
    server.release(3.0)
    recording, rounds = server.end(tmp_path)
    assert recording.manifest.finished
    assert rounds[1].sent[:, 0].tolist() == [2.0, 4.0]
    assert [update.further_arrays for update in recording.entries[1].updates] == [0, 2]
