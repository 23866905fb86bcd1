"""A helper process that talks to its parent through pipes, and ends when the parent does.

It is a new interpreter that imports one module. `multiprocessing` would either fork, which
PyTorch's threads and CUDA do not survive, or run the user's script again.
"""

import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from fedaudit.jobs.failure import RunError
from fedaudit.support.errors import InputError
from fedaudit.support.startup import quick_imports

# Ctrl-C is the parent's to handle.
_BOOT = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from {__name__} import Parent
Parent().serve_with(sys.argv[1])
"""


@dataclass(frozen=True)
class Ended:
    """The last message from a child."""

    status: int

    def __str__(self) -> str:
        if self.status < 0:
            return f"signal {-self.status}, {signal.strsignal(-self.status)}"
        return f"exit status {self.status}"


class Inbox:
    """Messages from any number of children."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[tuple[Child, Any]] = queue.SimpleQueue()

    def put(self, sender: "Child", message: object) -> None:
        self._messages.put((sender, message))

    def get(self, timeout: float | None = None) -> tuple["Child", Any]:
        """The next message. One that is an exception is raised, as is `queue.Empty` in time."""
        while True:
            try:
                # An endless wait would not hear Ctrl-C on Windows.
                sender, message = self._messages.get(timeout=timeout or 0.5)
            except queue.Empty:
                if timeout:
                    raise
                continue
            if isinstance(message, Exception):
                raise message
            return sender, message


class Child:
    """Runs `module.serve(parent)`."""

    def __init__(self, module: str, variables: Mapping[str, str], inbox: Inbox) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, module, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **variables},
            )
        except OSError as error:
            raise RunError(f"A process could not start: {error}", "Use fewer --workers") from None
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, args=(self._process.stdin,), daemon=True).start()
        threading.Thread(target=self._read, args=(self._process.stdout, inbox), daemon=True).start()

    def send(self, message: object) -> None:
        """Returns at once, even while the child is still starting."""
        self._outbox.put(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def kill(self) -> None:
        self._process.kill()

    def join(self, timeout: float | None = None) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:  # The reading thread reports a child that has ended.
            while (message := self._outbox.get()) is not None:
                pickle.dump(message, pipe)
                pipe.flush()

    def _read(self, pipe: IO[bytes], inbox: Inbox) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError), pipe:
            while True:
                inbox.put(self, _opened(pickle.load(pipe)))
        self._outbox.put(None)
        inbox.put(self, Ended(self._process.wait()))


class Parent:
    """The child's end of the pipes."""

    def __init__(self) -> None:
        incoming, self._outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        # A user's code may read and print, and must not do so on the pipes.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(incoming,), daemon=True).start()

    def serve_with(self, module: str) -> None:
        try:
            with quick_imports():
                serve = importlib.import_module(module).serve
            serve(self)
        except Exception as error:
            self.send(portable(error))
        except SystemExit:
            os._exit(1)
        os._exit(0)  # An orderly exit would wait for the pipe that `_listen` is reading.

    def receive(self, timeout: float | None = None) -> Any:
        return pickle.loads(self._messages.get(timeout=timeout))

    def send(self, message: object) -> None:
        sys.stdout.flush()
        try:
            pickle.dump(pickle.dumps(message), self._outgoing)
            self._outgoing.flush()
        except OSError:
            os._exit(0)

    def _listen(self, pipe: IO[bytes]) -> None:
        try:
            while True:
                self._messages.put(pickle.load(pipe))
        finally:
            os._exit(0)  # The pipe closes when the parent ends, however it ends.


def portable(error: Exception) -> Exception:
    """The error as a type that another process can rebuild, and a bug with its traceback."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(copy, InputError | RunError) and not hasattr(copy, "__notes__"):
        copy.add_note(f"In a worker:\n{trace}")
    return copy


def _opened(message: bytes) -> object:
    try:
        return pickle.loads(message)
    except Exception as error:  # Such as an exception of a class that only the child has.
        return error
