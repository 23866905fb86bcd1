"""Running an audit's jobs, each at most once, wherever the user asked for them to run."""

from collections.abc import Iterable
from itertools import cycle, islice
from typing import Self

from fedaudit.audit.job import Job, Outputs
from fedaudit.audit.running.backlog import Backlog, unfinished
from fedaudit.audit.running.cache import Cache
from fedaudit.audit.running.devices import local_devices
from fedaudit.audit.running.executor import Executor, InProcess
from fedaudit.audit.running.machine import usable_cores
from fedaudit.audit.running.outputs import Shelf, StoredOutputs
from fedaudit.audit.running.pool import Pool
from fedaudit.audit.running.progress import Progress, Silent
from fedaudit.errors import InputError


class Runner:
    """Workers start when there is work for them, and live until the `with` block ends."""

    def __init__(
        self,
        cache: Cache,
        workers: int | None = None,
        device: str = "cpu",
        ray: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        if workers is not None and workers < 1:
            raise InputError.at("--workers", f"{workers} is too few", "Give 1 or more")
        self._shelf = Shelf(cache.jobs_folder)
        self._workers = workers
        self._devices = local_devices(device)
        self._progress = progress or Silent()
        self._executor: Executor | None = None

    def __enter__(self) -> Self:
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
                self._work_through(pending)
        except BaseException:
            self._stop()
            raise
        finally:
            self._progress.end()
        return StoredOutputs(self._shelf, wanted)

    def _work_through(self, pending: list[Job]) -> None:
        costs = dict.fromkeys(pending, 1.0)
        total = sum(costs.values())
        executor = self._executor = self._executor or self._start()
        backlog = Backlog(costs)
        while backlog:
            while backlog.has_ready and executor.has_room():
                executor.submit(backlog.take())
            job = executor.next_finished()
            backlog.finish(job)
            self._progress.advance(costs[job] / total)

    def _start(self) -> Executor:
        workers = self._workers or usable_cores()
        if workers == 1:
            return InProcess(self._shelf, self._devices[0])
        return Pool(self._shelf, list(islice(cycle(self._devices), workers)))

    def _stop(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.close()
