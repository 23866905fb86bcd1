"""Recognising that memory ran out, which each library reports in its own way."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from fedaudit.support.errors import RunError

LESS_MEMORY = "Use fewer --workers, a smaller model, batch or data.limit, or more memory"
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
