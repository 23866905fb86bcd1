"""The estimate's arithmetic, on a clock that only counted work moves."""

import time
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fedaudit.federation import simulator
from fedaudit.federation.defense import Defense
from fedaudit.federation.network import Network
from fedaudit.jobs import forecast as estimating
from fedaudit.jobs.forecast import estimate
from fedaudit.jobs.job import Effort
from fedaudit.jobs.runner import Runner
from fedaudit.sources import cost
from tests.jobs.jobs import Join, Train, Where, audit_of, recipe_in

CLIENT, RECORD, QUERY = 1e-3, 1e-4, 1e-6


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def train(network, training, tasks):
        for task in tasks:
            if training.procedure:
                training.procedure(clock, task)
            else:
                clock.now += CLIENT + training.epochs * len(task.records) * RECORD
        return torch.stack([task.start for task in tasks])

    def measure(self, measure, weights, records):
        clock.now += len(records) * QUERY

    monkeypatch.setattr(simulator, "train_clients", train)
    monkeypatch.setattr(Network, "measure", measure)
    counted = SimpleNamespace(**vars(time) | {"perf_counter": lambda: clock.now})
    for module in (cost, estimating):
        monkeypatch.setattr(module, "time", counted)
    monkeypatch.setattr(estimating, "cpu_count", lambda: 2)
    return clock


def sized(recipe, sizes, **federation):
    settings = recipe.federation.model_copy(update=federation)
    return replace(recipe, client_sizes=sizes, federation=settings)


@pytest.mark.parametrize(
    ("sizes", "fraction"),
    [((64, 64), 1.0), ((320_000, 32_000), 1.0), ((64,) * 1000, 0.5), ((8, 8, 0), 1.0)],
)
def test_a_short_trial_gives_the_time_of_a_whole_federation(recipe, clock, sizes, fraction):
    large = sized(recipe, sizes, rounds=50, local_epochs=3, client_fraction=fraction)
    rates = large.cost.timed_rates("cpu", budget=0.25)
    each_round = fraction * sum(CLIENT + 3 * size * RECORD for size in sizes if size)
    assert rates.training == pytest.approx(50 * each_round)
    assert rates.query == pytest.approx(QUERY)
    assert clock.now < 3


def test_a_defence_with_a_loop_of_its_own_is_timed_and_broken_off(recipe, clock):
    def endless(clock, task):
        while True:
            clock.now += 20 * RECORD * len(task.records.features(slice(32)))

    class Slow(Defense):
        def in_training(self, training, setup):
            return replace(training, procedure=endless)

    slow = replace(sized(recipe, (1000, 3000), rounds=10), defenses=(Slow(),))
    rates = slow.cost.timed_rates("cpu", budget=0.25)
    assert rates.training == pytest.approx(10 * 4000 * 20 * RECORD)


def test_a_sweep_of_slow_steps_is_not_timed_arm_by_arm(recipe, cache, clock):
    sizes, rounds = (20_000, 20_000), range(10, 110)
    arms = [sized(recipe, sizes, rounds=n, local_epochs=1, batch_size=20_000) for n in rounds]
    forecast = estimate([Train(arm, 0) for arm in arms], cache, workers=1)
    assert forecast.seconds == pytest.approx(sum(rounds) * sum(sizes) * RECORD, rel=0.05)
    assert clock.now < 20


@dataclass(frozen=True, eq=False)
class Hour(Join):
    number: int

    def effort(self):
        return Effort(self.recipe, seconds=3600)


def test_only_work_that_can_overlap_is_shared_among_the_cores(recipe, cache, clock):
    def hours(jobs, workers):
        return round(estimate(jobs, cache, workers).seconds / 3600, 1)

    apart = [Hour(recipe, (), number) for number in range(4)]
    assert [hours(apart, workers) for workers in (1, 2, 16)] == [4, 2, 2]
    assert hours([Hour(recipe, tuple(apart), 0)], 2) == 3


def test_cached_jobs_are_counted_and_cost_nothing(recipe, cache):
    with Runner(cache, workers=1) as runner:
        runner.run([Train(recipe, 0)])
    forecast = estimate([audit_of(recipe)], cache, workers=1)
    assert (forecast.jobs, forecast.cached, forecast.warnings) == (5, 1, ())
    assert estimate([Train(recipe, 0)], cache).seconds < forecast.seconds


def test_a_plan_too_large_for_the_memory_is_warned_of(recipe, cache, clock, monkeypatch):
    monkeypatch.setattr(estimating, "usable_memory", lambda: 900 * 2**20)
    crowded = sized(recipe, (1,) * 2000)
    forecast = estimate([Where(crowded, 0), Where(crowded, 1)], cache, workers=2)
    assert forecast.bytes_per_worker > 2 * 2000 * 4 * cost.size_of(recipe.model).trained
    assert "fewer --workers" in forecast.warnings[0]


def test_products_are_counted_as_pytorch_counts_them(tmp_path):
    model = recipe_in(tmp_path, "cnn").model
    with FlopCounterMode(display=False) as counter:
        model.build(0)(torch.zeros(1, *model.input_shape))
    assert cost.size_of(model).products == pytest.approx(counter.get_total_flops() / 2, rel=0.05)
