"""A function, class or module of a script or a notebook, frozen with everything that it refers to.

cloudpickle carries it to workers. Its bytes cannot name it, since they hold addresses, random ids
and the numbers of cells. So the digest walks the same objects itself.
"""

import dis
import functools
import hashlib
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

import cloudpickle
import numpy as np
import torch

from fedaudit.support.dependencies import file_stamp, is_users, package_files

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
# Python and pydantic derive these from the rest of a class.
_DERIVED = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_", "__pydantic_")
_CODE_PARTS = ("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars")
_CODE_SHAPE = ("co_argcount", "co_kwonlyargcount", "co_flags", "co_exceptiontable")


@dataclass(frozen=True)
class Snapshot:
    pickled: bytes
    digest: str
    """Changes with its code, closures, defaults, globals and arrays, and with no path or line."""
    functions: frozenset[tuple[str, str]]
    """The file and qualified name of each function of the user's in it."""

    @classmethod
    def of(cls, value: object) -> Self:
        walk = _Walk()
        walk.add(value)
        # A worker would import a module from the disk, where it may differ from the one in memory.
        added = walk.modules - cloudpickle.list_registry_pickle_by_value()
        try:
            for name in added:
                cloudpickle.register_pickle_by_value(sys.modules[name])
            _Pickler(pickled := io.BytesIO()).dump(value)
        finally:
            for name in added & cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(sys.modules[name])
        return cls(pickled.getvalue(), walk.digest.hexdigest(), frozenset(walk.functions))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # It would go by its name, which no worker can look up in a notebook.
        if isinstance(value, functools._lru_cache_wrapper) and _is_own(value.__module__):
            value.cache_clear()  # What it remembers is in no digest, and no worker has it.
            return _memoised, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _memoised(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Walk:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.modules: set[str] = set()
        self.functions: set[tuple[str, str]] = set()
        # Holds each object too, so that no later one can take its id.
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, value: Any) -> None:
        if type(value) in _PLAIN:
            self.digest.update(f"{value!a},".encode())
        elif id(value) in self._seen:
            self.digest.update(f"@{self._seen[id(value)][0]},".encode())
        else:
            if type(value) not in (tuple, frozenset, CodeType):  # Sharing these changes nothing.
                self._seen[id(value)] = len(self._seen), value
            self.digest.update(f"{type(value).__name__}(".encode())
            for part in self._parts(value):
                self.add(part)
            self.digest.update(b")")

    def _parts(self, value: Any) -> Iterator[object]:
        if type(value) in (list, tuple):
            yield from value
        elif type(value) is dict:
            yield from value.items()
        elif type(value) in (set, frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, np.ndarray) and type(value) in (np.ndarray, np.memmap):
            content = value.tolist() if value.dtype.hasobject else _sha256(value.tobytes())
            yield from (repr(value.dtype), value.shape, content)
        elif isinstance(value, torch.Tensor) and _is_dense(value):
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            yield from (type(value), str(value.dtype), tuple(value.shape), value.requires_grad)
            yield from (_sha256(content.tobytes()), vars(value))
        elif isinstance(value, CodeType):
            yield from (getattr(value, name) for name in (*_CODE_PARTS, *_CODE_SHAPE))
        elif isinstance(value, FunctionType | type | ModuleType):
            yield from self._definition(value)
        else:
            yield from _reduced(value)

    def _definition(self, value: FunctionType | type | ModuleType) -> Iterator[object]:
        is_module = isinstance(value, ModuleType)
        home, name = (value.__name__, "") if is_module else (value.__module__, value.__qualname__)
        module, is_own = sys.modules.get(home), _is_own(home)
        if module and not is_own and (is_module or _is_importable(value, module, name)):
            library = sys.modules.get(home.partition(".")[0])
            yield from (home, name, str(getattr(library, "__version__", "")))
            return
        if module and is_own:
            self.modules.add(home)
        yield name
        if isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield from (type(value), value.__bases__, vars(value).get("__pydantic_fields__"))
            yield from (item for item in vars(value).items() if not item[0].startswith(_DERIVED))
        else:
            yield from (item for item in vars(value).items() if not item[0].startswith("__"))

    def _function(self, function: FunctionType) -> Iterator[object]:
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        yield vars(function)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
        for code in _with_nested(function.__code__):
            if is_users(code.co_filename):
                self.functions.add((code.co_filename, code.co_qualname))
            for step in dis.get_instructions(code):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    yield function.__globals__.get(step.argval)
                elif step.opname == "IMPORT_NAME":
                    yield from map(file_stamp, package_files(step.argval.partition(".")[0]))


def _reduced(value: Any) -> Iterator[object]:
    """The parts that a pickle of it would have."""
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    parts = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(parts, str):  # Pickled by name, as is a function under `functools.cache`.
        yield from (getattr(value, "__module__", None), parts, getattr(value, "__wrapped__", None))
    else:
        yield from (list(part) if isinstance(part, Iterator) else part for part in parts)


def _is_own(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (is_users(file) and str(file).endswith(".py"))


def _is_importable(value: object, module: ModuleType, name: str) -> bool:
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value or (isinstance(value, type) and module.__name__ == "builtins")


def _is_dense(tensor: torch.Tensor) -> bool:
    is_sized = not torch.nn.parameter.is_lazy(tensor)
    return is_sized and tensor.layout == torch.strided and not tensor.is_quantized


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
