"""Copying a function, class or module of a script or a notebook, for workers to run."""

import functools
import io
import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

import cloudpickle

_PRODUCT, _PYTHON = Path(__file__).parents[1], sysconfig.get_path("stdlib")
_NOT_USERS = (f"{_PRODUCT}{os.sep}", f"{_PYTHON}{os.sep}", "<frozen")


@dataclass(frozen=True)
class Snapshot:
    pickled: bytes
    functions: frozenset[tuple[str, str]]
    """The `function_name` of each function of the user's in it."""

    @classmethod
    def of(cls, value: object) -> Self:
        """Copy the value, with all of the user's code that it refers to."""
        pickler = _Pickler(content := io.BytesIO())
        # A worker would import a module from the disk, where it may differ from the one in memory.
        names = users_modules().keys() - cloudpickle.list_registry_pickle_by_value()
        try:
            for name in names:
                cloudpickle.register_pickle_by_value(sys.modules[name])
            pickler.dump(value)
        finally:
            for name in names & cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(sys.modules[name])
        return cls(content.getvalue(), frozenset(pickler.functions))


def is_users(file: str) -> bool:
    """Tell whether a file, or a notebook's cell, is neither Python's, a library's nor ours."""
    return not (file.startswith(_NOT_USERS) or "site-packages" in file or "dist-packages" in file)


def users_modules() -> dict[str, str]:
    """Return the file of each imported module of the user's, by the module's name."""
    files = {
        name: str(vars(module).get("__file__"))
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType and vars(module).get("__name__") == name != "__main__"
    }
    return {name: file for name, file in files.items() if file.endswith(".py") and is_users(file)}


def function_name(code: CodeType) -> tuple[str, str]:
    """Return the file and the name of a function, or of the outermost one around it."""
    return code.co_filename, code.co_qualname.partition(".<locals>")[0]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.functions: set[tuple[str, str]] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and is_users(value.__code__.co_filename):
            self.functions.add(function_name(value.__code__))
        # A memoised function would go by its name, which no worker can look up in a notebook.
        if isinstance(value, functools._lru_cache_wrapper):
            code = getattr(value.__wrapped__, "__code__", None)
            if code and is_users(code.co_filename):
                value.cache_clear()  # No worker has what it remembers.
                return _memoised, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _memoised(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
