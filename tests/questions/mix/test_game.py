"""Mixes that a regression must find, and federations that show or hide them."""

import numpy as np
import pytest

from fedaudit.attacks.mix import guessed_mixes
from fedaudit.questions.mix.game import MixErrors
from tests.helpers import audit, finding, tiny_spec


def gains(federation, **tables):
    small = {"clients": 6, "rounds": 1, "local_epochs": 1, "optimizer": "sgd", "learning_rate": 0.1}
    spec = tiny_spec(federation=small | federation, mix={"trials": 10}, policy={}, **tables)
    arm = audit(spec).arms[-1]
    assert all(control.held for control in arm.controls)
    verdicts = {cell.observer: cell.verdict for cell in arm.cells}
    return finding(arm, "mix-regression", "server").metrics["mix_gain"], verdicts


def test_a_planted_mix_is_read_and_noise_gains_nothing():
    rng = np.random.default_rng(0)
    mixes, noise = rng.dirichlet([2, 3, 5], 200), rng.standard_normal((200, 3, 4))
    for strength, least, most in ((100, 0.85, 1), (0, -0.05, 0.05)):
        signals = noise + strength * mixes[..., None]
        guesses = guessed_mixes(signals[100:], signals[:100], mixes[:100])
        errors = (np.abs(x - mixes[100:]).sum(1, keepdims=True) for x in (guesses, [0.2, 0.3, 0.5]))
        assert least < MixErrors(*errors).gain().value < most


def test_the_interval_covers_the_true_gain():
    rng = np.random.default_rng(0)
    gains = [MixErrors(*rng.exponential([[[0.6]], [[1]]], (2, 20, 4))).gain() for _ in range(300)]
    assert np.mean([gain.low < 0.4 < gain.high for gain in gains]) > 0.9


def test_single_updates_show_a_sites_mix_and_a_secure_sum_does_not():
    (plain, verdicts), (summed, hidden) = gains({}), gains({"secure_aggregation": True})
    assert plain.low > 0.6
    assert [observer for observer in verdicts if verdicts[observer] == "fail"] == ["server"]
    assert summed.high < 0.3
    assert "fail" not in hidden.values()


@pytest.mark.slow
def test_an_epsilon_for_records_proves_nothing_of_the_mix():
    private = {"data": {"limit": 1700}, "defenses": [{"name": "dp-sgd", "epsilon": 4.0}]}
    spec = tiny_spec(**private, federation={"clients": 3, "rounds": 1}, mix={"trials": 8})
    arm = audit(spec | {"policy": {"max_epsilon": 5.0}}).arms[-1]
    assert {cell.observer: cell.verdict for cell in arm.cells}["server"] == "fail"
    assert not any(cell.rests_on_proof for cell in arm.cells)
