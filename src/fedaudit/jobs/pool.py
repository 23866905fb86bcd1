"""Running jobs on this machine: in this process, or in a pool of worker processes."""

import pickle
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import cloudpickle

from fedaudit.jobs.cache import OutputStore
from fedaudit.jobs.execute import (
    Shared,
    deserialise,
    execute_and_store,
    one_thread,
    serialise,
    unsent,
)
from fedaudit.jobs.job import Job
from fedaudit.jobs.process import Call, WorkerProcess, first_finished, quick_imports, result_of
from fedaudit.support.memory import reporting_memory


class InProcess:
    def __init__(self, store: OutputStore, device: str) -> None:
        self._store = store
        self._device = device
        self._submitted: list[Job] = []

    def has_room(self) -> bool:
        return not self._submitted

    def submit(self, job: Job) -> None:
        self._submitted.append(job)

    def next_finished(self) -> Job:
        job = self._submitted.pop()
        with one_thread():
            execute_and_store(job, self._store, self._device)
        return job

    def close(self) -> None:
        self._submitted.clear()


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess
    device: str
    sent: Shared = field(default_factory=dict)


class Pool:
    """Keeps one worker for each of `devices`, started when a job would otherwise wait."""

    def __init__(self, store: OutputStore, devices: Sequence[str]) -> None:
        self._store = store
        self._devices = devices
        self._workers: list[_Worker] = []
        self._running: dict[Call, tuple[_Worker, Job]] = {}

    def has_room(self) -> bool:
        return len(self._running) < len(self._devices)

    def submit(self, job: Job) -> None:
        content, shared = serialise(job)
        worker = self._idle_worker()
        new = cloudpickle.dumps(unsent(shared, worker.sent))
        call = worker.process.call("run_in_worker", content, new, self._store, worker.device)
        self._running[call] = worker, job

    def next_finished(self) -> Job:
        result_of(call := first_finished(self._running))
        return self._running.pop(call)[1]

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()

    def _idle_worker(self) -> _Worker:
        busy = {worker for worker, _ in self._running.values()}
        if len(busy) == len(self._workers):
            self._workers.append(_Worker(WorkerProcess(__name__), self._devices[len(busy)]))
        return next(worker for worker in self._workers if worker not in busy)


_received: Shared = {}


def run_in_worker(content: bytes, new: bytes, store: OutputStore, device: str) -> None:
    """Run a job, reading its inputs from the cache and writing its output there."""
    with reporting_memory("A job"):
        with nullcontext() if _received else quick_imports():  # The first job imports its modules.
            _received.update(pickle.loads(new))
            job = deserialise(content, _received)
        execute_and_store(job, store, device)
