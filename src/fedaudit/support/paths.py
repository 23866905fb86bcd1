"""A spec's paths: keeping their folders out of a result, and keeping them right in a copy."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache, partial
from pathlib import Path, PurePath
from typing import Any, TypeVar

from pydantic import BaseModel

Result = TypeVar("Result", bound=BaseModel)
PATH_KEYS = ("source", "name", "weights", "train", "extra_attacks", "inputs", "ledger")


def without_folders(result: Result, spec: BaseModel, base: Path) -> Result:
    """Return the result with each of the spec's paths cut down to its last name.

    Args:
        result: A report, or a site's result.
        spec: The settings that it came from. Any value that names a file or folder is a path.
        base: The folder that the spec's paths are relative to.
    """
    folders = {base.absolute(), base.resolve()}
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for text in dict.fromkeys(_texts(spec.model_dump(mode="json"))):
        if path := _path_in(text, base):
            folders |= {path.parent, path.resolve().parent}
            name = PurePath(text.replace("\\", "/")).name
            counts[name] += 1
            # A sweep over north/data.csv and south/data.csv must keep its arms apart.
            names[text] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    names |= {f"{folder}{os.sep}": "" for folder in folders if folder.name}
    if not names:
        return result
    longest_first = sorted(names, key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w+./\\-])(?:{'|'.join(map(re.escape, longest_first))})")
    cleaned: Result = _mapped(result, cache(partial(pattern.sub, lambda found: names[found[0]])))
    return cleaned


def moved(tables: dict[str, Any], base: Path, folder: Path) -> dict[str, Any]:
    """Return a spec's tables with their paths made relative to `folder` in place of `base`."""

    def rebased(value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {name: rebased(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [rebased(item, key) for item in value]
        if key not in PATH_KEYS or not isinstance(value, str):
            return value
        prefix, path = ("hf:", value[3:]) if value.startswith("hf:") else ("", value)
        # A folder beside the spec may happen to be named like a built-in model.
        is_word = key == "name" and path.replace("-", "").isalnum() and not prefix
        if is_word or path.startswith("~") or not _path_in(path, base):
            return value
        given = base / path.replace("\\", "/")
        return (
            prefix
            + Path(
                os.path.relpath(given.parent.resolve() / given.name, folder.resolve())
            ).as_posix()
        )

    return {name: rebased(table, name) for name, table in tables.items()}


def paths_in(tables: Mapping[str, Any], base: Path) -> list[Path]:
    """Return the paths that the values of a spec's tables name."""
    return [path for text in _texts(tables) if (path := _path_in(text, base))]


def _path_in(text: str, base: Path) -> Path | None:
    """Return the path that the text names, if any. `mg/dL` and `hf:owner/model` name none."""
    file = re.sub(r"(?i)(?<=\.py):[^:/\\]*$", "", text).replace("\\", "/")
    given = Path(os.path.expanduser(file))  # noqa: PTH111 - never raises
    if not given.name:
        return None
    # A user's own defence may name a file that it has yet to write.
    is_in_folder = given.is_absolute() and given.parent.name and os.path.lexists(given.parent)
    return base / given if is_in_folder or os.path.lexists(base / given) else None


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """Return the value with each of its texts changed, or the very same if none is."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return value if (text := change(str(value))) == value else text
    if type(value) in (list, tuple):
        changes = _changes(enumerate(value), change)
        return type(value)(changes.get(*pair) for pair in enumerate(value)) if changes else value
    if isinstance(value, Mapping):
        return {**value, **changes} if (changes := _changes(value.items(), change)) else value
    if is_dataclass(value) and not isinstance(value, type):
        parts = ((field.name, getattr(value, field.name)) for field in fields(value) if field.init)
        return replace(value, **changes) if (changes := _changes(parts, change)) else value
    if isinstance(value, BaseModel):
        return value.model_copy(update=changes) if (changes := _changes(value, change)) else value
    return value


def _changes(parts: Iterable[tuple[Any, Any]], change: Callable[[str], str]) -> dict[Any, Any]:
    return {name: new for name, old in parts if (new := _mapped(old, change)) is not old}
