"""The cores, memory and GPUs that a run may use, and how many workers they allow."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import torch
from loky import cpu_count

from fedaudit.jobs.job import Effort
from fedaudit.support.errors import InputError

_IDLE_WORKER_BYTES = 350 * 2**20
"""With PyTorch and SciPy loaded."""
_ROOT = Path("/")
_FORMS = "Use cpu, cuda for every GPU, or chosen GPUs as in cuda:0 or cuda:0,cuda:2"
_DEVICE = re.compile(r"cpu|cuda(?::(\d+(?:,(?:cuda:)?\d+)*))?", re.ASCII)


def check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise InputError.at("--workers", f"{workers} is too few", "Give 1 or more")


def worker_bytes(efforts: Iterable[Effort]) -> int:
    """Estimate one worker's peak memory, without the data, which the workers share."""
    peaks = (effort.workload.cost.peak_bytes for effort in efforts)
    return _IDLE_WORKER_BYTES + max(peaks, default=0)


def default_workers(efforts: Iterable[Effort], devices: list[str]) -> int:
    """Return one worker for each GPU or each core, but no more than fit in memory."""
    most: int = cpu_count() if devices == ["cpu"] else len(devices)
    return max(1, min(most, usable_memory() // worker_bytes(efforts)))


def local_devices(device: str) -> list[str]:
    """Return the devices that the option names, or refuse one that this machine lacks."""
    if not (match := _DEVICE.fullmatch(device)):
        raise InputError.at("--device", f"'{device}' is not a device", _FORMS)
    if device == "cpu":
        return [device]
    count = torch.cuda.device_count()
    if not count:
        why = "no GPU is visible" if torch.version.cuda else "this PyTorch is built without CUDA"
        remedy = "Use --device cpu, or install a CUDA build of PyTorch on a machine with a GPU"
        raise InputError.at("--device", f"'{device}' cannot be used: {why}", remedy)
    indices = dict.fromkeys(map(int, re.findall(r"\d+", match[1])) if match[1] else range(count))
    if (last := max(indices)) >= count:
        remedy = f"Use cuda, or numbers from 0 to {count - 1}"
        raise InputError.at("--device", f"this machine has no GPU {last}", remedy)
    return [f"cuda:{index}" for index in indices]


def usable_memory(root: Path = _ROOT) -> int:
    """Return the bytes that are free. Cached files count as free, as the kernel drops them."""
    # psutil gives the host's memory, whatever limit a container has.
    limits = [int(psutil.virtual_memory().available)]
    for group in _control_groups(root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            statistics = dict(zip(words[::2], words[1::2], strict=False))
            limits.append(
                int(limit[0]) - int(statistics.get("anon", statistics.get("total_rss", 0)))
            )
    return max(0, min(limits))


def _control_groups(root: Path) -> Iterator[Path]:
    """Yield this process's control group and those above it, in either version of cgroups."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = (*line.split(":", 2), "", "")[:3]
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    with suppress(OSError, UnicodeError):
        return path.read_text().split()
    return []
