"""How much memory is free, and whether an error of any library means that it ran out."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

from fedaudit.support.errors import RunError

LESS_MEMORY = "Use fewer --workers, a smaller model, batch or data.limit, or more memory"
_ROOT = Path("/")
_SIGNS = (
    "out of memory",  # CUDA, and pandas' parser
    "cannot allocate memory",
    "defaultcpuallocator",  # PyTorch
    "bad_alloc",
    "could not create a primitive",  # oneDNN
    "failed to map segment",  # The loader of shared libraries
    "can't start new thread",
    "failed to launch worker thread",  # Arrow
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Tell whether a lack of memory caused this error, or one that was being handled."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or any(sign in str(error).lower() for sign in _SIGNS)
        or is_out_of_memory(error.__context__)
    )


@contextmanager
def reporting_memory(doing: str) -> Iterator[None]:
    """Turn a lack of memory into a `RunError`, which says that `doing` ran out of it."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"{doing} ran out of memory", LESS_MEMORY) from None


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
