"""A user's own `file.py:name`, in a form that can be hashed and sent to a worker."""

import ast
import atexit
import hashlib
import importlib
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self, SupportsIndex, TypeVar

from fedaudit.support.errors import InputError, suggest

_ORIGIN = "__fedaudit_code__"


def is_code_reference(text: str) -> bool:
    return text.rpartition(":")[0].lower().endswith(".py")


@dataclass(frozen=True)
class UserCode:
    """A Python file and the modules beside it that it imports, as they were when read."""

    path: Path
    name: str
    sources: Mapping[str, bytes]
    place: str

    @classmethod
    def read(cls, reference: str, base: Path, place: str) -> Self:
        """Read `file.py:name`, relative to `base`. `place` is the spec key that errors name."""
        file, _, name = reference.rpartition(":")
        path = (base / Path(file.replace("\\", "/")).expanduser()).resolve()
        try:
            sources = _local_sources(path)
        except OSError as error:
            raise InputError.at(
                place, f"cannot read {path}: {error.strerror}", "Give a path relative to the spec"
            ) from None
        return cls(path, name.strip(), sources, place)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.name.encode())
        for file, source in sorted(self.sources.items()):
            digest.update(file.encode() + hashlib.sha256(source).digest())
        return digest.hexdigest()

    def load(self) -> Any:
        """The named object. The file runs once in each process."""
        module = sys.modules.get(self._module_name) or self._execute()
        if not hasattr(module, self.name):
            names = [name for name in vars(module) if not name.startswith("_")]
            raise InputError.at(
                self.place, f"{self.path.name} has no '{self.name}'", suggest(self.name, names)
            )
        return getattr(module, self.name)

    def blame(self, error: BaseException, doing: str) -> InputError:
        """Turn an exception from the user's code into bad input that names their line."""
        frames = [
            f"{Path(frame.filename).name}, line {frame.lineno}: "
            for frame in traceback.extract_tb(error.__traceback__)
            if any(Path(frame.filename).match(file) for file in self.sources)
        ]
        where = frames[-1] if frames else ""
        cause = f"{doing} failed: {where}{type(error).__name__}: {error}"
        return InputError.at(self.place, cause, f"Mend {self.path.name}")

    @property
    def _module_name(self) -> str:
        return f"fedaudit_user_{self.fingerprint[:16]}"

    def _execute(self) -> ModuleType:
        folder = self._folder()
        module = ModuleType(self._module_name)
        module.__file__ = str(folder / self.path.name)
        setattr(module, _ORIGIN, self)
        _forget_modules(self.sources, folder)
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
        sys.modules[module.__name__] = module
        # Bytecode would be written into the user's folder, and can outlive a quick edit.
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            exec(compile(self.sources[self.path.name], module.__file__, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[module.__name__]
            raise self.blame(error, f"importing {self.path.name}") from None
        finally:
            sys.dont_write_bytecode = before
        return module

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
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            (copy / file).write_bytes(source)
        return copy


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
            if isinstance(code := frame.f_globals.get(_ORIGIN), UserCode):
                raise code.blame(error, f"running {code.name}") from None
        raise


_user_folders: set[Path] = set()


def _forget_modules(sources: Mapping[str, bytes], folder: Path) -> None:
    """Drop earlier versions of the user's helper modules, as after an edit in a notebook."""
    _user_folders.add(folder)
    for file in sources:
        name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        origin = getattr(sys.modules.get(name), "__file__", None)
        if origin and any(Path(origin) == known / file for known in _user_folders):
            del sys.modules[name]
    importlib.invalidate_caches()


def _local_sources(entry: Path) -> dict[str, bytes]:
    sources: dict[str, bytes] = {}
    pending = [entry]
    while pending:
        path = pending.pop()
        file = path.relative_to(entry.parent).as_posix()
        if file in sources:
            continue
        sources[file] = path.read_bytes()
        for parts in _imported_names(sources[file], file.split("/")[:-1]):
            for depth in range(1, len(parts) + 1):
                stem = entry.parent.joinpath(*parts[:depth])
                found = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
                pending += [module for module in found if module.is_file()]
    return sources


def _imported_names(source: bytes, package: list[str]) -> Iterator[list[str]]:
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
