"""The Ray driver, whose functions `Cluster` calls, and the task that it sends to the nodes.

PyTorch is imported late, so that it does not count against the time to connect.
"""

import logging
import math
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import ray

from fedaudit.jobs.cache import OutputStore
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError, RunError
from fedaudit.support.memory import LESS_MEMORY

RETRIES = 3
_POLL_SECONDS = 0.2
_RECOUNT_SECONDS = 5.0
_INSTALL = "Install the same fedaudit, PyTorch and NumPy on every node as on this machine"

_session: "_Session"


def connect(address: str, store: OutputStore, digest: str, workers: int | None, gpus: bool) -> int:
    """Join the cluster, and say how many jobs may be under way."""
    global _session
    warnings.simplefilter("ignore", FutureWarning)  # Ray's tips are for those who call it.
    sys.argv[:] = [""]
    try:
        # Ray names the script's folder and the working one to the cluster, and a hook of the
        # user's may upload the working one. So it is an empty one.
        with TemporaryDirectory(ignore_cleanup_errors=True) as empty, chdir(empty):
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise ConnectionError(" ".join(str(error).split())) from None
    with _explaining_failure():
        _session = _Session(store, digest, workers, gpus)
        return _session.room()


def submit(
    key: str, content: bytes, ids: list[int], new: dict[int, Any], needs: list[str], memory: int
) -> None:
    """Start a serialised job. `ids` are its shared objects, of which `new` were not sent before."""
    from fedaudit.data.dataset import Dataset

    with _explaining_failure():
        # Ray copies an object to a node once, and that node's workers map the one copy.
        for identity, value in new.items():
            whole = value.in_memory() if isinstance(value, Dataset) else value
            _session.shared[identity] = ray.put(whole)
        inputs = [dict(_session.store.read(need)) for need in needs]
        shared = [_session.shared[identity] for identity in ids]
        task = _session.task.options(**_session.demand(memory))
        # As plain values, which a node can open whatever it has installed.
        reference = task.remote(_session.digest, _session.device, content, inputs, ids, *shared)
        _session.running[reference] = key


def poll() -> tuple[str | None, int]:
    """Return the key of a job that has just been stored, if any, and the room for jobs."""
    with _explaining_failure():
        finished, _ = ray.wait(list(_session.running), timeout=_POLL_SECONDS)
        room = _session.room()
        if not finished:
            return None, room
        outcome = ray.get(finished[0])
    if isinstance(outcome, Exception):
        raise outcome
    if isinstance(outcome, str):
        raise InputError.at("--ray", f"a node {outcome}", _INSTALL)
    key = _session.running.pop(finished[0])
    _session.store.write(key, outcome)
    return key, room


def disconnect() -> None:
    ray.shutdown()


def run_on_node(
    digest: str,
    device: str,
    content: bytes,
    inputs: Sequence[Mapping[str, Array]],
    ids: list[int],
    *shared: object,
) -> dict[str, Array] | Exception | str:
    """Return the job's output, or what it raised, or why it must not run on this node."""
    from fedaudit.jobs.execute import deserialise, execute, one_thread
    from fedaudit.jobs.keys import code_digest

    if digest != code_digest():
        return "has another version of fedaudit, PyTorch or NumPy, which could give other figures"
    try:
        job = deserialise(content, dict(zip(ids, shared, strict=True)))
        # Ray's arrays are read-only, and a job's inputs are its own everywhere else.
        own = [{name: array.copy() for name, array in output.items()} for output in inputs]
        with one_thread():
            return dict(execute(job, own, device))
    except (InputError, RunError) as error:
        return error
    except Exception:
        return RuntimeError(f"On a node:\n{traceback.format_exc()}")


class _Session:
    def __init__(self, store: OutputStore, digest: str, workers: int | None, gpus: bool) -> None:
        # Local, so that it travels as code, and a node without fedaudit can say so.
        def fedaudit_job(*arguments: Any) -> Any:
            try:
                from fedaudit.jobs.ray_driver import run_on_node
            except ImportError as error:
                return f"cannot import fedaudit: {error}"
            return run_on_node(*arguments)

        self.task: Any = ray.remote(max_retries=RETRIES)(fedaudit_job)
        self.store, self.digest, self._workers = store, digest, workers
        self.device, self._resource = ("cuda:0", "GPU") if gpus else ("cpu", "CPU")
        self.shared: dict[int, Any] = {}
        self.running: dict[Any, str] = {}
        self._count_slots()
        if not self._slots:
            remedy = f"Start a node that has a {self._resource}, or change --device"
            raise InputError.at("--ray", f"the cluster has no {self._resource}", remedy)

    def room(self) -> int:
        """Return how many jobs may be under way: twice the slots, so that no core waits."""
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._count_slots()
        return self._workers or max(1, 2 * self._slots)

    def demand(self, memory: int) -> dict[str, float]:
        """Return what to reserve for a job, but never more than some node can give."""
        demand: dict[str, float] = {"num_cpus": 1, "memory": min(memory, self._most_memory)}
        if self._resource == "GPU":
            sharing = math.ceil((self._workers or 1) / max(1, self._slots))
            demand["num_gpus"] = math.floor(1000 / sharing) / 1000
        return demand

    def _count_slots(self) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        usable = [node for node in nodes if node.get("CPU") and node.get(self._resource)]
        self._slots = int(sum(node[self._resource] for node in usable))
        self._most_memory = int(max((node.get("memory", 0) for node in usable), default=0))
        self._counted_at = time.monotonic()


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise _explained(error) from None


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
