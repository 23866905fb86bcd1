"""The wrappers around strategies of `flwr.server.strategy`, under Flower's own legacy servers."""

import numpy as np
import pytest
from flwr.client.mod import secaggplus_mod
from flwr.server import strategy as strategies
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from fedaudit.flower import CentralDP, MetricPrivacy, Recorder, site_name_mod
from fedaudit.support.errors import InputError
from tests.flower.support import NAMES, LegacyGrid, initial, legacy, read, wander


def sum_of_metrics(results):
    return {key: sum(metrics[key] for _, metrics in results) for key in results[0][1]}


def secure_workflow():
    return DefaultWorkflow(SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))


@pytest.mark.parametrize("workflow", [None, DefaultWorkflow()])
@pytest.mark.parametrize(
    "make",
    [
        lambda: legacy(fit_metrics_aggregation_fn=sum_of_metrics),
        lambda: legacy(strategies.FedAdam),
        lambda: strategies.DifferentialPrivacyServerSideFixedClipping(legacy(), 0.0, 0.5, 2),
    ],
)
def test_results_are_unchanged_and_the_recording_ends_with_the_run(tmp_path, make, workflow):
    # Two sites, since the server sums the replies in any order.
    bare, bare_history = LegacyGrid(names=NAMES[:2], mods=()).serve(make(), 3, workflow)
    grid = LegacyGrid(names=NAMES[:2])
    model, history = grid.serve(Recorder(make(), tmp_path), 3, workflow)
    np.testing.assert_equal(model, bare)
    assert repr(history) == repr(bare_history)

    recording, _, rounds = read(tmp_path)
    assert (recording.manifest.sites, recording.manifest.finished) == (NAMES[:2], True)
    assert [played.counts for played in rounds] == [(10, 20)] * 3
    np.testing.assert_array_equal(recording.folder.read_model(recording.latest.model)["0"], bare[0])
    for entry in recording.entries:
        for update in entry.updates:
            sent = grid.sent[entry.number, update.site]
            np.testing.assert_array_equal(recording.folder.read_model(update.model)["0"], sent["0"])


def test_failed_clients_and_rounds_that_ask_nobody_are_recorded(tmp_path):
    class Pausing(strategies.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            asked = super().configure_fit(server_round, parameters, client_manager)
            return [] if server_round == 2 else asked

    def train(node, number, arrays):
        if (node, number) == (0, 3):
            raise RuntimeError("out of memory")
        return wander(node, number, arrays)

    LegacyGrid(train).serve(Recorder(legacy(Pausing), tmp_path))
    entries = read(tmp_path)[0].entries
    assert [(len(entry.updates), entry.failed) for entry in entries] == [(3, 0), (0, 0), (2, 1)]
    assert entries[0].after == entries[1].after == entries[2].before


def test_a_loop_of_the_users_own_is_told_to_close_and_can_read_attributes(tmp_path, caplog):
    class Nobody:
        def num_available(self):
            return 0

        def sample(self, **_):
            return []

    recorder = Recorder(legacy(min_fit_clients=1), tmp_path)
    recorder.configure_fit(1, recorder.initialize_parameters(None), Nobody())
    assert "close()" in caplog.text
    assert recorder.min_fit_clients == 1
    with pytest.raises(InputError, match="legacy interface"):
        recorder.start(LegacyGrid(), initial())


def test_behind_secure_aggregation_the_mean_is_not_taken_for_updates(tmp_path):
    grid = LegacyGrid(mods=[secaggplus_mod, site_name_mod])
    grid.serve(Recorder(legacy(), tmp_path), 1, secure_workflow())
    recording, _, rounds = read(tmp_path)
    manifest = recording.manifest
    assert (manifest.secure_aggregation, manifest.global_only, manifest.finished) == (True,) * 3
    assert (manifest.sites, rounds[0].senders) == (NAMES, ())


@pytest.mark.parametrize("workflow", [None, DefaultWorkflow()])
def test_central_dp_refuses_to_start_from_a_clients_own_weights(tmp_path, workflow):
    strategy = CentralDP(strategies.FedAvg(), clients=3, noise_multiplier=1.0)
    with pytest.raises(InputError, match="initial_parameters"):
        LegacyGrid().serve(Recorder(strategy, tmp_path), 1, workflow)


def test_central_dp_refuses_a_sum_that_it_cannot_clip():
    strategy = CentralDP(legacy(), clients=3, noise_multiplier=1.0)
    with pytest.raises(InputError, match="secure aggregation"):
        LegacyGrid(mods=[secaggplus_mod]).serve(strategy, 1, secure_workflow())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (strategies.FedAvg, {}),
        (strategies.FedProx, {"proximal_mu": 0.1}),
        (strategies.FedAvgM, {"server_momentum": 0.7, "server_learning_rate": 0.4}),
        (strategies.FedAdam, {"eta": 0.3, "beta_1": 0.5}),
        (strategies.FedYogi, {"tau": 0.1}),
        (strategies.FedMedian, {}),
    ],
)
def test_without_noise_a_defence_is_flowers_own_clipping_wrapper(kind, options):
    theirs = strategies.DifferentialPrivacyServerSideFixedClipping(
        legacy(kind, **options), 0, 0.5, 3
    )
    ours = MetricPrivacy(legacy(kind, **options), clip_norm=0.5, noise_multiplier=0)
    for expected, found in zip(*(LegacyGrid().serve(s)[0] for s in (theirs, ours)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_central_dp_adds_its_noise_and_asks_nobody_beyond_its_budget(tmp_path):
    inner = legacy(start=initial(5000), fit_metrics_aggregation_fn=sum_of_metrics)
    strategy, grid = CentralDP(inner, clients=3, epsilon=5.0, rounds=2), LegacyGrid()
    model, history = grid.serve(Recorder(strategy, tmp_path), rounds=4)
    assert max(grid.sent)[0] == 2
    assert model[0].std() == pytest.approx(strategy.noise_multiplier / 3 * np.sqrt(2), rel=0.05)
    assert history.metrics_distributed_fit["epsilon"][-1] == (2, pytest.approx(5, abs=0.02))
    assert history.metrics_distributed_fit["loss"][-1] == (2, 3.0)
    manifest = read(tmp_path)[0].manifest
    assert (manifest.finished, manifest.rounds_run) == (True, 2)
    assert manifest.claim.guarantee == strategy.spent
