"""The cores and memory that this process may use, which a container can set below the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            limits.append(math.floor(int(words[0]) / int(words[1]) + 0.5))
    return max(1, min(limits))


def usable_memory(root: Path = _ROOT) -> int:
    """The bytes that are still free. Cached files count as free, since the kernel drops them."""
    limits = [int(psutil.virtual_memory().available)]
    for group in _control_groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            statistics = dict(zip(words[::2], words[1::2], strict=False))
            limits.append(
                int(limit[0]) - int(statistics.get("anon", statistics.get("total_rss", 0)))
            )
    return max(0, min(limits))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, under either version of cgroups."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = (*line.split(":", 2), "", "")[:3]
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    with suppress(OSError, UnicodeError):
        return path.read_text().split()
    return []
