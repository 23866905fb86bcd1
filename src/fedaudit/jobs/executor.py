"""Where jobs run: the protocol, and the simplest place, this process."""

from typing import Protocol

from fedaudit.jobs.execute import execute_on_shelf, one_thread
from fedaudit.jobs.job import Job
from fedaudit.jobs.outputs import Shelf


class Executor(Protocol):
    def has_room(self) -> bool: ...

    def submit(self, job: Job) -> None:
        """Start a job whose needs are on the shelf."""

    def next_finished(self) -> Job:
        """Wait until a submitted job's output is on the shelf, or raise what stopped it."""

    def close(self) -> None:
        """Stop at once, and leave nothing running."""


class InProcess:
    def __init__(self, shelf: Shelf, device: str) -> None:
        self._shelf = shelf
        self._device = device
        self._submitted: list[Job] = []

    def has_room(self) -> bool:
        return not self._submitted

    def submit(self, job: Job) -> None:
        self._submitted.append(job)

    def next_finished(self) -> Job:
        job = self._submitted.pop()
        with one_thread():
            execute_on_shelf(job, self._shelf, self._device)
        return job

    def close(self) -> None:
        self._submitted.clear()
