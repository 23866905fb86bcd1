"""A user's own code, from `file.py:name` or from memory, in a form that can be hashed and sent."""

import ast
import atexit
import functools
import hashlib
import importlib
import logging
import os
import pickle
import shutil
import sys
import tempfile
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, SupportsIndex, TypeVar
from weakref import WeakValueDictionary

from fedaudit.support import reuse
from fedaudit.support.errors import InputError, suggest
from fedaudit.support.files import MAX_SOURCE_BYTES, read_limited, write_file
from fedaudit.support.settings import InMemory
from fedaudit.support.snapshot import Snapshot, function_name, is_users, users_modules

_ORIGIN = "__fedaudit_code__"
_MODULE_PREFIX = "fedaudit_user_"
_LOG = logging.getLogger("fedaudit")
_owners: WeakValueDictionary[tuple[str, str], "UserCode"] = WeakValueDictionary()
"""The code in memory that each function belongs to, by `function_name`."""
_imported: dict[str, tuple[str, bytes]] = {}
"""The file and the text of each module of the user's, as it was when their code ran."""


def is_code_reference(text: str) -> bool:
    return isinstance(text, InMemory) or text.rpartition(":")[0].lower().endswith(".py")


class UserCode(ABC):
    """A user's code. Make one with `read` while planning, and keep it in the jobs that need it."""

    def __init__(self, name: str, place: str, home: str) -> None:
        self.name = name
        self.place = place
        """The spec key that errors name."""
        self.home = home
        """What the user would edit: a file's name, or the object's."""

    @staticmethod
    def read(reference: str, base: Path, place: str) -> "UserCode":
        """Return the code that a key names: `file.py:name`, relative to `base`, or an object."""
        if isinstance(reference, InMemory):
            return CodeInMemory(reference, place)
        file, _, name = reference.rpartition(":")
        path = (base / Path(file.replace("\\", "/")).expanduser()).resolve()
        return CodeInFile(path, name.strip(), place)

    @abstractmethod
    def load(self) -> Any:
        """Return the function, class or other object."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """The code's part of a key in the cache, which is new in each run if `reuse` doubts it."""

    def blame(self, error: BaseException, doing: str) -> InputError:
        """Turn an exception from the user's code into bad input that names their line."""
        frames = [
            f"{Path(frame.filename).name}, line {frame.lineno}: "
            for frame in traceback.extract_tb(error.__traceback__)
            if self._is_own(frame.filename)
        ]
        where = frames[-1] if frames else ""
        cause = f"{doing} failed: {where}{type(error).__name__}: {error}"
        return InputError.at(self.place, cause, f"Mend {self.home}")

    def _is_own(self, file: str) -> bool:
        return is_users(file)


class CodeInMemory(UserCode):
    """An object of a script or a notebook. Workers get it as it was when it was first keyed."""

    def __init__(self, reference: InMemory, place: str) -> None:
        super().__init__(reference.name, place, reference.name)
        # This process keeps the original: unpickling a class would overwrite the user's own.
        self._object = reference.value

    def load(self) -> Any:
        if self._object is None:
            try:
                self._object = pickle.loads(self._snapshot.pickled)
            except Exception as error:
                raise self._unsendable(error) from None
            _owners.update(dict.fromkeys(self._snapshot.functions, self))
        return self._object

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._snapshot.pickled + reuse.run_mark().encode()).hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint, **vars(self), "_object": None}

    @cached_property
    def _snapshot(self) -> Snapshot:
        try:
            snapshot = Snapshot.of(self._object)
        except Exception as error:
            raise self._unsendable(error) from None
        _owners.update(dict.fromkeys(snapshot.functions, self))
        return snapshot

    def _unsendable(self, error: Exception) -> InputError:
        cause = f"{self.name}, or something that it refers to, cannot be copied: {error}"
        remedy = "Make that thing inside the function, or give the code as file.py:name"
        return InputError.at(self.place, cause, remedy)


class CodeInFile(UserCode):
    """A Python file and the modules beside it that it imports, as they were when read."""

    def __init__(self, path: Path, name: str, place: str) -> None:
        super().__init__(name, place, path.name)
        self.path = path
        try:
            self.sources = _local_sources(path)
        except OSError as error:
            raise InputError.at(
                place, f"cannot read {path}: {error.strerror}", "Give a path relative to the spec"
            ) from None
        digest = hashlib.sha256(f"{path!a} {self._digest()}".encode())
        self._module_name = f"{_MODULE_PREFIX}{digest.hexdigest()[:16]}"

    def load(self) -> Any:
        """Return the named object. The file runs once in each process of a run."""
        module = sys.modules.get(self._module_name) or self._execute()
        if not hasattr(module, self.name):
            names = [name for name in vars(module) if not name.startswith("_")]
            raise InputError.at(
                self.place, f"{self.path.name} has no '{self.name}'", suggest(self.name, names)
            )
        return getattr(module, self.name)

    @cached_property
    def fingerprint(self) -> str:
        trees = {file: _parsed(source) for file, source in self.sources.items()}
        imported = {name for tree in trees.values() for name in reuse.top_modules(tree)}
        parts = [self._digest(), reuse.libraries_digest(imported & {*reuse.MODEL_LIBRARIES})]
        own = {_module_of(file).partition(".")[0] for file in trees}
        for file, tree in trees.items():
            if sign := reuse.outside_input(tree, own, self.path.parent):
                _note_doubt(f"{file} {sign}", mark := reuse.run_mark())
                parts.append(mark)
                break
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint, **vars(self)}

    def _digest(self) -> str:
        digest = hashlib.sha256(self.name.encode())
        for file, source in sorted(self.sources.items()):
            digest.update(file.encode() + hashlib.sha256(source).digest())
        return digest.hexdigest()

    def _is_own(self, file: str) -> bool:
        return any(map(Path(file).match, self.sources))

    def _execute(self) -> ModuleType:
        folder = self._folder()
        module = ModuleType(self._module_name)
        module.__file__ = str(folder / self.path.name)
        setattr(module, _ORIGIN, self)
        _forget_modules(self.sources, folder)
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
        sys.modules[module.__name__] = module
        os.environ.setdefault("KERAS_BACKEND", "torch")  # Keras reads it when it is imported.
        # Bytecode would be written into the user's folder, and can outlive a quick edit.
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            exec(compile(self.sources[self.path.name], module.__file__, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[module.__name__]
            raise self.blame(error, f"importing {self.path.name}") from None
        finally:
            sys.dont_write_bytecode = before
        for name, file in users_modules().items():
            if name not in _imported and not name.startswith(_MODULE_PREFIX):
                _imported[name] = file, _text_of(file)
        return module

    def _folder(self) -> Path:
        """Return the user's folder, or a copy of the sources if it is absent or has changed."""
        folder = self.path.parent
        if all(
            (folder / file).is_file() and (folder / file).read_bytes() == source
            for file, source in self.sources.items()
        ):
            return folder
        copy = Path(tempfile.mkdtemp(prefix="fedaudit-code-"))
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        for file, source in self.sources.items():
            write_file(copy / file, source)
        return copy


def forget_user_files() -> None:
    """Begin a run, in which users' files run again, and so do their packages that have changed."""
    reuse.begin_run()
    changed = {name for name, (file, text) in _imported.items() if _text_of(file) != text}
    packages = {name.partition(".")[0] for name in changed}
    for name in list(sys.modules):
        if name.startswith(_MODULE_PREFIX) or name.partition(".")[0] in packages:
            del sys.modules[name]
            _imported.pop(name, None)


class Pluggable:
    """The base of classes that users subclass. An instance pickles with its class's source."""

    origin: ClassVar[UserCode | None] = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self.origin is None:
            return super().__reduce_ex__(protocol)
        return _blank_instance, (self.origin,), self.__getstate__()


_Base = TypeVar("_Base", bound=Pluggable)


def load_subclass(code: UserCode, *bases: type[_Base]) -> type[_Base]:
    """Return the user's class, which has to extend one of the bases and have a `name`."""
    found = code.load()
    if not (isinstance(found, type) and issubclass(found, bases)):
        names = " or ".join(f"fedaudit.{base.__name__}" for base in bases)
        raise InputError.at(code.place, f"'{code.name}' is not a {names}", "Make it a subclass")
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise InputError.at(code.place, f"'{code.name}' lacks {', '.join(missing)}", "Define it")
    name = getattr(found, "name", None)
    if not isinstance(name, str) or not name.strip() or "/" in name:
        cause = f"'{code.name}' has no name for the report"
        raise InputError.at(code.place, cause, 'Give it one with no slash, as in name = "mine"')
    subclass: type[_Base] = _with_origin(code)
    return subclass


def _with_origin(code: UserCode) -> Any:
    # A subclass, since the name may stand for one of the product's own classes.
    found = code.load()
    marked = type(found.__name__, (found,), {"__module__": found.__module__})
    marked.origin = code  # type: ignore[attr-defined]
    return marked


def _blank_instance(code: UserCode) -> Any:
    return object.__new__(_with_origin(code))


@contextmanager
def blaming_user_code() -> Iterator[None]:
    """Turn an exception that passed through a user's code into bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            function = function_name(frame.f_code)
            if isinstance(code := frame.f_globals.get(_ORIGIN) or _owners.get(function), UserCode):
                raise code.blame(error, f"running {code.name}") from None
        raise


_user_folders: set[Path] = set()


def _forget_modules(sources: Mapping[str, bytes], folder: Path) -> None:
    """Drop earlier versions of the user's helper modules, as after an edit in a notebook."""
    _user_folders.add(folder)
    for file in sources:
        name = _module_of(file)
        origin = getattr(sys.modules.get(name), "__file__", None)
        if origin and any(Path(origin) == known / file for known in _user_folders):
            del sys.modules[name]
    importlib.invalidate_caches()


def _module_of(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _local_sources(entry: Path) -> dict[str, bytes]:
    sources: dict[str, bytes] = {}
    pending = [entry]
    while pending:
        path = pending.pop()
        file = path.relative_to(entry.parent).as_posix()
        if file in sources:
            continue
        sources[file] = read_limited(path, MAX_SOURCE_BYTES)
        for parts in reuse.imports(_parsed(sources[file]), file.split("/")[:-1]):
            for depth in range(1, len(parts) + 1):
                stem = entry.parent.joinpath(*parts[:depth])
                found = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
                pending += [module for module in found if module.is_file()]
    return sources


def _parsed(source: bytes) -> ast.AST:
    with suppress(SyntaxError, ValueError):  # Loading reports it, with the line.
        return ast.parse(source)
    return ast.parse("")


@functools.cache
def _note_doubt(sign: str, mark: str) -> None:
    """Tell the user, once in a run, why its results will not be reused."""
    if not os.environ.get(reuse.RESUME_VARIABLE):
        _LOG.info(
            f"{sign}, so a later run will train again. To let it reuse this one's work, give both "
            f"the same name, as in {reuse.RESUME_VARIABLE}=trial-1."
        )


def _text_of(file: str) -> bytes:
    with suppress(OSError):
        return Path(file).read_bytes()
    return b""
