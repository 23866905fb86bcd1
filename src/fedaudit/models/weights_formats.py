"""The kinds of file that hold weights. None of their readers can run code from a file."""

import json
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fedaudit.support.errors import InputError
from fedaudit.support.files import MAX_MODEL_BYTES, check_size

HOW_TO_SAVE = "Save model.state_dict() with safetensors.torch.save_file or torch.save"
_IN_A_FOLDER = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.\w+$)")
_TREES = "a file of trees, so only the finished model can be audited. Run `fedaudit model` on it"
_OTHER_FORMATS = {
    b"\x89HDF": "an HDF5 file. For Keras, save numpy.savez(path, *model.get_weights())",
    **dict.fromkeys((b'{"learner"', b"{L\0\0\0\0\0\0\0\7learner", b"tree\n", b"tree\r"), _TREES),
    b"version https://git-lfs": "a pointer of Git LFS. Run git lfs pull",
}


def find_weights(path: Path) -> Path:
    """Return the file to read: that in a folder of `save_pretrained`, or a shard's index."""
    if path.is_dir():
        return next((path / name for name in _IN_A_FOLDER if (path / name).is_file()), path)
    if not _SHARD_NUMBER.search(path.name):
        return path
    index = path.with_name(f"{_SHARD_NUMBER.sub('', path.name)}.index.json")
    if not index.is_file():
        cause = f"it is one of several shards, and {index.name} is not beside it"
        raise InputError.at(path, cause, "Copy the whole folder that the model was saved to")
    return index


def load_content(path: Path) -> object:
    """Return all that a file of weights holds, or all that an index of shards lists."""
    if not path.name.endswith(".index.json"):
        return _load_file(path)
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in places.values()
    ):
        cause = "it does not list shards that lie beside it"
        raise InputError.at(path, cause, "Save the model again with save_pretrained")
    content: dict[str, object] = {}
    for name in sorted(set(places.values())):
        shard = _load_file(path.with_name(name))
        listed = {key for key, place in places.items() if place == name}
        if not isinstance(shard, Mapping) or shard.keys() != listed:
            cause = f"{name} does not hold the tensors that it lists there"
            raise InputError.at(path, cause, "Use the index and the shards of one save")
        content |= shard
    return content


def read_json(path: Path) -> dict[str, Any]:
    """Return a file of settings that was saved with some weights."""
    _first_bytes(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError.at(path, "it is not a JSON object", "Save the model again")
    return content


def _first_bytes(path: Path) -> bytes:
    try:
        check_size(path, MAX_MODEL_BYTES)
        with path.open("rb") as file:
            return file.read(32)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        remedy = "Give the path of a weights file, relative to the spec"
        raise InputError.at(path, f"cannot read it: {reason}", remedy) from None


def _load_file(path: Path) -> object:
    start = _first_bytes(path)
    for mark, kind in _OTHER_FORMATS.items():
        if start.startswith(mark):
            cause, remedy = kind.split(". ")
            raise InputError.at(path, f"it is {cause}", remedy)
    try:
        if start[8:9] == b"{":  # A safetensors file is a length of eight bytes, and then JSON.
            return safetensors.torch.load(path.read_bytes())
        if start.startswith(b"PK") and (arrays := _load_npz(path)):
            return arrays
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception:  # The readers raise a dozen types between them.
        cause = (
            "it is not a whole safetensors, NPZ or weights-only PyTorch file "
            "(a file with other Python objects, such as a whole model, could run code)"
        )
        remedy = (
            f"{HOW_TO_SAVE}, or a list of arrays with numpy.savez. For a finished model that you "
            "trust, load it in a function of your own, and give that as FILE.py:FUNCTION"
        )
        raise InputError.at(path, cause, remedy) from None


def _load_npz(path: Path) -> dict[str, torch.Tensor]:
    """Return an NPZ file's numbers, or nothing for a ZIP file of another kind."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if not all(member.filename.endswith(".npy") for member in members):
        return {}
    if sum(member.file_size for member in members) > MAX_MODEL_BYTES:
        raise InputError.at(path, "it is too large when unpacked", "Audit a smaller model")
    with np.load(path, allow_pickle=False) as arrays:
        return {
            name.removeprefix("arr_"): torch.tensor(array.astype(array.dtype.newbyteorder("=")))
            for name, array in arrays.items()
            if array.dtype.kind not in "US"
        }
