"""The matched filter against closed forms, and against a planted leak under DP-SGD."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal, norm
from sklearn.metrics import roc_auc_score

from fedaudit.attacks.unmixing.matched_filter import MatchedFilter, even_readings
from fedaudit.attacks.unmixing.regression import _Block
from fedaudit.attacks.unmixing.suspects import Suspects, opposite_coins
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.federation.defense import Setup
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import Simulator
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings

COUNT, INPUTS, ROUNDS, EPOCHS = 600, 400, 4, 2


def test_the_likelihood_of_a_ridge_is_that_of_a_gaussian_update():
    rng = np.random.default_rng(0)
    gradients, update = rng.normal(size=(5, 12)), rng.normal(size=12)
    block = _Block.of(np.arange(5), np.arange(5), 1, torch.device("cpu"))
    block.gram += torch.from_numpy(gradients @ gradients.T)
    block.products += torch.from_numpy(gradients @ update)
    noise_alone = multivariate_normal(cov=np.eye(12)).logpdf(update)
    for ridge in (0.5, 3.0, 40.0):
        law = multivariate_normal(cov=np.eye(12) + gradients.T @ gradients / ridge)
        assert block.log_likelihood(ridge) == pytest.approx(law.logpdf(update) - noise_alone, 1e-4)


def test_readings_are_even_and_end_with_the_last_update():
    assert even_readings(3, 10) == {1, 2, 3}
    assert even_readings(20, 4) == {5, 10, 15, 20}


def attacked(noise, readings=None, sent=lambda model: model):
    """Return the AUC on random records, whose clipped gradients are long and nearly orthogonal."""
    rng, units = np.random.default_rng(0), np.arange(COUNT)
    features = rng.standard_normal((COUNT, INPUTS), np.float32)
    records = Records(features, units, rng.integers(3, size=COUNT))
    members = rng.random(COUNT) < 0.5
    model = ModelFactory.create(ModelSettings(hidden=[32]), Path(), (INPUTS,), 3)
    settings = FederationSettings(
        rounds=ROUNDS, local_epochs=EPOCHS, batch_size=COUNT, optimizer="sgd", learning_rate=0.1
    )
    setup, defense = Setup(settings, model, (COUNT,), "float32"), DPSGD(noise_multiplier=noise)
    simulator = Simulator(Network(model, 0), setup, [records.take(members)], 0, [defense])
    suspects = Suspects(records, 0 * units, opposite_coins(units), units, units)
    attack = MatchedFilter(Network(model, 0), simulator.training, suspects, readings)
    for played in simulator:
        attack.add(played.before[0], sent(played.sent[0]), {0: 1.0}, played.number)
    return roc_auc_score(members, attack.scores())


@pytest.mark.parametrize("readings", [None, {1, ROUNDS}], ids=["each round", "uneven windows"])
@pytest.mark.parametrize("noise", [2.0, 5.0])
def test_it_comes_near_the_best_attack_on_the_gaussian_mechanism(noise, readings):
    best = norm.cdf((ROUNDS * EPOCHS / 2) ** 0.5 / noise)
    assert attacked(noise, readings) == pytest.approx(best, abs=0.045)


def test_noise_alone_gives_nothing():
    draws = torch.Generator().manual_seed(0)
    drowned = attacked(2.0, sent=lambda w: w + torch.randn(w.shape, generator=draws))
    assert drowned == pytest.approx(0.5, abs=0.06)
