"""All that leaves a site is on the record: at the server, in a share, and at the site."""

import copy

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.server import strategy as legacy_strategies
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp.strategy import FedAvg

from fedaudit.federation.recording.extras import describe
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.share import export_share
from fedaudit.flower import Recorder, SiteRecorder, site_name_mod
from tests.flower.support import LegacyGrid, LocalGrid, Trainee, initial, legacy, plain, record

ROWS = np.arange(200.0)
SOUTH = 1
ALONE = {"min_fit_clients": 1, "min_evaluate_clients": 1, "min_available_clients": 1}


class Lenient(FedAvg):
    """Takes replies whose records differ."""

    def aggregate_train(self, server_round, replies):
        return next(reply.content["arrays"] for reply in replies if reply.has_content()), None

    def aggregate_evaluate(self, server_round, replies):
        return None


def leaking(task, leak):
    """Return a mod with which the south site adds to its first reply to one task."""

    def mod(message, context, call_next):
        number = message.content.get("config", {}).get("server-round", 1)
        reply = call_next(message, context)
        if (message.metadata.message_type, context.node_id, number) == (task, SOUTH, 1):
            leak(reply.content)
        return reply

    return mod


def ask(grid):
    grid.send_and_receive([Message(RecordDict(), node, "query") for node in grid.get_node_ids()])


def mods(folder, *inner):
    return [site_name_mod, SiteRecorder(folder / "own", sites=3, rounds=2), *inner]


def souths(folder):
    """Return the south site's extras by the server's recording, its share and its own."""
    whole = Recording.open(folder / "server")
    export_share(whole, "south", folder / "share", hide_names=True)
    others = (Recording.open(folder / name) for name in ("share", "own/south-run-1"))
    assert not whole.extras(0).bulk
    return [
        whole.extras(whole.site_index("south", "")),
        *(recording.extras(0) for recording in others),
    ]


def fail(_):
    raise RuntimeError(f"cannot convert {ROWS}")


@pytest.mark.parametrize(
    ("task", "leak"),
    [
        ("train", lambda content: content["metrics"].update(rows=ROWS.tolist())),
        ("train", lambda content: content["metrics"].update({f"p{n}": n for n in ROWS})),
        ("train", lambda content: content.update(more=MetricRecord({str(ROWS): 1}))),
        ("train", lambda content: content.update(notes=ConfigRecord({"rows": ROWS.tobytes()}))),
        ("train", lambda content: content["arrays"].update(record({"rows": ROWS}))),
        ("train", fail),
        ("evaluate", lambda content: content.update(rows=record({"rows": ROWS}))),
        ("evaluate", fail),
        ("query", lambda content: content.update(notes=ConfigRecord({"rows": str(ROWS)}))),
    ],
)
def test_rows_in_any_reply_are_recorded_by_size(tmp_path, task, leak):
    grid = LocalGrid(mods=mods(tmp_path, leaking(task, leak)))
    Recorder(Lenient(), tmp_path / "server", every=2).start(grid, initial(), num_rounds=2)
    ask(grid)
    for extras in souths(tmp_path):
        assert {extra.task for extra in extras.bulk} == {task}
        assert sum(extra.largest for extra in extras.bulk) >= 100
        assert "199" not in describe(extras.bulk)


@pytest.mark.parametrize(
    ("task", "key", "name"),
    [
        ("train", "fitres.metrics", "rows"),
        ("train", "fitres.status", "message"),
        ("evaluate", "evaluateres.metrics", "rows"),
    ],
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_rows_in_a_legacy_reply_are_recorded_by_size(tmp_path, task, key, name, is_masked):
    leak = leaking(task, lambda content: content[key].update({name: str(ROWS)}))
    grid = LegacyGrid(mods=[secaggplus_mod][:is_masked] + mods(tmp_path, leak))
    workflow = DefaultWorkflow(SecAggPlusWorkflow(3, 2)) if is_masked else None
    grid.serve(Recorder(legacy(), tmp_path / "server"), 1, workflow)
    for extras in souths(tmp_path):
        assert (extras.bulk[0].task, extras.bulk[0].bytes) == (task, len(str(ROWS)))
        assert len(extras.unlisted(["train.loss", "eval_loss"])) == 1


@pytest.mark.parametrize(
    "leak",
    [
        lambda content: content.update(more=MetricRecord({"rows": ROWS.tolist()})),
        lambda content: content["fitres.metrics"].update(rows=ROWS.tolist()),
    ],
)
def test_what_a_legacy_strategy_never_gets_to_see_is_recorded_too(tmp_path, leak):
    grid = LegacyGrid(mods=[site_name_mod, leaking("train", leak)])
    grid.serve(Recorder(legacy(), tmp_path), 1)
    extras = Recording.open(tmp_path).manifest.extras
    assert [extra.largest for extra in extras if extra.name == "rows"] == [len(ROWS)]


def test_a_few_numbers_are_named_and_can_be_listed(tmp_path):
    grid = LocalGrid(mods=mods(tmp_path))
    Recorder(FedAvg(), tmp_path / "server").start(grid, initial(), num_rounds=2)
    for extras in souths(tmp_path):
        (loss,) = extras.unlisted([])
        assert (str(loss), loss.messages) == ("loss (train, 1 number)", 2)
        assert extras.bulk == extras.unlisted(["loss"]) == ()


def test_a_query_before_the_recorder_was_made_is_known_to_be_missing(tmp_path):
    grid = LocalGrid()
    ask(grid)
    Recorder(FedAvg(), tmp_path).start(grid, initial(), num_rounds=1)
    assert "size unknown" in describe(Recording.open(tmp_path).extras(SOUTH).bulk)


def test_a_clients_own_first_model_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainee, "get_parameters", lambda *_, **__: [ROWS], raising=False)
    grid = LegacyGrid(names=["south"], mods=mods(tmp_path))
    strategy = legacy_strategies.FedAvg(on_fit_config_fn=lambda n: {"round": n}, **ALONE)
    recorder = Recorder(strategy, tmp_path / "server")
    grid.serve(recorder, 1, DefaultWorkflow())
    for folder in ("server", "own"):
        recording = Recording.open(tmp_path / folder)
        (passed,) = recording.passed_models(0)
        assert (passed.task, passed.model) == ("get_parameters", recording.initial.model)


class Sharing(FedAvg):
    """Has the sites evaluate the south site's update, or a model of the server's making."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def aggregate_train(self, server_round, replies):
        self.souths = copy.deepcopy(replies[SOUTH].content["arrays"])
        return super().aggregate_train(server_round, replies)

    def configure_evaluate(self, server_round, arrays, config, grid):
        return super().configure_evaluate(server_round, self.change(self.souths), config, grid)


def test_an_update_that_the_server_passes_on_is_noted(tmp_path):
    Recorder(Sharing(lambda own: own), tmp_path).start(LocalGrid(), initial(20), num_rounds=1)
    recording = Recording.open(tmp_path)
    (passed,) = recording.passed_models(SOUTH)
    assert (passed.to_sites, passed.model) == (True, recording.entries[0].updates[SOUTH].model)
    assert recording.passed_models(0) == recording.extras(None).items == ()


def test_a_model_that_the_recording_lacks_is_noted_when_it_goes_out(tmp_path):
    strategy = Sharing(lambda own: record({name: 2 * a for name, a in plain(own).items()}))
    Recorder(strategy, tmp_path).start(LocalGrid(), initial(20), num_rounds=1)
    assert describe(Recording.open(tmp_path).extras(None).bulk) == "model (evaluate, 42 numbers)"


def test_a_message_that_a_site_failed_to_write_is_counted_later(tmp_path):
    grid = LocalGrid(mods=mods(tmp_path))
    (tmp_path / "own").touch()

    def mend(number, _):
        if number == 1:
            (tmp_path / "own").unlink()

    FedAvg().start(grid, initial(), num_rounds=2, evaluate_fn=mend)
    assert Recording.open(tmp_path / "own" / "south-run-1").manifest.lost_messages == 2


@pytest.mark.parametrize(
    ("sent", "noted"),
    [
        ([initial(), initial()], ""),
        ([record({"rows": ROWS})], "model (query, 200 numbers)"),
        ([initial(), record({"rows": ROWS})], "model (query, 200 numbers)"),
        ([record({"rows": ["a"] * 20})], "model (query, 20 bytes of text)"),
    ],
)
def test_what_goes_out_before_the_first_round_is_noted_unless_it_is_the_model(
    tmp_path, monkeypatch, sent, noted
):
    monkeypatch.setattr("fedaudit.flower.traffic.Grid", LocalGrid)
    grid = LocalGrid()
    recorder = Recorder(FedAvg(), tmp_path)
    for arrays in sent:
        grid.send_and_receive([Message(RecordDict({"shared": arrays}), SOUTH, "query")])
    recorder.start(grid, initial(), num_rounds=1)
    recording = Recording.open(tmp_path)
    assert describe(recording.extras(None).items) == noted
    assert not recording.manifest.lost_messages


def test_a_reply_is_recorded_as_it_came_whatever_a_loop_does_before_it_aggregates(tmp_path):
    leak = leaking("train", lambda content: content.update(rows=record({"rows": ROWS})))
    grid, recorder = LocalGrid(mods=[site_name_mod, leak]), Recorder(FedAvg(), tmp_path)
    requests = recorder.configure_train(1, initial(), ConfigRecord(), grid)
    replies = grid.send_and_receive(requests)
    for reply in replies:
        reply.content.pop("rows", None)
        reply.content["arrays"] = initial()
    recorder.aggregate_train(1, replies)
    recording = Recording.open(tmp_path)
    assert describe(recording.extras(SOUTH).bulk).startswith("rows (train, 200 numbers)")
    update = recording.folder.read_model(recording.entries[0].updates[SOUTH].model)
    np.testing.assert_array_equal(update["bias"], grid.sent[1, SOUTH]["bias"])
