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
from nvflare.apis.shareable import Shareable, make_reply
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
        self.recorder, self.abort, self.tasks = Recorder(folder), Signal(), 0
        self.fire(EventType.START_RUN)

    def fire(self, event, site=None, properties=()):
        context, peer = FLContext(), FLContext()
        peer.set_prop(ReservedKey.IDENTITY_NAME, site)
        context.set_peer_context(peer)
        for key, value in {ReservedKey.RUN_ABORT_SIGNAL: self.abort, **dict(properties)}.items():
            context.set_prop(key, value, private=True, sticky=False)
        self.recorder.handle_event(event, context)

    def send(self, site, data, name="train", label=0, filtered=lambda task: task):
        """Hand out a task, and return a function that takes its result."""
        self.tasks += 1
        task = {FLContextKey.TASK_NAME: name, FLContextKey.TASK_ID: str(self.tasks)}
        data.set_header(AppConstants.CURRENT_ROUND, label)
        self.fire(EventType.BEFORE_TASK_DATA_FILTER, site, task | {FLContextKey.TASK_DATA: data})
        data = filtered(data)
        self.fire(EventType.AFTER_TASK_DATA_FILTER, site, task | {FLContextKey.TASK_DATA: data})

        def answer(own, filtered=lambda result: result):
            key = FLContextKey.TASK_RESULT
            self.fire(EventType.BEFORE_TASK_RESULT_FILTER, site, task | {key: own})
            self.fire(EventType.AFTER_TASK_RESULT_FILTER, site, task | {key: filtered(own)})

        return answer

    def train(self, number, start, results, filtered=lambda result: result, **options):
        for site, own in results.items():
            self.send(site, result(model(start)), label=number, **options)(own, filtered)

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
        server.fire(EventType.AFTER_TASK_DATA_FILTER)
    assert not server.end(tmp_path)[0].manifest.finished
    assert ("RECORDING FAILED" in caplog.text) == (mishap == "fault")


def test_a_second_run_gets_a_folder_of_its_own_and_an_empty_one_is_reported(tmp_path, caplog):
    for _ in range(2):
        Server(tmp_path / "run").fire(EventType.END_RUN)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "run-2"]
    assert "NOTHING WAS RECORDED" in caplog.text


def test_an_exported_job_names_the_recorder_and_holds_none_of_its_source(tmp_path, caplog):
    job = FedJob("job")
    job.to_server(FedAvg(num_clients=2))
    Recorder(tmp_path / "run", every=2).add_to(job)
    job.export_job(str(tmp_path))
    (config,) = tmp_path.rglob("config_fed_server.json")
    (component,) = json.loads(config.read_text())["components"]
    assert component["args"] == {"directory": str(tmp_path / "run"), "every": 2}
    assert not list(tmp_path.rglob("*.py"))
    assert "class_allow_list" in caplog.text
    with pytest.raises(ValueError, match="can only be assigned"):
        job.to_clients(Recorder(tmp_path))


def test_a_late_result_is_kept_and_does_not_take_the_place_of_the_next(tmp_path):
    server = Server(tmp_path)
    answer_late = server.send("south", result(model(0.5)))
    server.train(0, 0.5, {"north": result(model(1.0))})
    server.release(1.0)
    server.train(1, 1.0, {"north": result(model(2.0))})
    answer_late(result(model(7.0), DataKind.WEIGHT_DIFF))
    server.train(1, 1.0, {"south": result(model(4.0))})
    server.release(3.0)
    recording, rounds = server.end(tmp_path)
    assert recording.manifest.finished
    assert rounds[1].sent[:, 0].tolist() == [2.0, 4.0]
    (late,) = recording.passed_models(1)
    assert (recording.folder.read_model(late.model)["weight"][0], late.to_sites) == (7.5, False)


def test_a_task_of_another_name_is_training_if_it_returns_a_model(tmp_path):
    server = Server(tmp_path)
    answers = [server.send(site, result(model(1.0)), "fit") for site in ("north", "south")]
    for answer, value in zip(answers, (2.0, 4.0), strict=True):
        answer(result(model(value)))
    server.release(3.0)
    assert server.end(tmp_path)[1][0].sent[:, 0].tolist() == [2.0, 4.0]


def test_rounds_start_from_the_model_after_the_servers_filter(tmp_path):
    def add_ten(task):
        return result(model(task["DXO"]["data"]["weight"][0] + 10))

    server = Server(tmp_path)
    for number, start in enumerate((0.0, 1.0)):
        answer = server.send("north", result(model(start)), label=number, filtered=add_ten)
        answer(result(model(1.0), DataKind.WEIGHT_DIFF))
        server.release(start + 1)
    recording, rounds = server.end(tmp_path)
    steps = [(r.before[0, 0], r.sent[0, 0], r.after[0, 0]) for r in rounds]
    assert steps == [(10, 11, 11), (11, 12, 2)]
    assert recording.follows_on


def test_sites_that_get_different_models_are_not_taken_to_share_one(tmp_path):
    server = Server(tmp_path)
    answers = [server.send(site, result(model(start))) for site, start in (("a", 0.0), ("b", 5.0))]
    for answer in answers:
        answer(result(model(1.0), DataKind.WEIGHT_DIFF))
    server.release(3.0)
    recording, (played,) = server.end(tmp_path)
    assert played.sent[:, 0].tolist() == [1.0, 6.0]
    assert [extra.name for extra in recording.extras(None).items] == ["model"]


def with_header(reply, name, value):
    reply.set_header(name, value)
    return reply


ROWS = np.arange(200.0).reshape(50, 4)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("train", result(model(1.0), initial_metrics={"rows": ROWS.tolist()})),
        ("train", result(model(1.0), rows=str(ROWS))),
        ("train", result(model(1.0), job_id=ROWS.tobytes())),
        ("train", result(model(1.0) | {"rows": ROWS})),
        ("train", result(model(1.0) | {"rows": ROWS.tolist()})),
        ("train", with_header(result(model(1.0)), "rows", ROWS.tolist())),
        ("train", with_header(make_reply(ReturnCode.ERROR), "__error__", f"bad rows {ROWS}")),
        ("validate", result({"rows": ROWS}, DataKind.METRICS)),
        ("submit_model", result({"rows": ROWS})),
        ("statistics", result({"site": DXO(DataKind.STATISTICS, {"rows": ROWS})}, "COLLECTION")),
        ("statistics", Shareable({"rows": ROWS.tolist()})),
    ],
)
def test_rows_are_found_in_any_part_of_any_result(tmp_path, name, reply):
    server = Server(tmp_path)
    server.train(0, 0.0, {site: result(model(1.0), loss=0.5) for site in ("north", "south")})
    server.release(1.0)
    server.send("south", result(model(1.0)), name, label=1)(reply)
    recording = server.end(tmp_path)[0]
    assert [str(extra) for extra in recording.extras(0).items] == ["loss (train, 1 number)"]
    assert (recording.extras(0).bulk, recording.extras(1).bulk[0].largest > 100) == ((), True)


def test_a_job_that_starts_from_the_last_model_goes_on_with_the_recording(tmp_path):
    for start in (0.0, 1.0):
        server = Server(tmp_path / "run")
        server.train(0, start, {"north": result(model(start + 1))})
        server.release(start + 1)
    recording, rounds = server.end(tmp_path / "run")
    assert (recording.manifest.finished, [r.after[0, 0] for r in rounds]) == (True, [1, 2])
