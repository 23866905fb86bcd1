"""Runs that send their models in other forms, against the same run with whole models."""

import pytest
import torch

from fedaudit.federation.recording.inference import is_mean
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.share import export_share
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.support.errors import InputError

SIZE = 400
FORMS = {
    "model": lambda own, before: own,
    "difference": lambda own, before: own - before,
    "negated-difference": lambda own, before: before - own,
}


def pack(arrays):
    return arrays["weight"].float()


def run(folder, form="model", *, scale=1.0, keep=1.0, server=None, weights=(1, 2, 7), sites=3):
    """Four rounds, in which sites keep a share of the model and move it. Returns their models."""
    rng = torch.Generator().manual_seed(0)
    before, trend = scale * torch.randn(SIZE, generator=rng), torch.randn(SIZE, generator=rng)
    shares, models = torch.tensor(weights) / sum(weights), []
    with RecordingWriter(folder) as writer:
        for number in range(1, 5):
            own = keep * before + (trend + torch.randn(3, SIZE, generator=rng)) / 3
            after = shares @ own
            if server:
                after = server(before, after, rng)
            sent = [{"weight": FORMS[form](row, before)} for row in own]
            updates = [Update(f"s{site}", sent[site], weights[site]) for site in range(sites)]
            writer.add_round(number, {"weight": before}, {"weight": after}, updates)
            before = after.float()
            models.append(own[:sites])
    return models


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sites", [3, 1])
@pytest.mark.parametrize(
    "conditions",
    [
        {},
        {"scale": 0.0},
        {"scale": 0.1},
        {"keep": 0.6},
        {"server": lambda before, mean, rng: before + (mean - before) / 2},
        {"server": lambda before, mean, rng: mean + torch.randn(SIZE, generator=rng) / 2},
    ],
)
def test_every_form_reads_as_the_models_that_the_sites_trained(tmp_path, form, sites, conditions):
    models = run(tmp_path, form, sites=sites, **conditions)
    for played, own in zip(Recording.open(tmp_path).rounds(pack), models, strict=True):
        torch.testing.assert_close(played.sent, own)


def test_a_share_carries_the_form_that_the_server_found(tmp_path):
    run(tmp_path / "run", "difference")
    export_share(Recording.open(tmp_path / "run"), "s1", tmp_path / "share")
    entries = Recording.open(tmp_path / "share").entries
    assert {(entry.updates[0].form, entry.is_mean) for entry in entries} == {("difference", True)}


def test_a_stated_form_is_believed_and_an_unknown_one_refused(tmp_path):
    ones = {"weight": torch.ones(4)}
    with RecordingWriter(tmp_path) as writer:
        writer.add_round(1, ones, ones, [Update("a", ones, 1, form="difference")])
    assert next(Recording.open(tmp_path).rounds(pack)).sent.tolist() == [[2.0] * 4]
    with pytest.raises(InputError, match="Use 'difference'"):
        Update("a", ones, 1, form="diference")


def means(folder):
    return {is_mean(played, SIZE) for played in Recording.open(folder).rounds(pack)}


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 100.0), (torch.bfloat16, 10.0)])
@pytest.mark.parametrize("stored_wide", [False, True])
@pytest.mark.parametrize(("rate", "expected"), [(1.0, True), (0.3, False)])
def test_a_mean_in_a_narrow_type_is_the_mean_and_another_step_is_not(
    tmp_path, dtype, scale, stored_wide, rate, expected
):
    def server(before, mean, rng):
        after = (before + rate * (mean - before)).to(dtype)
        return after.float() if stored_wide else after

    run(tmp_path, scale=scale, server=server)
    assert means(tmp_path) == {expected}


@pytest.mark.parametrize("weights", [(0.2, 0.3, 0.5), (0.02, 0.03, 0.05)])
def test_fractional_weights_are_kept_and_not_taken_for_records(tmp_path, weights):
    run(tmp_path, weights=weights)
    recording = Recording.open(tmp_path)
    assert next(recording.rounds(pack)).counts == weights
    assert means(tmp_path) == {True}
    assert not recording.counts_records
