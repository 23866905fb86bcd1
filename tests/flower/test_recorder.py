import errno
import os
import random

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp import strategy as strategies

from fedaudit.federation.recording.inference import is_mean
from fedaudit.flower import CentralDP, Recorder, site_name_mod
from fedaudit.support.errors import InputError
from tests.flower.support import NAMES, LocalGrid, initial, plain, read, record, wander

TRAIN_ONLY = {"fraction_evaluate": 0.0}


def fedavg(**options):
    return strategies.FedAvg(**TRAIN_ONLY, **options)


def flower_dp(noise=0.0):
    return strategies.DifferentialPrivacyServerSideFixedClipping(fedavg(), noise, 0.5, 3)


class OwnLoop(strategies.FedAvg):
    def start(self, grid, initial_arrays, num_rounds, *, extra=1):
        return super().start(grid, initial_arrays, num_rounds + extra)


def assert_equal(one, other):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_array_equal(one[name], other[name])


@pytest.mark.parametrize(
    "make",
    [
        fedavg,
        flower_dp,
        lambda: strategies.FedMedian(**TRAIN_ONLY),
        lambda: strategies.FedAdam(**TRAIN_ONLY),
        lambda: strategies.FedAvgM(**TRAIN_ONLY, server_momentum=0.5),
        lambda: strategies.FedTrimmedAvg(**TRAIN_ONLY),
        lambda: OwnLoop(**TRAIN_ONLY),
    ],
)
def test_results_are_unchanged_and_updates_are_as_the_clients_sent_them(tmp_path, make):
    bare = make().start(LocalGrid(), initial(), num_rounds=3)
    grid = LocalGrid()
    result = Recorder(make(), tmp_path).start(grid, initial(), num_rounds=3)
    assert_equal(plain(result.arrays), plain(bare.arrays))
    assert result.train_metrics_clientapp == bare.train_metrics_clientapp

    recording, _, rounds = read(tmp_path)
    assert recording.manifest.sites == NAMES
    assert recording.manifest.finished
    assert len(rounds) == len(bare.train_metrics_clientapp)
    assert_equal(recording.folder.read_model(recording.latest.model), plain(bare.arrays))
    for entry in recording.entries:
        assert [update.count for update in entry.updates] == [10, 20, 70]
        for update in entry.updates:
            sent = grid.sent[entry.number, update.site]
            assert_equal(recording.folder.read_model(update.model), sent)


def test_failed_and_silent_clients_are_counted(tmp_path):
    def train(node, number, arrays):
        if number == 3 or (number, node) == (2, 0):
            raise RuntimeError("out of memory")
        return None if (number, node) == (2, 1) else wander(node, number, arrays)

    Recorder(fedavg(), tmp_path).start(LocalGrid(train), initial(), num_rounds=3)
    recording, _, rounds = read(tmp_path)
    assert [played.senders for played in rounds] == [(0, 1, 2), (2,), ()]
    assert [entry.failed for entry in recording.entries] == [0, 2, 3]
    assert rounds[2].after.equal(rounds[2].before)


def test_sampled_clients_keep_their_names(tmp_path, monkeypatch):
    monkeypatch.setattr(random, "sample", random.Random(0).sample)
    grid = LocalGrid()
    Recorder(fedavg(fraction_train=0.67), tmp_path).start(grid, initial(), num_rounds=6)
    recording, _, rounds = read(tmp_path)
    heard = {(r.number, recording.manifest.sites[site]) for r in rounds for site in r.senders}
    assert heard == {(number, NAMES[node]) for number, node in grid.sent}
    assert len(heard) == 12


def test_without_the_mod_sites_go_by_their_nodes(tmp_path):
    Recorder(fedavg(), tmp_path).start(LocalGrid(mods=()), initial(), num_rounds=1)
    assert read(tmp_path)[0].manifest.sites == ("node 0", "node 1", "node 2")


def test_a_restarted_node_keeps_its_site_and_a_namesake_does_not_take_it(tmp_path):
    grid = LocalGrid(names=("a", "b"))

    def change_nodes(number, _):
        if number == 1:
            grid.names = {0: "a", 2: "b", 3: "a"}

    Recorder(fedavg(), tmp_path).start(grid, initial(), num_rounds=2, evaluate_fn=change_nodes)
    recording, _, rounds = read(tmp_path)
    assert recording.manifest.sites == ("a", "b", "a (2)")
    assert dict(zip(rounds[1].senders, rounds[1].counts, strict=True)) == {0: 10, 1: 70, 2: 5}


def test_a_full_disk_is_logged_and_training_goes_on(tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    recorder = Recorder(fedavg(), tmp_path)
    result = recorder.start(LocalGrid(), initial(), num_rounds=2)
    assert_equal(plain(result.arrays), plain(fedavg().start(LocalGrid(), initial(), 2).arrays))
    assert recorder.lost_rounds == (1, 2)
    errors = [entry.getMessage() for entry in caplog.records if entry.levelname == "ERROR"]
    assert any("RECORDING FAILED: round 2" in error and "No space" in error for error in errors)


def test_a_second_start_goes_on_and_can_be_marked_as_unlearning(tmp_path):
    recorder = Recorder(fedavg(), tmp_path)
    trained = recorder.start(LocalGrid(), initial(), num_rounds=2)
    recorder.mark_unlearning("west")
    recorder.start(LocalGrid(), trained.arrays, num_rounds=1)
    entries = read(tmp_path)[0].entries
    assert [(entry.number, entry.unlearning) for entry in entries] == [(1, None), (2, None), (3, 2)]


def test_it_works_in_a_loop_of_the_users_own(tmp_path):
    recorder, grid = Recorder(fedavg(), tmp_path), LocalGrid()
    messages = recorder.configure_train(1, initial(), ConfigRecord(), grid)
    recorder.aggregate_train(1, iter(grid.send_and_receive(messages)))
    recorder.close()
    recording, _, rounds = read(tmp_path)
    assert recording.manifest.finished
    assert rounds[0].senders == (0, 1, 2)


def test_the_claim_of_flowers_own_wrapper_is_recorded(tmp_path):
    Recorder(flower_dp(noise=1.2), tmp_path).start(LocalGrid(), initial(), num_rounds=1)
    claim = read(tmp_path)[0].manifest.claim
    assert (claim.clip_norm, claim.sigma) == pytest.approx((0.5, 0.2))


def test_what_is_no_strategy_is_refused_with_a_remedy(tmp_path):
    with pytest.raises(InputError, match=r"flwr\.serverapp\.strategy"):
        Recorder(object(), tmp_path)


def test_fractional_weights_are_kept(tmp_path):
    Recorder(fedavg(), tmp_path).start(LocalGrid(counts=(0.2, 0.3, 0.5)), initial(), num_rounds=1)
    assert read(tmp_path)[2][0].counts == (0.2, 0.3, 0.5)


def test_flowers_own_mean_in_half_precision_is_seen_as_the_mean(tmp_path):
    def train(node, number, arrays):
        moved = wander(node, number, arrays)
        return {name: (a + (moved[name] - a) / 100).astype(a.dtype) for name, a in arrays.items()}

    start = record({"weight": np.random.default_rng(0).normal(size=500).astype(np.float16)})
    Recorder(fedavg(), tmp_path).start(LocalGrid(train), start, num_rounds=2)
    assert all(is_mean(played, 500) for played in read(tmp_path)[2])


class Lenient(strategies.FedAvg):
    """Takes replies of any make, as a strategy for control variates must, and keeps its model."""

    def aggregate_train(self, server_round, replies):
        return None, None


def negated(arrays):
    return {name: -50 * array for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("records", "further"),
    [
        (lambda own: {"variates": negated(own), "arrays": own}, 1),
        (lambda own: {"variates": negated(own), "trained": own}, 1),
        (lambda own: {"arrays": {"prototypes": np.ones(3)}, "trained": own}, 1),
        (lambda own: {"body": {"weight": own["weight"]}, "head": {"bias": own["bias"]}}, 0),
    ],
)
def test_the_model_is_found_among_several_records(tmp_path, caplog, records, further):
    def repack(message, context, call_next):
        reply = call_next(message, context)
        for key, arrays in records(plain(reply.content.pop("arrays"))).items():
            reply.content[key] = record(arrays)
        return reply

    grid = LocalGrid(mods=[site_name_mod, repack])
    Recorder(Lenient(**TRAIN_ONLY), tmp_path).start(grid, initial(), num_rounds=1)
    recording = read(tmp_path)[0]
    for update in recording.entries[0].updates:
        assert_equal(recording.folder.read_model(update.model), grid.sent[1, update.site])
        assert update.further_arrays == further
    assert ("beside the model's" in caplog.text) == bool(further)


def test_a_fault_in_reading_the_replies_costs_the_round_and_not_the_training(tmp_path, monkeypatch):
    monkeypatch.setattr("fedaudit.flower.recorder.SiteNames.of", lambda *_: 1 / 0)
    recorder = Recorder(fedavg(), tmp_path)
    result = recorder.start(LocalGrid(), initial(), num_rounds=2)
    assert_equal(plain(result.arrays), plain(fedavg().start(LocalGrid(), initial(), 2).arrays))
    assert recorder.lost_rounds == (1, 2)


def test_after_a_restart_the_recording_and_the_budget_go_on(tmp_path):
    def recorder(epsilon=5.0):
        return Recorder(CentralDP(fedavg(), clients=3, epsilon=epsilon, rounds=4), tmp_path)

    saved = {}

    def save_then_crash(number, arrays):
        saved[number] = arrays
        if number == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recorder().start(LocalGrid(), initial(), num_rounds=4, evaluate_fn=save_then_crash)
    with pytest.raises(InputError, match="less noise"):
        recorder(epsilon=1.0).start(LocalGrid(), saved[3], num_rounds=4)
    recorder().start(LocalGrid(), saved[3], num_rounds=4)
    recording = read(tmp_path)[0]
    manifest = recording.manifest
    assert (manifest.finished, manifest.rounds_run, recording.follows_on) == (True, 4, True)
    assert manifest.claim.guarantee.epsilon == pytest.approx(5, abs=0.02)
