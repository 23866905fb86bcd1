"""Digests of everything that decides a job's output, the product's own code included."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel

from fedaudit.version import __version__

_PACKAGE = Path(__file__).parent.parent
_PRESENTATION = ("cli", "report")
_LIBRARIES = ("scipy", "scikit-learn", "opacus", "dp-accounting", "pillow", "timm", "torchvision")


def content_key(value: object) -> str:
    described = json.dumps([code_digest(), library_versions(), _fields_of(value)])
    return hashlib.sha256(described.encode()).hexdigest()


@cache
def code_digest() -> str:
    """The version alone would leave stale results to whoever edits or pulls the source."""
    # Without the build's tag and the line ends, so that a laptop agrees with its cluster.
    versions = (__version__, torch.__version__.partition("+")[0], np.__version__)
    digest = hashlib.sha256(" ".join(versions).encode())
    for path in sorted(_PACKAGE.rglob("*.py"), key=lambda path: path.parts):
        if path.relative_to(_PACKAGE).parts[0] not in _PRESENTATION:
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


@cache
def library_versions() -> dict[str, str]:
    """A mended accountant or network must not be answered with what the old one trained."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _fields_of(value: object) -> object:
    if isinstance(value, BaseModel):
        names = list(type(value).model_fields)
    elif is_dataclass(value):
        names = [field.name for field in fields(value)]
    else:
        raise TypeError(f"A job cannot be keyed on a {type(value).__name__}")
    return [type(value).__qualname__, {name: _described(getattr(value, name)) for name in names}]


def _described(value: object) -> object:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _described(item) for name, item in sorted(value.items())}
    for name in ("fingerprint", "key"):
        if isinstance(digest := getattr(value, name, None), str) and digest:
            return digest
    return _fields_of(value)
