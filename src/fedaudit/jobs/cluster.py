"""An existing Ray cluster, reached through a gateway process.

Ray's driver takes over signals, cannot be told to give up connecting, and ends its process when the
cluster goes. So it lives in a child, which also leaves a user's own Ray session alone.
"""

import importlib.util
import queue
import socket
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from fedaudit.jobs.child import Child, Ended, Inbox
from fedaudit.jobs.execute import ONE_THREAD
from fedaudit.jobs.failure import RunError
from fedaudit.jobs.job import Job
from fedaudit.jobs.keys import code_digest
from fedaudit.jobs.messages import Connect, Done, Task
from fedaudit.jobs.outputs import Shelf
from fedaudit.jobs.parcel import Packer
from fedaudit.jobs.sizing import bytes_for
from fedaudit.support.errors import InputError, missing_extra

CONNECT_SECONDS = 20.0
_KNOCK_SECONDS = 5.0
_CLIENT_PORT = 10001
_GATEWAY = f"{__package__}.gateway"
_NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0"}
_FORMS = "Give HOST:PORT or auto on a node of the cluster, or ray://HOST:10001 from outside it"
_CHECK = f"Check that the cluster is up (ray status), and the address. {_FORMS}"


@dataclass(frozen=True)
class Address:
    text: str
    endpoint: tuple[str, int] | None
    """None for `auto`, the cluster that this machine is a node of."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Only what names an existing cluster: given `local` or nothing, Ray would start one."""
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


class Cluster:
    def __init__(self, shelf: Shelf, address: Address, workers: int | None, gpus: bool) -> None:
        deadline = time.monotonic() + CONNECT_SECONDS
        _knock(address)
        self._packer = Packer()
        self._labels: set[int] = set()
        self._running: dict[str, Job] = {}
        self._inbox = Inbox()
        self._gateway = Child(_GATEWAY, ONE_THREAD | _NO_TELEMETRY, self._inbox)
        try:
            self._gateway.send(Connect(address.text, shelf.folder, code_digest(), workers, gpus))
            self._room = self._await_connection(address, deadline)
        except BaseException:
            self._gateway.kill()
            self._gateway.join()
            raise

    def has_room(self) -> bool:
        return len(self._running) < self._room

    def submit(self, job: Job) -> None:
        parcel = self._packer.pack(job)
        bulk = {label: self._packer.bulk[label] for label in set(parcel.labels) - self._labels}
        self._labels.update(bulk)
        self._running[job.key] = job
        needs = [need.key for need in job.needs()]
        self._gateway.send(Task(job.key, parcel, bulk, needs, bytes_for(job.effort().recipe)))

    def next_finished(self) -> Job:
        _, message = self._inbox.get()
        if not isinstance(message, Done):
            cause = f"The connection to the Ray cluster was lost ({message})"
            raise RunError(cause, "Check that the cluster is up (ray status)")
        self._room = message.room
        return self._running.pop(message.key)

    def close(self) -> None:
        """Ray ends a driver's tasks when it goes: at once, if it says that it is going."""
        self._gateway.send(None)
        try:
            self._gateway.join(timeout=2)
        finally:
            self._gateway.kill()
            self._gateway.join()

    def _await_connection(self, address: Address, deadline: float) -> int:
        try:
            _, room = self._inbox.get(timeout=max(0.1, deadline - time.monotonic()))
        except queue.Empty:
            raise address.refusal(f"Ray did not connect in {CONNECT_SECONDS:.0f} s") from None
        except ConnectionError as error:
            raise address.refusal(str(error)) from None
        if isinstance(room, Ended):
            raise address.refusal(f"Ray ended while connecting ({room})")
        return int(room)


def _knock(address: Address) -> None:
    """Ray would go on trying a closed port for minutes."""
    if address.endpoint:
        try:
            socket.create_connection(address.endpoint, _KNOCK_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise address.refusal(getattr(error, "strerror", None) or str(error)) from None
