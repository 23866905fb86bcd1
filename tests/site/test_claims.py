"""Servers that keep or break their word about clipping and noise."""

import pytest
import torch

from fedaudit.federation.guarantee import BEYOND_SERVER, Guarantee, NoGuarantee
from fedaudit.federation.layout import Layout
from fedaudit.federation.recording.format import Claim
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.share import export_share
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.sources.recorded.claims import ClaimCheck
from tests.site.sites import LOOSE, NAMES, audit_at, mean, site_spec, train

SIZE, SIGMA = 20_000, 1 / 3
ARRAYS = {
    "hidden": torch.zeros(19_700),
    "output": torch.zeros(200),
    "running_mean": torch.zeros(100),
}
LAYOUT = Layout.of_arrays(ARRAYS, ["running_mean"])


def claim(epsilon=50.0, unit="client"):
    guarantee = Guarantee(epsilon, 1e-5, unit, "replace", BEYOND_SERVER, ())
    return Claim(
        mechanism="central-dp", clip_norm=1, sigma=SIGMA, largest_weight=1 / 3, guarantee=guarantee
    )


def checked(
    folder, *, sigma=SIGMA, clips=True, seeds=(1, 2, 3), shares=None, bare=None, share=False, **said
):
    """Three rounds. With `shares`, the updates are short, and the noise is a hundredth."""
    rng, weights, scale = torch.Generator().manual_seed(0), torch.zeros(SIZE), 0.01 if shares else 1
    claimed = claim(**said).model_copy(update={"sigma": SIGMA * scale})
    with RecordingWriter(folder / "whole", claim=claimed) as writer:
        for number, seed in enumerate(seeds, 1):
            steps = torch.randn(3, SIZE, generator=rng) / (200 if shares else 4)
            lengths = steps.norm(dim=1, keepdim=True).clamp(min=1)
            noise = scale * sigma * torch.randn(SIZE, generator=torch.Generator().manual_seed(seed))
            if bare:
                noise[LAYOUT.by_name[bare].span] = 0
            mean = torch.tensor(shares or [1 / 3] * 3) @ (steps / lengths if clips else steps)
            models = map(LAYOUT.unpack, weights + steps)
            sent = [Update(name, model, 10) for name, model in zip(NAMES, models, strict=True)]
            before, weights = weights, weights + mean + noise
            writer.add_round(number, LAYOUT.unpack(before), LAYOUT.unpack(weights), sent)
    recording = Recording.open(folder / "whole")
    if share:
        export_share(recording, "north", folder / "share")
        recording = Recording.open(folder / "share")
    check = ClaimCheck(recording, LAYOUT, sees_all=not share)
    for played in recording.rounds(LAYOUT.pack):
        check.observe(played)
    return check


@pytest.mark.parametrize(
    ("server", "noise", "clipping"),
    [
        ({}, "agrees", "agrees"),
        ({"share": True}, "agrees", "cannot tell"),
        ({"sigma": SIGMA / 2}, "contradicted", "agrees"),
        ({"sigma": SIGMA / 2, "share": True}, "contradicted", "cannot tell"),
        ({"seeds": (1, 2, 1)}, "contradicted", "agrees"),
        ({"bare": "output"}, "contradicted", "agrees"),
        ({"bare": "output", "share": True}, "contradicted", "cannot tell"),
        ({"bare": "running_mean"}, "contradicted", "agrees"),
        ({"shares": [1 / 3] * 3, "epsilon": 1e9}, "agrees", "cannot tell"),
        ({"shares": [0.7, 0.15, 0.15]}, "agrees", "contradicted"),
        ({"clips": False}, "agrees", "contradicted"),
        ({"clips": False, "share": True}, "cannot tell", "contradicted"),
    ],
)
def test_the_recording_shows_what_the_server_did(tmp_path, server, noise, clipping):
    check = checked(tmp_path, **server)
    assert (check.noise, check.clipping) == (noise, clipping)
    is_broken = "contradicted" in (noise, clipping)
    assert bool(check.refutations()) == is_broken
    assert isinstance(check.guarantee(), NoGuarantee) == is_broken


def test_an_epsilon_that_the_noise_cannot_give_is_not_repeated(tmp_path):
    assert "does not give that" in checked(tmp_path, epsilon=1.0).guarantee().reason


def test_noise_at_the_server_cannot_bear_out_an_epsilon_for_a_record(tmp_path):
    assert "cannot show that" in checked(tmp_path, unit="record").guarantee().reason


def test_a_broken_claim_fails_whatever_the_policy_says(tmp_path, records):
    recording = train(tmp_path / "recording", records, aggregate=mean, steps=5, claim=claim())
    arm = audit_at(recording, site_spec(tmp_path, records["north"], policy=LOOSE)).result.audit
    assert (arm.verdict, arm.guarantee) == ("fail", None)
    assert "less noise" in arm.reasons[0]
