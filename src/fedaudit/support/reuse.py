"""When a later run may reuse what a user's code computed: only if its text decides the result.

Code that imports an unknown package, or that may read a file or the environment, can change while
its text stays the same. Its key in the cache then holds a mark that no other run has.
"""

import ast
import hashlib
import importlib.util
import os
import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

RESUME_VARIABLE = "FEDAUDIT_RESUME"
# The versions of these are in every key.
_PURE_MODULES = frozenset(
    """__future__ abc bisect collections contextlib copy dataclasses enum functools heapq itertools
    logging math numbers operator random re statistics string time tqdm types typing warnings
    typing_extensions fedaudit numpy pydantic scipy sklearn torch""".split()  # noqa: SIM905
)
MODEL_LIBRARIES = (
    "einops",
    "keras",
    "monai",
    "opacus",
    "peft",
    "timm",
    "torchvision",
    "transformers",
)
"""These are often patched or installed from a clone, so their sources go into the key."""
_READING_BUILTINS = frozenset(["open", "input", "eval", "exec", "__import__", "__file__"])
_READING_WORDS = frozenset(
    """open load read fetch download file files folder source datasets bundle hub pretrained prepare
    loadtxt genfromtxt fromfile fromregex memmap io os sys environ getenv""".split()  # noqa: SIM905
)
_run = secrets.token_hex(16)


def begin_run() -> None:
    """Draw a new mark, so that this run reuses nothing doubtful from an earlier one."""
    global _run
    _run = secrets.token_hex(16)


def run_mark() -> str:
    """Return the text that keeps a doubtful result to this run, or to runs that the user joins."""
    return os.environ.get(RESUME_VARIABLE) or _run


def outside_input(tree: ast.AST, own_modules: Collection[str], folder: Path) -> str | None:
    """Return the first sign that code depends on more than its text, such as "imports os".

    Args:
        tree: The code of one file.
        own_modules: The top-level modules beside it, whose text is judged too.
        folder: Where the file lies.
    """
    known = _PURE_MODULES | {*MODEL_LIBRARIES, *own_modules}
    for node in _without_writing(tree):
        match node:
            case ast.Import() | ast.ImportFrom(level=0) if new := top_modules(node) - known:
                return f"imports {min(new)}"
            case ast.Name(id=name) if name in _READING_BUILTINS:
                return f"uses {name}"
            case ast.Attribute(attr=name) | ast.alias(name=name) if _may_read(name):
                return f"uses {name}"
            case ast.ImportFrom(module=str(name), level=0) if _may_read(name.partition(".")[2]):
                return f"uses {name}"
            case ast.Constant(value=str(text)) if any(
                map(os.path.isfile, (text, f"{folder}/{text}"))
            ):
                return f"names the file {text}"
    return None


def imports(tree: ast.AST, package: list[str]) -> Iterator[list[str]]:
    """Yield the parts of each dotted name that a module of this package imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) - node.level + 1] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*parent, *module, alias.name] for alias in node.names)


def top_modules(tree: ast.AST) -> set[str]:
    """Return the top-level modules that the code imports."""
    return {parts[0] for parts in imports(tree, [])}


def libraries_digest(names: Iterable[str]) -> str:
    """Return a digest of the Python sources of these packages, without importing them."""
    return hashlib.sha256("".join(map(_package_digest, sorted(names))).encode()).hexdigest()


@cache
def _package_digest(name: str) -> str:
    digest, spec = hashlib.sha256(name.encode()), importlib.util.find_spec(name)
    if spec and spec.origin:
        origin = Path(spec.origin)
        is_package = spec.submodule_search_locations is not None
        for path in sorted(origin.parent.rglob("*.py")) if is_package else [origin]:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _without_writing(node: ast.AST) -> Iterator[ast.AST]:
    """Yield every node but the calls that open a file only to write it, as for a log."""
    match node:
        case ast.Call(func=ast.Name(id="open"), args=[_, ast.Constant(value="a" | "w" | "wb")]):
            return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _without_writing(child)


def _may_read(name: str) -> bool:
    words = re.findall("[A-Z]?[a-z]+", name.removeprefix("load_state_dict"))
    return name == "*" or not _READING_WORDS.isdisjoint(map(str.lower, words))
