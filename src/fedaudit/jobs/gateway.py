"""The Ray driver. It turns jobs into tasks, and stores their outputs in this machine's cache."""

import logging
import math
import queue
import time
import warnings
from contextlib import suppress
from typing import Any

import ray

from fedaudit.jobs.child import Parent
from fedaudit.jobs.failure import LESS_MEMORY, RunError
from fedaudit.jobs.messages import Connect, Done, Task
from fedaudit.support.errors import InputError

RETRIES = 3
_POLL_SECONDS = 0.01
_SURVEY_SECONDS = 5.0
_INSTALL = "Install the same fedaudit, PyTorch and NumPy on every node as on this machine"


def serve(parent: Parent) -> None:
    connect: Connect = parent.receive()
    warnings.simplefilter("ignore", FutureWarning)  # Ray's tips are for those who call it.
    try:
        ray.init(connect.address, logging_level=logging.ERROR)
    except Exception as error:
        raise ConnectionError(" ".join(str(error).split())) from None
    try:
        capacity = _Capacity(connect)
        parent.send(capacity.room())
        _relay(parent, _Tasks(connect, capacity), capacity)
    except Exception as error:
        if isinstance(error, ConnectionError | ray.exceptions.RayError):
            raise _explained(error) from None
        raise
    ray.shutdown()


def _relay(parent: Parent, tasks: "_Tasks", capacity: "_Capacity") -> None:
    while True:
        with suppress(queue.Empty):
            while (task := parent.receive(_POLL_SECONDS)) is not None:
                tasks.submit(task)
            return
        for key in tasks.store_finished():
            parent.send(Done(key, capacity.room()))


class _Capacity:
    def __init__(self, connect: Connect) -> None:
        self._workers = connect.workers
        self._resource = "GPU" if connect.gpus else "CPU"
        self._survey()
        if not self._slots:
            remedy = f"Start a node that has a {self._resource}, or change --device"
            raise InputError.at("--ray", f"the cluster has no {self._resource}", remedy)

    def room(self) -> int:
        """Twice what can run, so that no core waits for this machine and a cluster can grow."""
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._survey()
        return self._workers or max(1, 2 * self._slots)

    def demand(self, memory: int) -> dict[str, float]:
        """What to reserve for a job. A demand that no node can meet would wait for ever."""
        demand: dict[str, float] = {"num_cpus": 1, "memory": min(memory, self._most_memory)}
        if self._resource == "GPU":
            sharing = math.ceil((self._workers or 1) / max(1, self._slots))
            demand["num_gpus"] = math.floor(1000 / sharing) / 1000
        return demand

    def _survey(self) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        usable = [node for node in nodes if node.get("CPU") and node.get(self._resource)]
        self._slots = int(sum(node[self._resource] for node in usable))
        self._most_memory = int(max((node.get("memory", 0) for node in usable), default=0))
        self._surveyed = time.monotonic()


class _Tasks:
    def __init__(self, connect: Connect, capacity: _Capacity) -> None:
        # Only now, so that importing PyTorch does not count against the time to connect.
        from fedaudit.jobs.outputs import Shelf

        self._shelf = Shelf(connect.folder)
        self._capacity = capacity
        self._terms = connect.code_digest, "cuda:0" if connect.gpus else "cpu"
        self._bulk: dict[int, Any] = {}
        self._running: dict[Any, str] = {}

        # Local, so that it travels as code, and a node without fedaudit can say so.
        def fedaudit_job(*arguments: Any) -> Any:
            try:
                from fedaudit.jobs.node import run_on_node
            except ImportError as error:
                return f"cannot import fedaudit: {error}"
            return run_on_node(*arguments)

        self._remote: Any = ray.remote(max_retries=RETRIES)(fedaudit_job)

    def submit(self, task: Task) -> None:
        from fedaudit.data.dataset import Dataset

        # Ray copies an object to a node once, and that node's workers map the one copy.
        for label, value in task.bulk.items():
            self._bulk[label] = ray.put(value.in_memory() if isinstance(value, Dataset) else value)
        inputs = [dict(self._shelf.read(key)) for key in task.needs]
        bulk = [self._bulk[label] for label in task.parcel.labels]
        remote = self._remote.options(**self._capacity.demand(task.bytes))
        # As plain values, which a node can open whatever it has installed.
        parcel = task.parcel.content, task.parcel.labels
        self._running[remote.remote(*self._terms, parcel, inputs, *bulk)] = task.key

    def store_finished(self) -> list[str]:
        if not self._running:
            return []
        finished, _ = ray.wait(list(self._running), num_returns=len(self._running), timeout=0)
        for reference in finished:
            outcome = ray.get(reference)
            if isinstance(outcome, Exception):
                raise outcome
            if isinstance(outcome, str):
                raise InputError.at("--ray", f"a node {outcome}", _INSTALL)
            self._shelf.write(self._running[reference], outcome)
        return [self._running.pop(reference) for reference in finished]


def _explained(error: Exception) -> Exception:
    errors = ray.exceptions
    if isinstance(error, errors.OutOfMemoryError | errors.ObjectStoreFullError):
        return RunError("A node of the cluster ran out of memory", LESS_MEMORY)
    if isinstance(error, errors.WorkerCrashedError | errors.NodeDiedError):
        return RunError(f"A job lost its worker {RETRIES + 1} times", "See the cluster's logs")
    last_line = str(error).strip().rpartition("\n")[2].rstrip(".")
    if isinstance(error, errors.RayTaskError):  # A job's own errors are returned, not raised.
        return InputError.at("--ray", f"a node cannot open its job: {last_line}", _INSTALL)
    return RunError(f"The Ray cluster failed: {last_line}", "Check that it is up (ray status)")
