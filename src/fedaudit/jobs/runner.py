"""Running an audit's jobs, each at most once, wherever the user asked for them to run."""

import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import cycle, islice
from typing import Any, Protocol, Self

from fedaudit.jobs.cache import Cache, OutputStore
from fedaudit.jobs.cluster import Address, Cluster, uses_gpus
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.jobs.machine import check_workers, default_workers, local_devices
from fedaudit.jobs.pool import InProcess, Pool
from fedaudit.jobs.schedule import JobQueue, ProgressEstimator, unfinished
from fedaudit.support.usercode import forget_user_files


class Progress:
    """What a runner reports as it works. This base class shows nothing."""

    def begin(self, jobs: int, cached: int) -> None:
        """Note that `jobs` are about to run, and that `cached` more were found finished."""

    def advance(self, share: float) -> None:
        """Note that a job has finished, and that about this share of the work is done."""

    def end(self) -> None:
        """Close what `begin` opened, whether or not the jobs all finished."""


class Executor(Protocol):
    """A place where jobs run."""

    def has_room(self) -> bool: ...

    def submit(self, job: Job) -> None:
        """Start a job whose needs are in the cache."""

    def next_finished(self) -> Job:
        """Wait until a submitted job's output is in the cache, or raise what stopped it."""

    def close(self) -> None:
        """Stop at once, and leave nothing running."""


class Runner:
    """Runs jobs on workers, which start when needed and live until the `with` block ends.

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
        self._gpus = ray is not None and uses_gpus(device)
        self._devices = local_devices(device) if ray is None else []
        self._cache, self._store = cache, OutputStore(cache.jobs_folder)
        self._progress = progress or Progress()
        self._executor: Executor | None = None

    def __enter__(self) -> Self:
        forget_user_files()
        with ExitStack() as stack:
            stack.enter_context(self._cache.in_use())
            stack.callback(self._stop)
            if self._address:
                self._start(())  # A wrong address should not wait for the data to load.
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    def run(self, jobs: Iterable[Job]) -> Outputs:
        """Run the unfinished jobs, and return the outputs of all, which are read on demand."""
        wanted = list(jobs)
        pending, cached = unfinished(wanted, self._store.holds)
        self._progress.begin(len(pending), cached)
        try:
            if pending:
                self._work_through({job: job.effort() for job in pending})
        except BaseException:
            self._stop()
            raise
        finally:
            self._progress.end()
        return _StoredOutputs(self._store, wanted)

    def _work_through(self, efforts: Mapping[Job, Effort]) -> None:
        executor = self._executor or self._start(efforts.values())
        costs = {job: e.duration(e.workload.cost.rough_rates) for job, e in efforts.items()}
        kinds = {job: _kind(job, effort) for job, effort in efforts.items()}
        queue, estimator = JobQueue(costs, kinds), ProgressEstimator(costs, kinds)
        started: dict[Job, float] = {}
        while queue:
            while queue.has_ready and executor.has_room():
                job = queue.take()
                started[job] = time.monotonic()
                executor.submit(job)
            job = executor.next_finished()
            queue.finish(job)
            self._progress.advance(estimator.share_after(job, time.monotonic() - started.pop(job)))

    def _start(self, efforts: Iterable[Effort]) -> Executor:
        if self._address:
            self._executor = Cluster(self._store, self._address, self._workers, self._gpus)
        elif self._workers == 1:
            self._executor = InProcess(self._store, self._devices[0])
        else:
            # Even one worker is worth a process: if memory runs out, somebody is left to say so.
            workers = self._workers or default_workers(efforts, self._devices)
            self._executor = Pool(self._store, list(islice(cycle(self._devices), workers)))
        return self._executor

    def _stop(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.close()


class _StoredOutputs(Mapping[Job, Output]):
    """The jobs' outputs, read on demand so that an audit's memory does not grow with its jobs."""

    def __init__(self, store: OutputStore, jobs: Iterable[Job]) -> None:
        self._store = store
        self._jobs = dict.fromkeys(jobs)

    def __getitem__(self, job: Job) -> Output:
        if job not in self._jobs:
            raise KeyError(f"This {type(job).__name__} was not among the jobs that were run")
        return self._store.read(job.key)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs)

    def __len__(self) -> int:
        return len(self._jobs)


def _kind(job: Job, effort: Effort) -> Hashable:
    """Return a value that is equal for jobs whose rough costs err by about the same factor."""
    return type(job), bool(effort.seconds), effort.workload.cost.kind
