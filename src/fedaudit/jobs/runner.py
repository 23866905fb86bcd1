"""Running an audit's jobs, each at most once, wherever the user asked for them to run."""

import time
from collections.abc import Iterable, Mapping
from itertools import cycle, islice
from typing import Self

from fedaudit.jobs.backlog import Backlog, unfinished
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.cluster import Address, Cluster
from fedaudit.jobs.devices import check_workers, cluster_uses_gpus, local_devices
from fedaudit.jobs.executor import Executor, InProcess
from fedaudit.jobs.job import Effort, Job, Outputs
from fedaudit.jobs.outputs import Shelf, StoredOutputs
from fedaudit.jobs.pace import Pace
from fedaudit.jobs.pool import Pool
from fedaudit.jobs.progress import Progress, Silent
from fedaudit.jobs.sizing import default_workers, rough_seconds


class Runner:
    """Workers start when there is work for them, and live until the `with` block ends.

    `workers=1` runs jobs in this process. With `ray`, `workers` limits the jobs under way.
    """

    def __init__(
        self,
        cache: Cache,
        workers: int | None = None,
        device: str = "cpu",
        ray: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        check_workers(workers)
        self._workers = workers
        self._address = None if ray is None else Address.parse(ray)
        self._gpus = ray is not None and cluster_uses_gpus(device)
        self._devices = local_devices(device) if ray is None else []
        self._shelf = Shelf(cache.jobs_folder)
        self._progress = progress or Silent()
        self._executor: Executor | None = None

    def __enter__(self) -> Self:
        if self._address:
            self._start(())  # A wrong address should not wait for the data to load.
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, jobs: Iterable[Job]) -> Outputs:
        """The outputs of these jobs, read from the cache when they are asked for."""
        wanted = list(jobs)
        pending, cached = unfinished(wanted, self._shelf.holds)
        self._progress.begin(len(pending), cached)
        try:
            if pending:
                self._work_through({job: job.effort() for job in pending})
        except BaseException:
            self._stop()
            raise
        finally:
            self._progress.end()
        return StoredOutputs(self._shelf, wanted)

    def _work_through(self, efforts: Mapping[Job, Effort]) -> None:
        executor = self._executor or self._start(efforts.values())
        costs = {job: rough_seconds(effort) for job, effort in efforts.items()}
        kinds = {job: _kind(job, effort) for job, effort in efforts.items()}
        backlog, pace = Backlog(costs, kinds), Pace(costs, kinds)
        started: dict[Job, float] = {}
        while backlog:
            while backlog.has_ready and executor.has_room():
                job = backlog.take()
                started[job] = time.monotonic()
                executor.submit(job)
            job = executor.next_finished()
            backlog.finish(job)
            self._progress.advance(pace.share_after(job, time.monotonic() - started.pop(job)))

    def _start(self, efforts: Iterable[Effort]) -> Executor:
        if self._address:
            self._executor = Cluster(self._shelf, self._address, self._workers, self._gpus)
        elif self._workers == 1:
            self._executor = InProcess(self._shelf, self._devices[0])
        else:
            # Even one worker is worth a process: if memory runs out, somebody is left to say so.
            workers = self._workers or default_workers(efforts, self._devices)
            self._executor = Pool(self._shelf, list(islice(cycle(self._devices), workers)))
        return self._executor

    def _stop(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.close()


def _kind(job: Job, effort: Effort) -> tuple[object, ...]:
    """Queries that pass a defence take `seconds` besides, and so are a kind apart."""
    return type(job), bool(effort.seconds), effort.recipe.model, *map(type, effort.recipe.defenses)
