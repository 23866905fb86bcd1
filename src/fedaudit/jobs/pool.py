"""Worker processes on this machine."""

import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedaudit.jobs import worker
from fedaudit.jobs.child import Child, Ended, Inbox
from fedaudit.jobs.execute import ONE_THREAD
from fedaudit.jobs.failure import LESS_MEMORY, RunError
from fedaudit.jobs.job import Job
from fedaudit.jobs.outputs import Shelf
from fedaudit.jobs.parcel import Packer


@dataclass
class _Seat:
    device: str
    labels: set[int] = field(default_factory=set)
    """The data sets and models that its worker has."""


class Pool:
    """One worker for each of `devices`, started when a job would otherwise wait."""

    def __init__(self, shelf: Shelf, devices: Sequence[str]) -> None:
        self._shelf = shelf
        self._devices = devices
        self._packer = Packer()
        self._inbox = Inbox()
        self._pairs: dict[Child, _Seat] = {}
        self._busy: dict[Child, Job] = {}

    def has_room(self) -> bool:
        return len(self._busy) < len(self._devices)

    def submit(self, job: Job) -> None:
        parcel = self._packer.pack(job)
        child = self._idle_worker()
        pair = self._pairs[child]
        bulk = {label: self._packer.bulk[label] for label in set(parcel.labels) - pair.labels}
        pair.labels.update(bulk)
        self._busy[child] = job
        child.send(worker.Order(parcel, bulk, self._shelf, pair.device))

    def next_finished(self) -> Job:
        child, message = self._inbox.get()
        if not isinstance(message, Ended):
            return self._busy.pop(child)
        if sys.platform != "win32" and message.status == -signal.SIGKILL:
            raise RunError("A worker was killed, most likely because memory ran out", LESS_MEMORY)
        remedy = "See what it printed above; --workers 1 runs the jobs in this process"
        raise RunError(f"A worker crashed ({message})", remedy)

    def close(self) -> None:
        for child in self._pairs:
            child.kill()
        for child in self._pairs:
            child.join()

    def _idle_worker(self) -> Child:
        for child in self._pairs:
            if child not in self._busy:
                return child
        child = Child(worker.__name__, ONE_THREAD, self._inbox)
        self._pairs[child] = _Seat(self._devices[len(self._pairs)])
        return child
