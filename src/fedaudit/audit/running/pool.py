"""Worker processes on this machine.

They are new interpreters that import fedaudit alone. `multiprocessing` would either fork, which
PyTorch's threads and CUDA do not survive, or run the user's script again in every worker.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from fedaudit.audit.job import Job
from fedaudit.audit.running.execute import ONE_THREAD
from fedaudit.audit.running.failure import LESS_MEMORY, RunError
from fedaudit.audit.running.outputs import Shelf
from fedaudit.audit.running.parcel import Packer
from fedaudit.audit.running.worker import Order

# Ctrl-C is the runner's to handle. What a job prints must not land in the pipe of replies.
_BOOT = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
orders, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = sys.argv[1:]
from fedaudit.audit.running.worker import serve
serve(orders, replies)
"""

_Replies = queue.SimpleQueue[tuple["_Worker", Exception | None]]


class Pool:
    """One worker for each of `devices`, started when a job first has to wait for it."""

    def __init__(self, shelf: Shelf, devices: Sequence[str]) -> None:
        self._shelf = shelf
        self._devices = devices
        self._packer = Packer()
        self._workers: list[_Worker] = []
        self._busy: dict[_Worker, Job] = {}
        self._replies: _Replies = queue.SimpleQueue()

    def has_room(self) -> bool:
        return len(self._busy) < len(self._devices)

    def submit(self, job: Job) -> None:
        parcel = self._packer.pack(job)
        worker = self._idle_worker()
        bulk = {label: self._packer.bulk[label] for label in set(parcel.labels) - worker.labels}
        self._busy[worker] = job
        worker.send(Order(parcel, bulk, self._shelf, worker.device))

    def next_finished(self) -> Job:
        while True:
            # An endless wait would not hear Ctrl-C on Windows.
            with suppress(queue.Empty):
                worker, error = self._replies.get(timeout=0.5)
                break
        if error:
            raise error
        return self._busy.pop(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.join()

    def _idle_worker(self) -> "_Worker":
        for worker in self._workers:
            if worker not in self._busy:
                return worker
        self._workers.append(_Worker(self._devices[len(self._workers)], self._replies))
        return self._workers[-1]


class _Worker:
    def __init__(self, device: str, replies: _Replies) -> None:
        self.device = device
        self.labels: set[int] = set()
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | ONE_THREAD,
            )
        except OSError as error:
            raise RunError(f"A worker could not start: {error}", "Use fewer --workers") from None
        self._orders: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._converse, args=(replies,), daemon=True)
        self._thread.start()

    def send(self, order: Order) -> None:
        self.labels.update(order.bulk)
        self._orders.put(pickle.dumps(order, pickle.HIGHEST_PROTOCOL))

    def join(self) -> None:
        self._orders.put(None)
        self.process.wait()
        self._thread.join(timeout=1)  # A process that the job forked may hold the pipe open.

    def _converse(self, replies: _Replies) -> None:
        orders, answers = self.process.stdin, self.process.stdout
        assert orders
        assert answers
        try:
            with answers, orders:
                while (order := self._orders.get()) is not None:
                    pickle.dump(order, orders)
                    orders.flush()
                    replies.put((self, pickle.load(answers)))
        except (OSError, EOFError, pickle.UnpicklingError):
            replies.put((self, _death(self.process.wait())))
        except Exception as error:  # Such as an exception of a class that only the worker has.
            replies.put((self, error))


def _death(status: int) -> RunError:
    if sys.platform != "win32" and status == -signal.SIGKILL:
        return RunError("A worker was killed, most likely because memory ran out", LESS_MEMORY)
    how = f"on signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"({status})"
    remedy = "See what it printed above, or run with --workers 1"
    return RunError(f"A worker ended in the middle of a job {how}", remedy)
