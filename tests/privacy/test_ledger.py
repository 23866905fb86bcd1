"""The ledger: what it adds up, what it refuses, and what it survives."""

import errno
import json
import math
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import torch
from scipy.stats import norm

from fedaudit.cli.ledger import ledger as show_ledger
from fedaudit.federation.guarantee import HONEST, OBSERVERS
from fedaudit.privacy.accounting import Releases, epsilon_of, noise_for
from fedaudit.privacy.accounting_runs import Charge, is_within
from fedaudit.privacy.ledger import BudgetSpent, Ledger, RoundCost
from fedaudit.support.errors import InputError

DELTA = 1e-5
BEFORE, AFTER = {"weight": torch.zeros(3)}, {"weight": torch.ones(3)}
SAMPLE = Path(__file__).with_name("ledger-v1.json")


def cost(**changes):
    usual = {"unit": "group", "rounds": 4, "steps": 5, "rate": 1.0, "noise_multiplier": 16.0}
    return RoundCost(**usual | changes, delta=DELTA, clip_norm=1.0, planned_size=100)


def pay(ledger, times=1, run="default", **changes):
    for _ in range(times):
        ledger.pay(cost(**changes), BEFORE, AFTER, run)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "north.ledger"


def test_a_run_fits_a_budget_of_its_own_epsilon_and_not_a_round_more(path):
    noise = noise_for(Releases(20), 1.0, DELTA)
    assert Ledger(path, budget=1.0).spent.epsilon == 0
    for _ in range(4):  # A client may be made anew for each message.
        pay(Ledger(path), noise_multiplier=noise)
    assert 0.995 < Ledger(path).spent.epsilon <= 1
    with pytest.raises(BudgetSpent, match="planned rounds"):
        pay(Ledger(path, budget=9.0), noise_multiplier=noise)
    with pytest.raises(BudgetSpent, match="budget of ε = 1"):
        pay(Ledger(path, budget=1.0), run="second", noise_multiplier=noise)
    assert Ledger(path).rounds_paid("second") == 0


def test_a_longer_plan_under_the_same_name_buys_no_rounds(path):
    pay(Ledger(path), 4)
    with pytest.raises(BudgetSpent):
        Ledger(path).require(cost(rounds=100))


def test_a_small_budget_stops_a_run_part_way(path):
    ledger = Ledger(path, budget=0.8)
    with pytest.raises(BudgetSpent):
        pay(ledger, 4)
    assert ledger.rounds_paid() == 2
    assert ledger.spent.epsilon <= 0.8 < epsilon_of(Releases(15), 16.0, DELTA)


def test_unlike_runs_add_up_to_about_what_a_renyi_accountant_gives(path):
    ledger, renyi = Ledger(path), dp_accounting.rdp.RdpAccountant()
    exact = dp_accounting.pld.PLDAccountant(value_discretization_interval=0.005)
    for run, rate, noise in (("first", 0.2, 4.0), ("second", 0.1, 1.5)):
        pay(ledger, 4, run, rate=rate, noise_multiplier=noise)
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        renyi.compose(step, 20), exact.compose(step, 20)
    spent = ledger.spent
    assert 0.999 <= spent.epsilon / renyi.get_epsilon(DELTA) < 1.3
    assert spent.advantage_at_most >= exact.get_delta(0)


@pytest.mark.parametrize(("budget", "planned"), [(1.0, 4), (1.0, 40), (3.0, 4)])
def test_an_adversary_who_may_change_course_gains_no_more_than_delta(budget, planned):
    """After each step it sees its loss, and takes the best of the ways that are still open."""
    delta, noise = 0.01, 5.0
    losses, width = np.linspace(-12, 12, 1201, retstep=True)

    def final_delta(shift):
        room = budget - losses
        return norm.cdf(shift / 2 - room / shift) - np.exp(room) * norm.cdf(
            -shift / 2 - room / shift
        )

    step = norm.pdf(losses[:, None], losses + 0.5 / noise**2, 1 / noise).T * width
    paid = [Charge(1, 1.0, noise, planned)]
    while len(paid) < planned and is_within([*paid, paid[0]], budget, delta):
        paid.append(paid[0])
    value = np.zeros_like(losses)
    for count in range(len(paid), 0, -1):
        shifts = np.geomspace(3, 0.01, 100)
        fits = (
            s for s in shifts if is_within([*paid[:count], Charge(1, 1.0, 1 / s)], budget, delta)
        )
        value = step @ np.maximum(value, final_delta(next(fits, 1e-6)))
    assert 0.1 * delta < value[len(losses) // 2] <= delta


def test_shared_noise_has_an_epsilon_for_each_set_of_observers(path):
    ledger = Ledger(path)
    pay(ledger, 4, noise_multiplier=8.0, honest_sites=4, sites_in_sum=5)
    in_sum, alone = ledger.guarantees
    assert (in_sum.observers, in_sum.epsilon) == (HONEST, epsilon_of(Releases(20), 16.0, DELTA))
    assert (alone.observers, alone.epsilon) == (OBSERVERS, epsilon_of(Releases(20), 8.0, DELTA))


def test_patients_and_records_are_not_added_up(path):
    pay(Ledger(path))
    with pytest.raises(InputError, match="single records"):
        pay(Ledger(path), run="second", unit="record")


def test_another_sites_ledger_is_refused(path):
    Ledger(path, site="north")
    with pytest.raises(InputError, match=r"'north'.*'south'"):
        Ledger(path, site="south")


@pytest.mark.parametrize("budget", [0, -1, math.nan, math.inf, "2", True])
def test_a_budget_is_a_positive_number(path, budget):
    with pytest.raises(InputError, match="budget"):
        Ledger(path, budget=budget)


def without_last_round(text):
    document = json.loads(text)
    return json.dumps(document | {"entries": document["entries"][:-1]})


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("16.0", "61.0", 1),
        lambda text: "[federation]\n",
        without_last_round,
    ],
)
def test_a_damaged_ledger_is_refused_and_left_as_it_is(path, damage):
    ledger = Ledger(path)
    pay(ledger, 2)
    path.write_text(damaged := damage(path.read_text()))
    for use in (lambda: Ledger(path), lambda: pay(ledger), lambda: show_ledger(path)):
        with pytest.raises(InputError, match="restore"):
            use()
    assert path.read_text() == damaged


def test_a_ledger_that_vanishes_is_not_begun_again(path):
    ledger = Ledger(path)
    path.unlink()
    with pytest.raises(InputError, match="cannot read"):
        pay(ledger)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_ledger_that_an_editor_saved_reads_the_same(path, encoding):
    pay(Ledger(path), 2)
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert Ledger(path).rounds_paid() == 2


def test_every_way_to_a_ledger_spends_from_one_file(path):
    pay(Ledger(path))
    (link := path.with_name("link")).symlink_to(path)
    pay(Ledger(link))
    assert Ledger(path).rounds_paid() == 2
    path.with_name("twin").hardlink_to(path)
    with pytest.raises(InputError, match="hard link"):
        pay(Ledger(path))


def test_two_jobs_never_get_more_rounds_than_were_paid_for(path):
    def job(_):
        try:
            pay(Ledger(path))
        except BudgetSpent:
            return 0
        return 1

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(job, range(12))) == Ledger(path).rounds_paid() == 4


def in_child(work):
    """Return whether the work finished in a process of its own."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_line_loses_no_round_and_damages_nothing(path):
    ledger = Ledger(path)

    def killed_at(line):
        lines = iter(range(line, -1, -1))

        def trace(frame, event, argument):
            if frame.f_code.co_name not in ("pay", "write_ledger"):
                return None
            if not next(lines):
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        sys.settrace(trace)
        ledger.pay(cost(rounds=None), {}, {})

    counts = [0]
    while not in_child(lambda: killed_at(len(counts))):
        counts.append(Ledger(path).rounds_paid())
    assert set(np.diff(counts)) == {0, 1}
    assert Ledger(path).rounds_paid() == counts[-1] + 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_disk_that_fills_during_the_write_refuses_the_round(path):
    ledger = Ledger(path)
    pay(ledger)
    whole = path.read_bytes()

    def on_full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole), len(whole)))
        with pytest.raises(InputError, match="cannot be written"):
            ledger.pay(cost(), {}, {})

    assert in_child(on_full_disk)
    assert path.read_bytes() == whole


def test_a_write_that_does_not_reach_the_disk_refuses_the_round(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ledger = Ledger(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space"):
        pay(ledger)


def test_the_stored_sample_of_version_1_opens(capsys):
    show_ledger(SAMPLE)
    shown = capsys.readouterr().out
    assert "site 'north' holds 2 rounds" in shown
    exact = dp_accounting.get_epsilon_gaussian(16 / math.sqrt(10), DELTA)
    assert f"Spent: ε = {math.ceil(exact * 1000) / 1000} at δ = 1e-05" in shown
