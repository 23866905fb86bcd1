"""From `--device` and `--workers` to the devices that workers train on."""

import re

import torch

from fedaudit.support.errors import InputError

_FORMS = "Use cpu, cuda for every GPU, or chosen GPUs as in cuda:0 or cuda:0,cuda:2"
_DEVICE = re.compile(r"cpu|cuda(?::(\d+(?:,(?:cuda:)?\d+)*))?", re.ASCII)


def check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise InputError.at("--workers", f"{workers} is too few", "Give 1 or more")


def cluster_uses_gpus(device: str) -> bool:
    if device not in ("cpu", "cuda"):
        cause = f"'{device}' cannot be used with --ray, which gives each job its device"
        raise InputError.at("--device", cause, "Use cpu or cuda")
    return device == "cuda"


def local_devices(device: str) -> list[str]:
    """The devices that the option names, all of which this machine has."""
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
