"""Each attack's signal, on a round that is worked out by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedaudit.attacks.participation.discriminant import Discriminant
from fedaudit.attacks.participation.losses import Losses, LossGap, others_model
from fedaudit.attacks.participation.steps import NoiseScale, UpdateNorm
from fedaudit.attacks.participation.view import ParticipationView
from fedaudit.federation.layout import Layout
from fedaudit.federation.records import Records
from fedaudit.federation.topology import Topology
from fedaudit.federation.view import ObservedRound
from fedaudit.stats.ranking import Ranking
from fedaudit.tasks.classification import Classification


def part(labels):
    return Records(np.zeros((4, 1)), np.arange(len(labels)), np.array(labels))


def view(after, own, number=1):
    """The attacker has a quarter of the records. Every model's two losses are 2 and 1.5."""
    after, own = torch.tensor(after), torch.tensor(own)
    layout, topology = Layout.of_arrays({"w": after}), Topology("server", 4)
    seen = ObservedRound(number, 2, topology, 0, 0 * after, after, {0: own}, {0: 1}, 4, layout)
    losses = np.array([[2.0], [1.5]])
    network = SimpleNamespace(task=Classification("ab"), measure=lambda *x: losses[x[-1].labels])
    return ParticipationView(seen, 1, part([0]), part([1]), None, network, own=own)


def test_the_loss_gap_is_the_papers_on_the_last_model():
    assert LossGap().measure(view([1.0], [1.0], number=1)) == []
    assert LossGap().measure(view([1.0], [1.0], number=2)) == pytest.approx([25])


def test_the_noise_is_read_where_the_attackers_own_update_is_smallest():
    seen = view([9.0, 3, -9, -3], own=[1.0, 0.1, -2, 0])
    assert NoiseScale().measure(seen) == pytest.approx([math.log(3)])
    assert UpdateNorm().measure(seen) == pytest.approx([math.log(45) / 2])
    assert math.isfinite(NoiseScale().measure(view([0.0, 0], [0.0, 0]))[0])


@pytest.mark.parametrize("own", [[4.0, 0], [400.0, 0]])
def test_the_attackers_own_update_is_taken_out_even_if_it_was_clipped(own):
    assert others_model(view([1.0, 6], own)).tolist() == pytest.approx([0, 8], abs=1e-5)


def test_losses_are_matched_to_the_shadow_sets_classes_and_stay_finite():
    shadow, test = part([1, 1]), part([0, 0, 0, 1])

    def answering(logits):
        def losses(records):
            outputs = torch.tensor([logits] * len(records), dtype=torch.float64)
            return Classification("ab").attack_losses(outputs, torch.tensor(records.labels))

        return Losses.of(lambda records: losses(records).numpy()[:, None], shadow, test)

    losses, certain = answering([math.log(0.8), math.log(0.2)]), answering([0, -math.inf])
    assert losses.gaps == pytest.approx([-0.75 * math.log(4), 0])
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
