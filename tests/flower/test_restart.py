"""A private server that stops and starts again: the stated ε covers every round that it ran."""

import errno
import os

import numpy as np
import pytest
from flwr.serverapp import strategy as strategies
from scipy import stats

from fedaudit.federation.recording.folder import Folder
from fedaudit.flower import CentralDP, Recorder
from fedaudit.flower.messages import SiteNames
from fedaudit.support.errors import InputError
from tests.flower.support import LocalGrid, initial
from tests.flower.test_claims import SIZE, accountant, checked
from tests.flower.test_defenses import fedavg, gaussian_epsilon

NOISE = 8.0


def shift(rounds):
    return 2 * np.sqrt(rounds) / NOISE


def epsilon(rounds):
    return gaussian_epsilon(shift(rounds))


def private(noise=NOISE, **options):
    return CentralDP(fedavg(), clients=3, noise_multiplier=noise, **options)


def killed(recorder, start, after):
    """Return the models that the server had released when it was killed."""
    saved = []

    def save(number, arrays):
        saved.append(arrays)
        if number == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recorder.start(LocalGrid(counts=(1, 1, 1)), start, num_rounds=9, evaluate_fn=save)
    return saved


@pytest.mark.parametrize("checkpoint", [0, 2], ids=["from the start", "from a round not kept"])
def test_rounds_count_though_the_recording_cannot_go_on(tmp_path, checkpoint):
    saved = killed(Recorder(private(), tmp_path / "run", every=5), initial(SIZE), 3)
    strategy = private(budget=epsilon(4.5))
    Recorder(strategy, tmp_path / "run").start(LocalGrid(), saved[checkpoint], num_rounds=3)
    assert strategy.spent.epsilon == pytest.approx(epsilon(4), rel=0.01)
    verified = checked(tmp_path / "run-2").guarantee()
    assert verified.epsilon == strategy.spent.epsilon
    assert verified.auc_at_most == pytest.approx(stats.norm.cdf(shift(4) / np.sqrt(2)), abs=0.01)


@pytest.mark.parametrize(("folder", "resumed"), [("run", 0), ("run", 1), ("run-2", 1)])
def test_they_count_once_after_a_second_restart(tmp_path, folder, resumed):
    last = [killed(Recorder(private(), tmp_path / "run"), initial(), n)[-1] for n in (2, 3)]
    strategy = private()
    Recorder(strategy, tmp_path / folder).start(LocalGrid(), last[resumed], num_rounds=1)
    assert strategy.spent.epsilon == pytest.approx(epsilon(6), rel=0.01)


@pytest.mark.parametrize("make", [fedavg, lambda: private(NOISE / 2)])
def test_earlier_rounds_with_less_noise_are_refused(tmp_path, make):
    killed(Recorder(make(), tmp_path / "run"), initial(), 2)
    with pytest.raises(InputError, match="less noise"):
        Recorder(private(), tmp_path / "run").start(LocalGrid(), initial(), num_rounds=1)


def test_a_round_that_was_not_recorded_counts(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write_model", full)
        saved = killed(Recorder(private(), tmp_path / "run"), initial(), 2)
    strategy = private()
    Recorder(strategy, tmp_path / "run").start(LocalGrid(), saved[-1], num_rounds=1)
    assert strategy.spent.epsilon == pytest.approx(epsilon(3), rel=0.01)


def test_a_round_that_is_lost_right_after_a_restart_counts(tmp_path, monkeypatch):
    def unreadable(*_):
        raise ValueError("the replies cannot be read")

    last = killed(Recorder(private(), tmp_path / "run"), initial(), 3)[-1]
    with monkeypatch.context() as patch:
        patch.setattr(SiteNames, "of", unreadable)
        killed(Recorder(private(), tmp_path / "run"), last, 2)
    strategy = private()
    Recorder(strategy, tmp_path / "run").start(LocalGrid(), last, num_rounds=1)
    assert strategy.spent.epsilon == pytest.approx(epsilon(6), rel=0.01)


def test_a_round_that_cannot_be_counted_is_not_released(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    recorder, released = Recorder(private(), tmp_path), []
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="not released"):
        recorder.start(LocalGrid(), initial(), 2, evaluate_fn=lambda n, _: released.append(n))
    assert released == [0]


def test_the_epsilon_of_flowers_accountant_is_withheld_once_it_has_forgotten_rounds(tmp_path):
    def wrapper():
        return strategies.DifferentialPrivacyServerSideFixedClipping(
            fedavg(), 0.5, 1.0, 3, accountant=accountant()
        )

    saved = killed(Recorder(wrapper(), tmp_path / "run", every=5), initial(SIZE), 3)
    Recorder(wrapper(), tmp_path / "run").start(LocalGrid(counts=(1, 1, 1)), saved[2], 1)
    assert "does not give that" in checked(tmp_path / "run-2").guarantee().reason
