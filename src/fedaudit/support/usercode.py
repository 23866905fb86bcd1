"""A user's own code, from `file.py:name` or from memory, in a form that can be hashed and sent."""

import ast
import atexit
import hashlib
import importlib
import pickle
import shutil
import sys
import tempfile
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex, TypeVar
from weakref import WeakValueDictionary

from fedaudit.support.dependencies import (
    file_stamp,
    files_read,
    is_users,
    package_files,
    settings_in,
    untracked,
)
from fedaudit.support.errors import InputError, suggest
from fedaudit.support.files import MAX_SOURCE_BYTES, read_limited, write_file
from fedaudit.support.settings import InMemory

if TYPE_CHECKING:
    from fedaudit.support.snapshot import Snapshot

_ORIGIN = "__fedaudit_code__"
_MODULE_PREFIX = "fedaudit_user_"
_owners: WeakValueDictionary[tuple[str, str], "UserCode"] = WeakValueDictionary()
"""The code in memory that a function belongs to, by the function's file and qualified name."""


def is_code_reference(text: str) -> bool:
    return isinstance(text, InMemory) or text.rpartition(":")[0].lower().endswith(".py")


class UserCode(ABC):
    """Make one with `read` while planning, and keep it in the jobs that need it."""

    def __init__(self, name: str, place: str, home: str) -> None:
        self.name = name
        self.place = place
        """The spec key that errors name."""
        self.home = home
        """What the user would edit: a file's name, or the object's."""
        self._stamps: dict[Path, str] = {}
        self._settings = ""
        """A digest of what a file's variables held when it had been imported."""
        self._keyed: frozenset[str] | None = None

    @staticmethod
    def read(reference: str, base: Path, place: str) -> "UserCode":
        """The code that a spec's key names: `file.py:name`, relative to `base`, or an object."""
        if isinstance(reference, InMemory):
            return CodeInMemory(reference, place)
        file, _, name = reference.rpartition(":")
        path = (base / Path(file.replace("\\", "/")).expanduser()).resolve()
        return CodeInFile(path, name.strip(), place)

    @abstractmethod
    def load(self) -> Any:
        """The function, class or other object."""

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the code, and of the files that it has read under `tracking_files`."""
        self.load()
        self._keyed = frozenset([self._settings, *self._stamps.values()])
        return hashlib.sha256(repr([self._digest(), sorted(self._keyed)]).encode()).hexdigest()

    @contextmanager
    def tracking_files(self) -> Iterator[None]:
        """For each call of the code, where one is made before the fingerprint is taken."""
        with files_read() as files:
            yield
        self._track(files)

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

    @abstractmethod
    def _digest(self) -> str: ...

    def _is_own(self, file: str) -> bool:
        return is_users(file)

    def _track(self, files: Iterable[Path]) -> None:
        for path in files:
            stamp = file_stamp(path)
            self._stamps.setdefault(path, stamp)
            # Which modules are opened depends on what the process had imported already.
            if self._keyed is not None and stamp not in self._keyed and path.suffix != ".py":
                untracked.add(path)


class CodeInMemory(UserCode):
    """An object of a script or a notebook. Workers get it as it was when it was first keyed."""

    def __init__(self, reference: InMemory, place: str) -> None:
        super().__init__(reference.name, place, reference.name)
        # This process keeps the original: unpickling a class would overwrite the user's own.
        self._object = reference.value

    def load(self) -> Any:
        with self.tracking_files():
            if self._object is None:
                try:
                    self._object = pickle.loads(self._snapshot.pickled)
                except Exception as error:
                    raise self._unsendable(error) from None
                _owners.update(dict.fromkeys(self._snapshot.functions, self))
        return self._object

    def __getstate__(self) -> dict[str, Any]:
        taken = {"fingerprint": self.fingerprint, "_snapshot": self._snapshot}
        return vars(self) | taken | {"_object": None, "_stamps": {}}

    def _digest(self) -> str:
        return self._snapshot.digest

    @cached_property
    def _snapshot(self) -> "Snapshot":
        from fedaudit.support.snapshot import Snapshot  # It imports PyTorch.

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
        if earlier := getattr(sys.modules.get(self._module_name), _ORIGIN, None):
            earlier._unload_if_stale()

    def load(self) -> Any:
        """The file runs once in each process of a run."""
        module = sys.modules.get(self._module_name) or self._execute()
        origin = getattr(module, _ORIGIN)
        self._stamps, self._settings = origin._stamps, origin._settings
        if self._keyed is not None and self._settings not in self._keyed:
            untracked.add(self.path)
        if not hasattr(module, self.name):
            names = [name for name in vars(module) if not name.startswith("_")]
            raise InputError.at(
                self.place, f"{self.path.name} has no '{self.name}'", suggest(self.name, names)
            )
        return getattr(module, self.name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stamps": {}}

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
        self._stamps = {}
        # Bytecode would be written into the user's folder, and can outlive a quick edit.
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            with files_read() as files:
                exec(compile(self.sources[self.path.name], module.__file__, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[module.__name__]
            raise self.blame(error, f"importing {self.path.name}") from None
        finally:
            sys.dont_write_bytecode = before
        # The user's packages elsewhere on the path, such as one that is installed as editable.
        for name in {parts[0] for text in self.sources.values() for parts in _imports(text, [])}:
            if not {f"{name}.py", f"{name}/__init__.py"} & set(self.sources):
                files.update(package_files(name))
        self._track(files)
        helpers = filter(None, (sys.modules.get(_module_of(file)) for file in sorted(self.sources)))
        own = [m for m in helpers if (getattr(m, "__file__", "") or "").startswith(str(folder))]
        settings = "".join(settings_in(vars(each)) for each in (module, *own))
        # Without the folder, which differs on a cluster's node and after a move.
        settings = settings.replace(ascii(str(folder))[1:-1], "")
        self._settings = hashlib.sha256(settings.encode()).hexdigest()
        return module

    def _unload_if_stale(self) -> None:
        if changed := {str(p) for p, stamp in self._stamps.items() if file_stamp(p) != stamp}:
            loaded = list(sys.modules.items())
            stale = {self._module_name} | {
                name.partition(".")[0]
                for name, module in loaded
                if getattr(module, "__dict__", {}).get("__file__") in changed and name != "__main__"
            }
            for name, _ in loaded:
                if name.partition(".")[0] in stale:
                    del sys.modules[name]

    def _folder(self) -> Path:
        """The user's folder, or a copy of the sources where it is absent or has changed."""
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
    """Begin a run. Users' files are run again, since what they read last time may have changed."""
    untracked.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith(_MODULE_PREFIX):
            getattr(module, _ORIGIN)._unload_if_stale()
            sys.modules.pop(name, None)


class Pluggable:
    """The base of classes that users subclass. An instance pickles with its class's source."""

    origin: ClassVar[UserCode | None] = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self.origin is None:
            return super().__reduce_ex__(protocol)
        return _blank_instance, (self.origin,), self.__getstate__()


_Base = TypeVar("_Base", bound=Pluggable)


def load_subclass(code: UserCode, *bases: type[_Base]) -> type[_Base]:
    """The user's class, which has to extend one of the bases and have a `name`."""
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
    """An exception that passed through a user's file is theirs to mend, and no bug of ours."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            function = frame.f_code.co_filename, frame.f_code.co_qualname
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
        for parts in _imports(sources[file], file.split("/")[:-1]):
            for depth in range(1, len(parts) + 1):
                stem = entry.parent.joinpath(*parts[:depth])
                found = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
                pending += [module for module in found if module.is_file()]
    return sources


def _imports(source: bytes, package: list[str]) -> Iterator[list[str]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Loading reports it, with the line.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) - node.level + 1] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*parent, *module, alias.name] for alias in node.names)
