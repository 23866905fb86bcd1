"""The two files of a deployment, a saved cloak and a hash list. Both are safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.files import MAX_MODEL_BYTES, check_size
from fedaudit.support.outputs import FileKind

Kind = Literal["cloak", "hash list"]

VERSION = 1
_HEADER = "fedaudit"
_ARRAYS: dict[Kind, dict[str, tuple[str, int]]] = {
    "cloak": {"hashes": ("U64", 1), "neighbor_hashes": ("U64", 1), "prototypes": ("U8", 4)},
    "hash list": {"hashes": ("U64", 1)},
}
"""Each array's type and number of dimensions."""
_WRITERS: dict[Kind, str] = {"cloak": "Cloak.save", "hash list": "Cloak.save_hashes"}


def write(
    path: Path, kind: Kind, arrays: Mapping[str, Array], settings: Mapping[str, Any] | None = None
) -> None:
    """Write the file for its owner alone, since it tells who is a member."""
    header = {"kind": kind, "version": VERSION, "settings": settings or {}}
    content = safetensors.numpy.save(dict(arrays), {_HEADER: json.dumps(header)})
    FileKind(kind, lambda earlier: bool(read(earlier, kind)), private=True).write(path, content)


def read(path: Path, kind: Kind) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the file's arrays and settings."""
    remedy = f"Give a file from {_WRITERS[kind]}, copied as binary data"
    foreign = InputError.at(path, f"it is not a whole {kind} of fedaudit's", remedy)
    if not path.is_file():
        raise InputError.at(path, "there is no such file", remedy)
    check_size(path, MAX_MODEL_BYTES)
    try:
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call,unused-ignore]
            header = json.loads(file.metadata()[_HEADER])
            found_kind, version, settings = header["kind"], header["version"], header["settings"]
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            found = {name: (s.get_dtype(), len(s.get_shape())) for name, s in slices.items()}
            fits = found == _ARRAYS[kind] and isinstance(settings, dict)
            arrays = {name: file.get_tensor(name) for name in found} if fits else {}
    except OSError as error:
        raise InputError.at(path, f"cannot read it: {error.strerror or error}", remedy) from None
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError):
        raise foreign from None
    if version != VERSION:
        cause = f"its format has version {version!r}, and this fedaudit reads version {VERSION}"
        raise InputError.at(path, cause, "Upgrade fedaudit")
    if found_kind != kind and found_kind in list(_ARRAYS):
        raise InputError.at(path, f"it is a {found_kind}, not a {kind}", remedy)
    if not fits:
        raise foreign
    return arrays, settings
