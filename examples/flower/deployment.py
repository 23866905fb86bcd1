"""A SuperLink and a SuperNode for each site, on this machine's loopback interface."""

import json
import os
import socket
import subprocess
import sysconfig
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import psutil

APP = Path(__file__).parent / "app"
_HOST = "127.0.0.1"
_SECONDS_TO_START = 120


class Deployment:
    """`sites` holds the folder in which each site's SuperNode runs. Logs go to `folder`."""

    def __init__(self, folder: Path, sites: Mapping[str, Path]) -> None:
        self._folder, self._sites = folder.absolute(), sites
        self._processes: list[subprocess.Popen[bytes]] = []
        self.environment = os.environ | {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
            "FLWR_HOME": str(self._folder),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "OMP_NUM_THREADS": "1",
        }

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        port, *node_ports = _free_ports(1 + len(self._sites))
        link = f'[superlink.lab]\naddress = "{_HOST}:{port}"\ninsecure = true\n'
        (self._folder / "config.toml").write_text(f'[superlink]\ndefault = "lab"\n\n{link}')
        with ExitStack() as on_failure:
            on_failure.callback(self.kill)
            self._start("superlink", self._folder, "flower-superlink", f"--port={port}")
            self._wait_for(port)
            for (site, folder), own_port in zip(self._sites.items(), node_ports, strict=True):
                options = [f"--superlink={_HOST}:{port}", f"--port={own_port}"]
                config = ["--node-config", _as_config({"site": site})]
                self._start(site, folder, "flower-supernode", *options, *config)
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def run(self, config: Mapping[str, object]) -> str:
        """Run the app with this configuration, and return its log."""
        options, log = ["--stream", "--run-config", _as_config(config)], self._folder / "run.log"
        self._spawn(log, self._folder, ["flwr", "run", str(APP), "lab", *options]).wait()
        return log.read_text()

    def kill(self) -> None:
        """End the processes that were started here, and those that they started."""
        running = []
        for process in self._processes:
            if process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    own = psutil.Process(process.pid)
                    running += [own, *own.children(recursive=True)]
        for member in running:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        for process in self._processes:
            process.wait()

    def _start(self, name: str, folder: Path, *command: str) -> None:
        local = ["--insecure", f"--host={_HOST}"]
        self._spawn(self._folder / f"{name}.log", folder, [*command, *local])

    def _spawn(self, log: Path, folder: Path, command: list[str]) -> "subprocess.Popen[bytes]":
        with log.open("wb") as file:
            process = subprocess.Popen(
                command, env=self.environment, cwd=folder, stdout=file, stderr=file
            )
        self._processes.append(process)
        return process

    def _wait_for(self, port: int) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        while self._processes[0].poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((_HOST, port), timeout=1):
                return
            time.sleep(0.2)
        raise SystemExit(f"The SuperLink did not start. See {self._folder / 'superlink.log'}")


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [own.getsockname()[1] for own in sockets]


def _as_config(values: Mapping[str, object]) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in values.items())
