"""Digests of everything that decides a job's output, the product's own code included."""

import hashlib
import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel

from fedaudit.support.reuse import MODEL_LIBRARIES, run_mark
from fedaudit.version import __version__

_PACKAGE = Path(__file__).parent.parent
_PRESENTATION = ("cli", "report")
_STEERING = (
    "TORCH_",
    "PYTORCH_",
    "ATEN_",
    "ONEDNN_",
    "DNNL_",
    "HF_",
    *map(str.upper, MODEL_LIBRARIES),
)
# Read now, since libraries add to both as they are imported.
_PATH = tuple(sys.path)
_VARIABLES = sorted(item for item in os.environ.items() if item[0].startswith(_STEERING))


def content_key(value: object) -> str:
    """Return the name in the cache of what a dataclass or a model of settings describes."""
    described = json.dumps([code_digest(), installation_digest(), _fields_of(value)])
    return hashlib.sha256(described.encode()).hexdigest()


@cache
def code_digest() -> str:
    """Return a digest of fedaudit's sources, which change more often than its version."""
    # Without the build's tag and the line ends, so that a laptop agrees with its cluster.
    versions = (__version__, torch.__version__.partition("+")[0], np.__version__)
    digest = hashlib.sha256(" ".join(versions).encode())
    for path in sorted(_PACKAGE.rglob("*.py"), key=lambda path: path.parts):
        if path.relative_to(_PACKAGE).parts[0] not in _PRESENTATION:
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


@cache
def installation_digest() -> str:
    """Return a digest of every installed package, and of the variables that steer the libraries."""
    digest = hashlib.sha256(repr(_VARIABLES).encode())
    for folder in _PATH:
        for package in sorted(Path(folder).glob("*.*-info")):
            digest.update(package.name.encode())
            # These list each file's hash, and so change with a new build of one version.
            for name in ("RECORD", "METADATA", "PKG-INFO"):
                with suppress(OSError):
                    digest.update((package / name).read_bytes())
    return digest.hexdigest()


def _fields_of(value: object) -> object:
    if isinstance(value, BaseModel):
        names = list(type(value).model_fields)
    elif is_dataclass(value):
        names = [field.name for field in fields(value)]
    else:
        raise TypeError(f"A job cannot be keyed on a {type(value).__name__}")
    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    if not kind.startswith("fedaudit."):
        kind += run_mark()  # Nothing tells whether the code of a user's own job has changed.
    return [kind, {name: _described(getattr(value, name)) for name in names}]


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
