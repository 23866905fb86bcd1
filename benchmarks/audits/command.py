"""Running `fedaudit` in a fresh process, and watching its time and memory."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLING_SECONDS = 0.2
_FINISHED = (0, 3, 4)
_SECONDS = {"h": 3600, "min": 60, "s": 1}
_BYTES = {"MB": 1e6, "GB": 1e9}


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int
    """Of the largest single process."""
    output: str


def fedaudit(cache: Path, *arguments: object, checkout: Path | None = None) -> Timing:
    command = [Path(sys.executable).with_name("fedaudit"), *map(str, arguments)]
    variables = os.environ | {"FEDAUDIT_CACHE": str(cache), "COLUMNS": "200"}
    if checkout:
        variables["PYTHONPATH"] = str(checkout.resolve() / "src")
    peak = 0
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        with subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process:
            while process.returncode is None:
                with suppress(psutil.Error):
                    main = psutil.Process(process.pid)
                    peak = max(peak, *(p.memory_info().rss for p in (main, *main.children())))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SAMPLING_SECONDS)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read().decode(errors="replace")
    if process.returncode not in _FINISHED:
        raise RuntimeError(f"fedaudit {arguments[0]} failed:\n{output[-4000:]}")
    return Timing(seconds, peak, output)


def forecast_in(output: str) -> tuple[float, float]:
    """The seconds, and the bytes of a worker, that `fedaudit check` printed."""
    line = output.rpartition("Estimated time:")[2]
    seconds = sum(int(n) * _SECONDS[unit] for n, unit in re.findall(r"(\d+) (h|min|s)\b", line))
    [(size, unit)] = re.findall(r"([\d.]+) (MB|GB)", line)
    return seconds, float(size) * _BYTES[unit]
