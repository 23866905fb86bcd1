"""Running one job, in the same way in every process."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from fedaudit.jobs.failure import LESS_MEMORY, RunError
from fedaudit.jobs.job import Job, Output
from fedaudit.jobs.outputs import Shelf
from fedaudit.support.usercode import blaming_user_code

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


def execute(job: Job, inputs: Sequence[Output], device: str) -> Output:
    with guarded(device):
        return job.run(inputs, device)


def execute_on_shelf(job: Job, shelf: Shelf, device: str) -> None:
    inputs = [shelf.read(need.key) for need in job.needs()]
    shelf.write(job.key, execute(job, inputs, device))


@contextmanager
def guarded(device: str) -> Iterator[None]:
    """Work on this device, with failures that are not bugs turned into messages."""
    with blaming_user_code(), reporting_memory(), _on_device(device):
        yield


@contextmanager
def _on_device(device: str) -> Iterator[None]:
    """Left alone, cuDNN may pick kernels that sum in any order, and rounds products to 10 bits."""
    if device == "cpu":
        yield
        return
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with torch.cuda.device(device), exact:
        yield


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunError("A job ran out of the device's memory", LESS_MEMORY) from None
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no type of its own for a failed allocation on the CPU.
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise RunError("A job ran out of memory", LESS_MEMORY) from None


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums depend on how they are split among threads, so every job runs on one."""
    threads = torch.get_num_threads()
    variables = {name: os.environ.get(name) for name in ONE_THREAD}
    os.environ.update(ONE_THREAD)  # For the libraries that a job is the first to import.
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)
        for name, value in variables.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
