"""Running a trial in fresh processes, and watching their time and memory."""

import json
import os
import statistics
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from subprocess import STDOUT

import psutil
import torch

from benchmarks.speed.workloads import Trial

SAMPLING_SECONDS = 0.1
PROJECT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Measurement:
    round_seconds: float
    """The median round after the first, divided among the federations that ran at once."""
    startup_seconds: float
    """From starting Python to the end of the first round, less an ordinary round."""
    peak_bytes: int
    accuracy: float


def measure(side: str, trial: Trial, federations: int = 1) -> Measurement:
    """Run the trial in `side`, "fedaudit" or "flower", that many times at once."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as log:
        files = [Path(name, f"{number}.json") for number in range(federations)]
        command = [sys.executable, "-m", f"benchmarks.speed.{side}_side", trial.to_json()]
        options = {"cwd": PROJECT, "env": _environment(Path(name)), "stdout": log, "stderr": STDOUT}
        started = time.time()
        processes = [psutil.Popen([*command, str(file)], **options) for file in files]
        peak = _watch(processes)
        if any(process.returncode for process in processes):
            log.seek(0)
            raise RuntimeError(f"{side} failed:\n{log.read().decode(errors='replace')[-4000:]}")
        outcomes = [json.loads(file.read_text()) for file in files]
    ends = [outcome["round_ends"] for outcome in outcomes]
    seconds = statistics.median(b - a for times in ends for a, b in pairwise(times))
    startup = max(times[0] for times in ends) - started - seconds
    return Measurement(seconds / federations, startup, peak, outcomes[0]["accuracy"])


def matrix_multiply_rate(size: int = 1024, tries: int = 20) -> float:
    """The float32 operations a second of one core on large matrices, at its best."""
    torch.set_num_threads(1)
    matrix, product = torch.ones(size, size), torch.empty(size, size)
    kernels = [partial(torch.mm, matrix, matrix, out=product)]
    # On AMD's processors the default, MKL, reaches only two thirds of oneDNN's rate.
    if torch.backends.mkldnn.is_available():
        packed = matrix.to_mkldnn()
        kernels.append(partial(torch.nn.functional.linear, packed, packed))
    seconds = [min(timeit.repeat(kernel, number=1, repeat=tries)) for kernel in kernels]
    return 2 * size**3 / min(seconds)


def _environment(home: Path) -> dict[str, str]:
    """One thread a process, and none of the outside contacts that Flower and Ray would make."""
    # Ray asks cloud metadata addresses for its provider, unless it finds one named here.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        **os.environ,
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        # This binds Ray to 127.0.0.1, so that it does not look up its address by a public one.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def _watch(processes: list[psutil.Popen]) -> int:
    """Wait for the processes, and return the most memory that they and theirs held at once."""
    family: set[psutil.Process] = set()
    peak = 0
    try:
        while running := [process for process in processes if process.poll() is None]:
            for process in running:
                with suppress(psutil.Error):
                    family.update([psutil.Process(process.pid), *process.children(recursive=True)])
            peak = max(peak, _memory(family))
            time.sleep(SAMPLING_SECONDS)
    finally:
        for member in family:
            with suppress(psutil.Error):
                member.kill()
    return peak


def _memory(family: set[psutil.Process]) -> int:
    """Each process's own resident memory, and what they share counted once."""
    own, shared = 0, 0
    for member in family:
        with suppress(psutil.Error):
            usage = member.memory_info()
            mapped = getattr(usage, "shared", 0)
            own, shared = own + usage.rss - mapped, max(shared, mapped)
    return own + shared
