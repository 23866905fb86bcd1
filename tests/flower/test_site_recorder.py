"""A site's own recording, against the server's recording of the same run."""

import numpy as np
import pytest
import torch
from flwr.client.mod import secaggplus_mod
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp.strategy import FedAvg

from fedaudit.flower import Recorder, SiteRecorder, site_name_mod
from fedaudit.site.final_model import add_final_model
from fedaudit.support.errors import InputError
from tests.flower.support import NAMES, LegacyGrid, LocalGrid, initial, legacy, plain, read, wander


def recorder(folder, rounds=3):
    return SiteRecorder(folder, sites=3, rounds=rounds)


def own(folder, site="south"):
    return read(folder / f"{site}-run-1")


@pytest.mark.parametrize("is_legacy", [False, True])
def test_it_holds_what_the_servers_recording_holds_of_the_site(tmp_path, is_legacy):
    mods = [site_name_mod, recorder(tmp_path / "sites")]
    if is_legacy:
        LegacyGrid(mods=mods).serve(Recorder(legacy(), tmp_path / "server"))
    else:
        Recorder(FedAvg(), tmp_path / "server").start(LocalGrid(mods=mods), initial(), num_rounds=3)
    recording, _, rounds = own(tmp_path / "sites")
    assert (recording.manifest.sites, recording.site_count) == (("south",), 3)
    assert recording.manifest.finished
    assert not recording.manifest.secure_aggregation
    assert recording.run_digest == own(tmp_path / "sites", "north")[0].run_digest
    for mine, servers in zip(rounds, read(tmp_path / "server")[2], strict=True):
        assert (mine.number, mine.counts) == (servers.number, (20,))
        assert torch.equal(mine.before, servers.before)
        assert torch.equal(mine.after, servers.after)
        assert torch.equal(mine.sent[0], servers.sent_by(1))


def test_without_evaluation_the_last_update_is_kept_and_the_run_is_not_finished(tmp_path):
    grid = LocalGrid(mods=[recorder(tmp_path)])
    FedAvg(fraction_evaluate=0.0).start(grid, initial(), num_rounds=3)
    recording, layout, rounds = own(tmp_path)
    assert [entry.after_seen for entry in recording.entries] == [True, True, False]
    assert (recording.manifest.finished, recording.latest.round) == (False, 2)
    np.testing.assert_array_equal(layout.unpack(rounds[2].sent[0])["bias"], grid.sent[3, 1]["bias"])


def test_a_model_that_comes_rounds_later_is_not_taken_for_a_rounds_result(tmp_path):
    grid = LocalGrid(mods=[recorder(tmp_path)])

    def pause_south(number, _):
        grid.names = {n: name for n, name in enumerate(NAMES) if (number, n) != (1, 1)}

    FedAvg(fraction_evaluate=0.0).start(grid, initial(), num_rounds=4, evaluate_fn=pause_south)
    entries = own(tmp_path)[0].entries
    assert [(e.number, e.after_seen) for e in entries] == [(1, False), (3, True), (4, False)]


def test_a_failed_round_is_recorded_and_its_error_still_reaches_the_server(tmp_path):
    def train(node, number, arrays):
        if (node, number) == (1, 2):
            raise RuntimeError("out of memory")
        return wander(node, number, arrays)

    result = FedAvg().start(LocalGrid(train, mods=[recorder(tmp_path)]), initial(), num_rounds=3)
    np.testing.assert_equal(
        plain(result.arrays), plain(FedAvg().start(LocalGrid(train), initial(), 3).arrays)
    )
    assert [(len(e.updates), e.failed) for e in own(tmp_path)[0].entries] == [
        (1, 0),
        (0, 1),
        (1, 0),
    ]


def test_a_folder_that_cannot_be_written_is_logged_and_training_goes_on(tmp_path, caplog):
    (tmp_path / "file").touch()
    result = FedAvg().start(LocalGrid(mods=[recorder(tmp_path / "file")]), initial(), num_rounds=1)
    np.testing.assert_equal(
        plain(result.arrays), plain(FedAvg().start(LocalGrid(), initial(), 1).arrays)
    )
    assert "RECORDING FAILED" in caplog.text


def test_an_update_to_a_model_that_came_another_way_is_not_lost_in_silence(tmp_path, caplog):
    def hide_the_model(message, context, call_next):
        arrays = message.content.pop("arrays")

        def restore(message, context):
            message.content["arrays"] = arrays
            return call_next(message, context)

        return recorder(tmp_path)(message, context, restore)

    result = FedAvg().start(LocalGrid(mods=[hide_the_model]), initial(), num_rounds=1)
    assert result.arrays
    assert caplog.text.count("the request held no ArrayRecord") == 3


def securely(mods):
    grid = LegacyGrid(mods=mods)
    workflow = DefaultWorkflow(SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    return grid, grid.serve(legacy(), 2, workflow)[0]


def test_behind_secure_aggregation_it_keeps_the_plain_update_and_says_so(tmp_path):
    grid, model = securely([secaggplus_mod, recorder(tmp_path, rounds=2)])
    recording, layout, rounds = own(tmp_path)
    assert (recording.manifest.secure_aggregation, recording.manifest.finished) == (True, True)
    np.testing.assert_array_equal(layout.unpack(rounds[0].sent[0])["0"], grid.sent[1, 1]["0"])
    np.testing.assert_allclose(layout.unpack(rounds[1].after[0])["0"], model[0], atol=1e-6)


def test_outside_the_masking_it_says_where_it_belongs(tmp_path, caplog):
    securely([recorder(tmp_path), secaggplus_mod])
    assert "List the SiteRecorder after secaggplus_mod" in caplog.text
    assert own(tmp_path)[2][0].left_out == (0,)


@pytest.mark.parametrize("options", [{"sites": 1}, {"sites": "3"}, {"sites": 3, "rounds": -1}])
def test_bad_settings_are_refused_before_the_run(tmp_path, options):
    with pytest.raises(InputError, match=list(options)[-1]):
        SiteRecorder(tmp_path, **options)


def test_a_finished_recording_takes_the_model_of_a_run_that_went_on(tmp_path):
    result = FedAvg().start(LocalGrid(mods=[recorder(tmp_path, 2)]), initial(), num_rounds=2)
    final = {name: torch.tensor(array) + 1 for name, array in plain(result.arrays).items()}
    torch.save(final, tmp_path / "final.pt")
    with pytest.raises(InputError, match="finished already"):
        add_final_model(own(tmp_path)[0], tmp_path / "final.pt")
    add_final_model(own(tmp_path)[0], tmp_path / "final.pt", rounds=4)
    manifest = own(tmp_path)[0].manifest
    assert (manifest.finished, manifest.rounds_run) == (True, 4)
