"""Servers that keep or break their word about clipping and noise."""

import pytest
import torch

from fedaudit.audit.site.claims import ClaimCheck
from fedaudit.federation.guarantee import BEYOND_SERVER, Guarantee, NoGuarantee
from fedaudit.federation.recording.format import Claim
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.share import export_share
from fedaudit.federation.recording.writer import RecordingWriter, Update
from tests.site.sites import LOOSE, NAMES, audit_at, mean, site_spec, train

SIZE, SIGMA = 20_000, 1 / 3


def claim(epsilon=50.0):
    guarantee = Guarantee(epsilon, 1e-5, "client", "replace", BEYOND_SERVER, ())
    return Claim(
        mechanism="central-dp", clip_norm=1, sigma=SIGMA, largest_weight=1 / 3, guarantee=guarantee
    )


def checked(folder, *, sigma=SIGMA, clips=True, reseeds=False, epsilon=50.0, as_share=False):
    rng, weights = torch.Generator().manual_seed(0), torch.zeros(SIZE)
    with RecordingWriter(folder / "whole", claim=claim(epsilon)) as writer:
        for number in (1, 2, 3):
            steps = torch.randn(3, SIZE, generator=rng) / 4
            taken = steps / steps.norm(dim=1, keepdim=True) if clips else steps
            noise = torch.randn(SIZE, generator=torch.manual_seed(1) if reseeds else rng)
            after = weights + taken.mean(dim=0) + sigma * noise
            sent = [Update(n, {"w": weights + s}, 10) for n, s in zip(NAMES, steps, strict=True)]
            writer.add_round(number, {"w": weights}, {"w": after}, sent)
            weights = after
    recording = Recording.open(folder / "whole")
    if as_share:
        export_share(recording, "north", folder / "share")
        recording = Recording.open(folder / "share")
    check = ClaimCheck(recording, SIZE, sees_all=not as_share)
    for played in recording.rounds(lambda arrays: arrays["w"]):
        check.observe(played)
    return check


@pytest.mark.parametrize(
    ("server", "noise", "clipping"),
    [
        ({}, "agrees", "agrees"),
        ({"as_share": True}, "agrees", "cannot tell"),
        ({"sigma": SIGMA / 2}, "contradicted", "agrees"),
        ({"sigma": SIGMA / 2, "as_share": True}, "contradicted", "cannot tell"),
        ({"reseeds": True}, "contradicted", "agrees"),
        ({"clips": False}, "agrees", "contradicted"),
        ({"clips": False, "as_share": True}, "cannot tell", "contradicted"),
    ],
)
def test_the_recording_shows_what_the_server_did(tmp_path, server, noise, clipping):
    check = checked(tmp_path, **server)
    assert (check.noise, check.clipping) == (noise, clipping)
    is_broken = "contradicted" in (noise, clipping)
    assert bool(check.judge().refutations) == is_broken
    assert isinstance(check.guarantee(), NoGuarantee) == is_broken


def test_an_epsilon_that_the_noise_cannot_give_is_not_repeated(tmp_path):
    assert "does not give that" in checked(tmp_path, epsilon=1.0).guarantee().reason


def test_a_broken_claim_fails_whatever_the_policy_says(tmp_path, records):
    recording = train(tmp_path / "recording", records, aggregate=mean, steps=5, claim=claim())
    arm = audit_at(recording, site_spec(tmp_path, records["north"], policy=LOOSE)).result.audit
    assert (arm.verdict, arm.guarantee) == ("fail", None)
    assert "less noise" in arm.reasons[0]
