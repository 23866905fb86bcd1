"""What a run will take on this machine, for `fedaudit check`."""

import heapq
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fedaudit.jobs.backlog import Backlog, unfinished
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.devices import check_workers, local_devices
from fedaudit.jobs.execute import guarded, one_thread
from fedaudit.jobs.job import Effort, Job
from fedaudit.jobs.keys import content_key
from fedaudit.jobs.machine import usable_cores, usable_memory
from fedaudit.jobs.outputs import Shelf
from fedaudit.jobs.sizing import (
    PROCESS_BYTES,
    bytes_for,
    default_workers,
    rough_seconds,
    shape_of,
)
from fedaudit.jobs.trial import Rates, time_recipe
from fedaudit.questions.recipe import Recipe

_TRIAL_SECONDS = 1.0
_LEAST_TRIAL_SECONDS = 0.05
_PATIENCE_SECONDS = 10.0
_MAIN_SECONDS = 4.0
"""Starting, reading the data, the statistics and the report."""
_WORKER_START_SECONDS = 2.0
_JOB_SECONDS = 0.01


@dataclass(frozen=True)
class Forecast:
    jobs: int
    cached: int
    """Those of the jobs whose outputs will come from the cache."""
    workers: int
    seconds: float
    """The whole command, by the clock."""
    bytes_per_worker: int
    warnings: tuple[str, ...] = ()


def estimate(
    jobs: Iterable[Job], cache: Cache, workers: int | None = None, device: str = "cpu"
) -> Forecast:
    check_workers(workers)
    devices = local_devices(device)
    pending, cached = unfinished(jobs, Shelf(cache.jobs_folder).holds)
    efforts = {job: job.effort() for job in pending}
    workers = min(workers or default_workers(efforts.values(), devices), max(1, len(pending)))
    if not pending:
        return Forecast(cached, cached, workers, _MAIN_SECONDS, PROCESS_BYTES)
    recipes = dict.fromkeys(effort.recipe for effort in efforts.values())
    memory = max(map(bytes_for, recipes))
    warnings = _memory_warnings(memory, workers)
    with one_thread(), guarded(devices[0]):
        rates = _rates(recipes, devices[0])
    costs = {job: _seconds(effort, rates[effort.recipe]) for job, effort in efforts.items()}
    at_once = min(workers, usable_cores() if device == "cpu" else len(devices))
    seconds = _MAIN_SECONDS + _WORKER_START_SECONDS * (workers > 1) + _makespan(costs, at_once)
    return Forecast(len(pending) + cached, cached, workers, seconds, memory, warnings)


def _rates(recipes: Iterable[Recipe], device: str) -> dict[Recipe, Rates]:
    """Equal recipes share a trial. Once the trials drag on, so do those that are alike."""
    keys = {recipe: content_key(recipe) for recipe in recipes}
    distinct = {key: recipe for recipe, key in keys.items()}
    budget = max(_LEAST_TRIAL_SECONDS, _TRIAL_SECONDS / (1 + len(distinct)) / 2)
    deadline = time.perf_counter() + _PATIENCE_SECONDS
    rates: dict[str, Rates] = {}
    timed: dict[object, str] = {}
    for key, recipe in distinct.items():
        kind = shape_of(recipe.model), recipe.federation.precision, *map(type, recipe.defenses)
        if kind in timed and time.perf_counter() > deadline:
            known = rates[timed[kind]]
            ratio = _rough_federation(recipe) / _rough_federation(distinct[timed[kind]])
            rates[key] = Rates(ratio * known.federation_seconds, known.query_seconds)
        else:
            rates[key], timed[kind] = time_recipe(recipe, device, budget), key
    return {recipe: rates[key] for recipe, key in keys.items()}


def _rough_federation(recipe: Recipe) -> float:
    return rough_seconds(Effort(recipe, federations=1))


def _seconds(effort: Effort, rates: Rates) -> float:
    training = effort.federations * rates.federation_seconds
    return _JOB_SECONDS + training + effort.queries * rates.query_seconds + effort.seconds


def _makespan(costs: Mapping[Job, float], workers: int) -> float:
    """When the last job ends, in the order in which a runner would hand them out."""
    backlog, now = Backlog(costs, dict.fromkeys(costs)), 0.0
    running: list[tuple[float, str, Job]] = []
    while backlog:
        while backlog.has_ready and len(running) < workers:
            job = backlog.take()
            heapq.heappush(running, (now + costs[job], job.key, job))
        now, _, job = heapq.heappop(running)
        backlog.finish(job)
    return now


def _memory_warnings(each: int, workers: int) -> tuple[str, ...]:
    free = usable_memory()
    if each * workers <= free:
        return ()
    remedy = "fewer --workers" if each <= free else "a smaller model, batch or client_fraction"
    return (
        f"The run may need {each * workers / 2**30:.1f} GiB of memory, "
        f"and {free / 2**30:.1f} GiB is free. Use {remedy}.",
    )
