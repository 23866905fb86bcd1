"""A worker process that runs the functions of one module, and ends when its parent does.

It is a new interpreter, started by loky. `multiprocessing` would either fork, which PyTorch's
threads and CUDA do not survive, or run the user's script again.
"""

import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import loky
from loky.process_executor import TerminatedWorkerError

from fedaudit.support.errors import RunError
from fedaudit.support.files import TolerantStream
from fedaudit.support.memory import LESS_MEMORY

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
_WORKER_VARIABLES = ONE_THREAD | {
    # loky would take a large job for a leak and restart the worker, which then lacks its data.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
}

Call = futures.Future[Any]


class WorkerDiedError(RunError):
    """The process ended in the middle of a call."""


class WorkerProcess:
    """A process with an executor of its own, as it has one device and keeps what it was sent."""

    def __init__(self, module: str, variables: Mapping[str, str] | None = None) -> None:
        self._module = module
        self._lifeline = Pipe(duplex=False)
        with _starting():
            self._executor = loky.ProcessPoolExecutor(
                1,
                initializer=_initialise,
                initargs=(module, self._lifeline[0]),
                env={**_WORKER_VARIABLES, **(variables or {})},
            )
            self._executor.submit(int)  # loky starts the process with its first call.

    def call(self, function: str, *arguments: object) -> Call:
        """Start one of the module's functions. It is named, so that only the worker imports it."""
        with _explaining_death():
            call: Call = self._executor.submit(_call, self._module, function, *arguments)
        return call

    def kill(self) -> None:
        self._executor.shutdown(kill_workers=True)
        for end in self._lifeline:
            end.close()


def first_finished(calls: Collection[Call]) -> Call:
    # An endless wait would not hear Ctrl-C on Windows.
    while not (done := futures.wait(calls, 0.5, futures.FIRST_COMPLETED).done):
        pass
    return done.pop()


def result_of(call: Call, timeout: float | None = None) -> Any:
    """Return what the call returned, or raise what it raised or `WorkerDiedError`."""
    with _explaining_death():
        return call.result(timeout)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def quick_imports() -> Iterator[None]:
    """Hide what is imported from the garbage collector, now and at exit.

    It would go through PyTorch's many lasting objects again and again, and free nothing.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _starting() -> Iterator[None]:
    """Set the environment for a new worker, and for the helper that loky starts with it."""
    # The helper frees the semaphores of a killed run, which is no cause for a warning.
    filters = f"{os.environ.get('PYTHONWARNINGS', '')},ignore:resource_tracker"
    try:
        # A user's random.py in the working folder must not stand in for Python's.
        with environment({"PYTHONSAFEPATH": "1", "PYTHONWARNINGS": filters}):
            yield
    except OSError as error:
        raise RunError(f"A process could not start: {error}", "Use fewer --workers") from None


@contextmanager
def _explaining_death() -> Iterator[None]:
    try:
        yield
    except (TerminatedWorkerError, SystemExit):
        cause = "A worker died. Unless it printed another cause above, memory ran out"
        raise WorkerDiedError(cause, LESS_MEMORY) from None


def _initialise(module: str, lifeline: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    # What a user's code prints must not mix with the results.
    os.dup2(2, 1)
    sys.stdout = sys.stderr = TolerantStream(sys.stderr)
    with quick_imports():
        importlib.import_module(module)


def _end_with_parent(lifeline: Connection) -> None:
    with suppress(EOFError, OSError):
        lifeline.recv_bytes()  # Nothing is ever sent: the pipe closes however the parent ends.
    os._exit(0)


def _call(module: str, function: str, *arguments: object) -> object:
    return getattr(sys.modules[module], function)(*arguments)
