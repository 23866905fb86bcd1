"""Digests of everything that decides a job's output, the product's own code included."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import numpy as np
import torch
from pydantic import BaseModel

from fedaudit.support.installation import software_digest, sources_digest
from fedaudit.support.reuse import run_mark


def content_key(value: object) -> str:
    """Return the name in the cache of what a dataclass or a model of settings describes."""
    described = json.dumps([software_digest(), code_digest(), _fields_of(value)])
    return hashlib.sha256(described.encode()).hexdigest()


def code_digest() -> str:
    """Return what a cluster's node must have in common with this machine."""
    # Without the tag of PyTorch's build, so that a laptop agrees with its cluster.
    return " ".join([sources_digest(), torch.__version__.partition("+")[0], np.__version__])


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
