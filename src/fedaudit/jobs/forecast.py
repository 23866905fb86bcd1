"""What a run will take on this machine, for `fedaudit check`."""

import heapq
import time
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from loky import cpu_count

from fedaudit.jobs.cache import Cache, OutputStore
from fedaudit.jobs.execute import guarded, one_thread
from fedaudit.jobs.job import Job, Rates, Workload
from fedaudit.jobs.keys import content_key
from fedaudit.jobs.machine import (
    check_workers,
    default_workers,
    local_devices,
    worker_bytes,
)
from fedaudit.jobs.schedule import JobQueue, unfinished
from fedaudit.support.memory import usable_memory

_TRIAL_SECONDS = 1.0
_LEAST_TRIAL_SECONDS = 0.05
_PATIENCE_SECONDS = 10.0
_MAIN_SECONDS = 6.0
"""Starting, reading the data, the statistics and the report."""
_WORKER_START_SECONDS = 2.0


@dataclass(frozen=True)
class Forecast:
    jobs: int
    cached: int
    """How many of the jobs are in the cache."""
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
    pending, cached = unfinished(jobs, OutputStore(cache.jobs_folder).holds)
    efforts = {job: job.effort() for job in pending}
    workers = min(workers or default_workers(efforts.values(), devices), max(1, len(pending)))
    memory = worker_bytes(efforts.values())
    if not pending:
        return Forecast(cached, cached, workers, _MAIN_SECONDS, memory)
    warnings = _memory_warnings(memory, workers)
    with one_thread(), guarded(devices[0]):
        rates = _rates((effort.workload for effort in efforts.values()), devices[0])
    costs = {job: effort.duration(rates[effort.workload]) for job, effort in efforts.items()}
    at_once = min(workers, cpu_count() if device == "cpu" else len(devices))
    starting = _WORKER_START_SECONDS if workers > 1 else 0.0
    seconds = _MAIN_SECONDS + starting + _makespan(costs, at_once)
    return Forecast(len(pending) + cached, cached, workers, seconds, memory, warnings)


def _rates(workloads: Iterable[Workload], device: str) -> dict[Workload, Rates]:
    """Time each distinct workload. Once the trials drag on, workloads of one kind share one."""
    keys = {workload: content_key(workload) for workload in dict.fromkeys(workloads)}
    costs = {key: workload.cost for workload, key in keys.items()}
    budget = max(_LEAST_TRIAL_SECONDS, _TRIAL_SECONDS / (1 + len(costs)) / 2)
    deadline = time.perf_counter() + _PATIENCE_SECONDS
    rates: dict[str, Rates] = {}
    timed: dict[Hashable, str] = {}
    for key, cost in costs.items():
        if (like := timed.get(cost.kind)) and time.perf_counter() > deadline:
            ratio = cost.rough_rates.training / costs[like].rough_rates.training
            rates[key] = Rates(ratio * rates[like].training, rates[like].query)
        else:
            rates[key], timed[cost.kind] = cost.timed_rates(device, budget), key
    return {workload: rates[key] for workload, key in keys.items()}


def _makespan(costs: Mapping[Job, float], workers: int) -> float:
    """Return the seconds until the last job ends, if they start in the runner's order."""
    queue, now = JobQueue(costs, dict.fromkeys(costs)), 0.0
    running: list[tuple[float, str, Job]] = []
    while queue:
        while queue.has_ready and len(running) < workers:
            job = queue.take()
            heapq.heappush(running, (now + costs[job], job.key, job))
        now, _, job = heapq.heappop(running)
        queue.finish(job)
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
