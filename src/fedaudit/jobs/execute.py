"""Running one job, in the same way in every process, and sending it to another process.

Pickles pass only between a runner and its own workers, and never through a file.
"""

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import cloudpickle
import torch
from threadpoolctl import threadpool_limits

from fedaudit.data.dataset import Dataset
from fedaudit.jobs.cache import OutputStore
from fedaudit.jobs.checkpoint import keeping_progress
from fedaudit.jobs.job import Job, Output
from fedaudit.jobs.process import ONE_THREAD, environment
from fedaudit.models.factory import ModelFactory
from fedaudit.support.memory import reporting_memory
from fedaudit.support.usercode import UserCode, blaming_user_code

Shared = dict[int, Dataset | ModelFactory | UserCode]
"""The large objects that many jobs have in common, by their ids. Each is sent to a worker once."""


def execute(job: Job, inputs: Sequence[Output], device: str) -> Output:
    with guarded(device):
        return job.run(inputs, device)


def execute_and_store(job: Job, store: OutputStore, device: str) -> None:
    inputs = [store.read(need.key) for need in job.needs()]
    with keeping_progress(store, job.key):
        store.write(job.key, execute(job, inputs, device))


def serialise(job: Job) -> tuple[bytes, Shared]:
    """Return the job as a pickle, and the shared objects that were left out of it."""
    shared: Shared = {}

    # cloudpickle carries the classes of a script or a notebook, which no worker can import.
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Dataset | ModelFactory | UserCode):
                return None
            shared[id(value)] = value
            return id(value)

    content = io.BytesIO()
    Pickler(content).dump(job)
    return content.getvalue(), shared


def deserialise(content: bytes, shared: Mapping[int, object]) -> Job:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, identity: int) -> object:
            return shared[identity]

    job: Job = Unpickler(io.BytesIO(content)).load()
    return job


def unsent(shared: Shared, sent: Shared) -> Shared:
    """Return the objects that are not in `sent`, and add them, which keeps their ids unique."""
    new = {identity: value for identity, value in shared.items() if identity not in sent}
    sent.update(new)
    return new


@contextmanager
def guarded(device: str) -> Iterator[None]:
    """Work on this device, with failures that are not bugs turned into messages."""
    with reporting_memory("A job"), blaming_user_code(), _on_device(device):
        yield


@contextmanager
def _on_device(device: str) -> Iterator[None]:
    """Select the device, and hold cuDNN to a fixed order of sums and to full float32."""
    if device == "cpu":
        yield
        return
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with torch.cuda.device(device), exact:
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Run the block on one thread, since a sum depends on how it is split among threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        # The variables are for the libraries that a job is the first to import.
        with environment(ONE_THREAD), threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)
