"""Starting and ending a process quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Hide what is imported from the garbage collector, now and at exit.

    It would go through PyTorch's many lasting objects again and again, and free nothing.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
