"""The cores, memory and GPUs that a run may use, and how many workers they allow."""

import re
from collections.abc import Iterable

import torch
from loky import cpu_count

from fedaudit.jobs.job import Effort
from fedaudit.support.errors import InputError
from fedaudit.support.memory import usable_memory

_IDLE_WORKER_BYTES = 500 * 2**20
"""With PyTorch, SciPy and scikit-learn loaded, and the memory that malloc holds back."""
_FORMS = "Use cpu, cuda for every GPU, or chosen GPUs as in cuda:0 or cuda:0,cuda:2"
_DEVICE = re.compile(r"cpu|cuda(?::(\d+(?:,(?:cuda:)?\d+)*))?", re.ASCII)


def check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise InputError.at("--workers", f"{workers} is too few", "Give 1 or more")


def worker_bytes(efforts: Iterable[Effort]) -> int:
    """Estimate one worker's peak memory, erring on the high side."""
    peaks = (effort.workload.cost.peak_bytes + effort.further_bytes for effort in efforts)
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
