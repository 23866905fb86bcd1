"""What a user's code depends on beyond its own text, so that a cached result is never stale.

Python reports every `open` to an audit hook. A file that is read inside `files_read` can go into
a job's key. One that is read at any other time is untracked, and results are then not reused.
A setting that comes by another way, such as the environment, shows in the variable that holds it.
"""

import hashlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from functools import cache
from itertools import islice
from numbers import Number
from pathlib import Path, PurePath
from types import FrameType, SimpleNamespace
from typing import Any

_PRODUCT = f"{Path(__file__).parent.parent}{os.sep}"
_SYSTEM = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen", "/proc/", "/sys/", "/dev/")
_INSTALLED = {"site-packages", "dist-packages"}
_HASHED_BYTES = 16 << 20
_SETTING_DEPTH = 8
_SETTING_ITEMS = 10_000

_reading: ContextVar[set[Path] | None] = ContextVar("reading", default=None)
untracked: set[Path] = set()
"""The files that users' code has read in this process, and that no key covers."""


def is_users(file: str | None) -> bool:
    """Whether a file, or a notebook's cell, is part of neither Python, a library nor fedaudit."""
    if not file or file.startswith((_PRODUCT, *_SYSTEM)):
        return False
    return _INSTALLED.isdisjoint(file.split(os.sep))  # noqa: PTH206 - this runs for every frame


def package_files(name: str) -> list[Path]:
    """The sources of a top-level package or module, if it is the user's and not a library."""
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) and spec.has_location and is_users(spec.origin):
            origin = Path(str(spec.origin))
            is_package = spec.submodule_search_locations is not None
            return sorted(origin.parent.rglob("*.py")) if is_package else [origin]
    return []


def file_stamp(path: Path) -> str:
    """Changes whenever the file does: a digest, or the size and time of a large file."""
    try:
        status = path.stat()
        if status.st_size > _HASHED_BYTES:
            return f"{path.name} {status.st_size} {status.st_mtime_ns}"
        return f"{path.name} {hashlib.sha256(path.read_bytes()).hexdigest()}"
    except OSError:
        return f"{path.name} absent"


def settings_in(variables: Mapping[str, object]) -> str:
    """The numbers, text and small arrays in these variables, as text that any process would give.

    They are looked for in containers and in the user's own classes and objects, and not in those
    of libraries, whose insides differ from one process to the next.
    """
    seen: dict[int, object] = {}

    def shown(value: Any, depth: int) -> object:
        if isinstance(value, Number | str | bytes | PurePath | Enum | None):
            return value
        if depth > _SETTING_DEPTH or id(value) in seen:
            return ...
        if not isinstance(value, tuple | frozenset):  # Python may or may not share equal ones.
            seen[id(value)] = value
        if isinstance(value, set | frozenset):
            return sorted(repr(shown(item, depth + 1)) for item in value)
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else value
            return len(value), [shown(item, depth + 1) for item in islice(items, _SETTING_ITEMS)]
        kind = value if isinstance(value, type) else type(value)
        home = sys.modules.get(kind.__module__)
        if kind in (Namespace, SimpleNamespace) or is_users(getattr(home, "__file__", None)):
            return named(getattr(value, "__dict__", {}), depth)
        with suppress(Exception):  # An array or a tensor, unless it is sparse or has no size yet.
            if kind.__module__.startswith(("numpy", "torch")) and value.nbytes <= _HASHED_BYTES:
                return shown(value.reshape(-1)[:_SETTING_ITEMS].tolist(), depth)
        return value.__name__ if inspect.isroutine(value) else kind.__name__

    def named(names: Mapping[str, object], depth: int) -> object:
        return [(n, shown(item, depth + 1)) for n, item in names.items() if not n.startswith("__")]

    return ascii(named(variables, 0))


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """Collect the files that users' code reads in this block. The caller answers for them."""
    _start_watching()
    token = _reading.set(files := set[Path]())
    try:
        yield files
    finally:
        _reading.reset(token)


@cache
def _start_watching() -> None:
    sys.addaudithook(_note_open)


def _note_open(event: str, arguments: tuple[object, ...]) -> None:
    if event != "open":
        return
    file, _, flags = arguments
    if not isinstance(flags, int) or flags & (os.O_WRONLY | os.O_TRUNC):
        return
    if isinstance(file, str | bytes | os.PathLike) and _is_for_user(sys._getframe().f_back):
        with suppress(OSError, ValueError):  # An error here would be raised by the user's `open`.
            path = Path(os.fsdecode(file)).absolute()
            if path.suffix == ".pyc":
                path = Path(importlib.util.source_from_cache(str(path)))
            if is_users(str(path)) and path.is_file():
                files = _reading.get()
                (untracked if files is None else files).add(path)


def _is_for_user(innermost: FrameType | None) -> bool:
    """Whether the open was asked for by a user's code that fedaudit has called."""
    by_user = False
    for frame, _ in traceback.walk_stack(innermost) if innermost else ():
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__")
        if file.startswith(_PRODUCT):
            return by_user
        if not by_user:
            # A warning reads the line that it quotes, and imports are found in the code itself.
            is_late_import = file.startswith("<frozen importlib") and _reading.get() is None
            is_library_loading = frame.f_code.co_name == "<module>" and not is_users(file)
            if module == "linecache" or is_late_import or is_library_loading:
                return False
            # Libraries make code from text too, as `dataclass` does.
            by_user = is_users(file) and (file != "<string>" or module == "__main__")
    return False
