"""An existing Ray cluster, reached through a driver in a process of its own.

Ray's driver takes over signals, cannot be told to give up connecting, and ends its process when the
cluster goes. So it lives in a child, which also leaves a user's own Ray session alone.
"""

import importlib.util
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fedaudit.jobs.cache import OutputStore
from fedaudit.jobs.execute import Shared, serialise, unsent
from fedaudit.jobs.job import Job
from fedaudit.jobs.keys import code_digest
from fedaudit.jobs.machine import worker_bytes
from fedaudit.jobs.process import WorkerDiedError, WorkerProcess, result_of
from fedaudit.support.errors import InputError, RunError, missing_extra

CONNECT_SECONDS = 20.0
_PORT_SECONDS = 5.0
_CLIENT_PORT = 10001
_DRIVER = f"{__package__}.ray_driver"
_DRIVER_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the whole working folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_FORMS = "Give HOST:PORT or auto on a node of the cluster, or ray://HOST:10001 from outside it"
_CHECK = f"Check that the cluster is up (ray status), and the address. {_FORMS}"


@dataclass(frozen=True)
class Address:
    text: str
    endpoint: tuple[str, int] | None
    """None for `auto`, the cluster that this machine is a node of."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read the address of an existing cluster. Given `local`, Ray would start a new one."""
        if importlib.util.find_spec("ray") is None:
            raise missing_extra("--ray", "running on a cluster", "ray")
        if text == "auto":
            return cls(text, None)
        try:
            url = urlsplit(text if "://" in text else f"//{text}")
            port = url.port or (_CLIENT_PORT if url.scheme == "ray" else None)
            if url.scheme in ("", "ray") and url.hostname and port and not url.path:
                return cls(text, (url.hostname, port))
        except ValueError:
            pass
        raise InputError.at("--ray", f"'{text}' is not the address of a Ray cluster", _FORMS)

    def refusal(self, why: str) -> InputError:
        return InputError.at("--ray", f"no Ray cluster answers at {self.text}: {why}", _CHECK)


def uses_gpus(device: str) -> bool:
    if device not in ("cpu", "cuda"):
        cause = f"'{device}' cannot be used with --ray, which gives each job its device"
        raise InputError.at("--device", cause, "Use cpu or cuda")
    return device == "cuda"


class Cluster:
    def __init__(
        self, store: OutputStore, address: Address, workers: int | None, gpus: bool
    ) -> None:
        deadline = time.monotonic() + CONNECT_SECONDS
        _check_port(address)
        self._sent: Shared = {}
        self._running: dict[str, Job] = {}
        self._driver = WorkerProcess(_DRIVER, _DRIVER_VARIABLES)
        try:
            call = self._driver.call("connect", address.text, store, code_digest(), workers, gpus)
            self._room: int = result_of(call, max(0.1, deadline - time.monotonic()))
        except BaseException as error:
            self._driver.kill()
            if isinstance(error, TimeoutError):
                raise address.refusal(f"Ray did not connect in {CONNECT_SECONDS:.0f} s") from None
            if isinstance(error, ConnectionError | RunError):
                raise address.refusal(error.args[0]) from None
            raise

    def has_room(self) -> bool:
        return len(self._running) < self._room

    def submit(self, job: Job) -> None:
        content, shared = serialise(job)
        needs, memory = [need.key for need in job.needs()], worker_bytes([job.effort()])
        self._ask(
            "submit", job.key, content, list(shared), unsent(shared, self._sent), needs, memory
        )
        self._running[job.key] = job

    def next_finished(self) -> Job:
        key = None
        while key is None:
            key, self._room = self._ask("poll")
        return self._running.pop(key)

    def close(self) -> None:
        """Disconnect, so that Ray ends this driver's tasks at once, and then kill the driver."""
        try:
            with suppress(TimeoutError, RunError):
                result_of(self._driver.call("disconnect"), timeout=2)
        finally:
            self._driver.kill()

    def _ask(self, function: str, *arguments: object) -> Any:
        try:
            return result_of(self._driver.call(function, *arguments))
        except WorkerDiedError:
            cause = "The connection to the Ray cluster was lost"
            raise RunError(cause, "Check that the cluster is up (ray status)") from None


def _check_port(address: Address) -> None:
    """Refuse a closed port, which Ray would go on trying for minutes."""
    if address.endpoint:
        try:
            socket.create_connection(address.endpoint, _PORT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise address.refusal(getattr(error, "strerror", None) or str(error)) from None
