"""Each attack's signal, on a round that is worked out by hand."""

import math

import numpy as np
import pytest
import torch

from fedaudit.attacks.participation.discriminant import Discriminant
from fedaudit.attacks.participation.loss_gap import LossGap
from fedaudit.attacks.participation.noise_scale import NoiseScale
from fedaudit.attacks.participation.trajectory import others_model
from fedaudit.attacks.participation.update_norm import UpdateNorm
from fedaudit.attacks.participation.views import Losses, ParticipantView, Probe
from fedaudit.federation.records import Records
from fedaudit.stats.ranking import Ranking


def view(after, own, weight=0.25, number=1):
    after, own = torch.tensor(after), torch.tensor(own)
    losses = Losses(shadow=2.0, test=1.5, test_like_shadow=1.8)
    return ParticipantView(
        number, 2, 0 * after, after, own, weight, None, len(after), lambda _: losses
    )


def test_the_loss_gap_is_the_papers_on_the_last_model():
    assert [LossGap().observe(view([1.0], [1.0], number=n)) for n in (1, 2)] == [[], [25]]


def test_the_noise_is_read_where_the_attackers_own_update_is_smallest():
    seen = view([9.0, 3, -9, -3], own=[1.0, 0.1, -2, 0])
    assert NoiseScale().observe(seen) == pytest.approx([math.log(3)])
    assert UpdateNorm().observe(seen) == pytest.approx([math.log(45) / 2])
    assert math.isfinite(NoiseScale().observe(view([0.0, 0], [0.0, 0]))[0])


@pytest.mark.parametrize("own", [[4.0, 0], [400.0, 0]])
def test_the_attackers_own_update_is_taken_out_even_if_it_was_clipped(own):
    assert others_model(view([1.0, 6], own)).tolist() == pytest.approx([0, 8], abs=1e-5)


def test_losses_are_matched_to_the_shadow_sets_classes_and_stay_finite():
    def part(labels):
        return Records(np.zeros((4, 1)), np.arange(len(labels)), np.array(labels))

    probe = Probe(shadow=part([1, 1]), test=part([0, 0, 0, 1]))
    losses = probe.losses(lambda x: np.log([[0.8, 0.2]] * len(x)))
    assert losses.gaps == pytest.approx([-0.75 * math.log(4), 0])
    certain = probe.losses(lambda x: np.array([[0, -np.inf]] * len(x)))
    assert np.isfinite(certain.gaps).all()


def auc_after_fitting(draw):
    rng, truth = np.random.default_rng(0), np.arange(400) < 200
    fitted = Discriminant.fit(draw(rng, truth), truth)
    return Ranking(fitted(draw(rng, truth)), truth).auc()


def test_calibration_turns_a_signal_that_runs_backwards():
    auc = auc_after_fitting(lambda rng, truth: rng.normal(-2.0 * truth)[:, None])
    assert auc.low < 0.921 < auc.high


def test_calibration_cancels_noise_that_signals_share_and_ignores_broken_ones():
    def draw(rng, truth):
        shared = rng.normal(0, 3, len(truth))
        return np.column_stack([shared, shared + 2 * truth, 0 * shared, np.nan * shared])

    assert auc_after_fitting(draw).value > 0.99


def test_many_signals_of_pure_noise_are_no_leak():
    auc = auc_after_fitting(lambda rng, truth: rng.normal(size=(len(truth), 300)))
    assert auc.low < 0.5 < auc.high
