"""The files of a recording: private, named by their checksums, and checked whenever read."""

import hashlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedaudit.federation.recording.documents import checksum, parse_versioned, parsed_as, read_file
from fedaudit.federation.recording.format import (
    FORMAT,
    MANIFEST,
    VERSION,
    File,
    Manifest,
    RoundEntry,
)
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.files import (
    MAX_MODEL_BYTES,
    MAX_RESULT_BYTES,
    OWNER_ONLY_FOLDER,
    is_stored,
    replacing,
)

Arrays = Mapping[str, Tensor | Array]
"""A model's arrays by name, such as a `state_dict`."""
Kind = Literal["models", "rounds"]
_SUFFIXES: dict[Kind, str] = {"models": "safetensors", "rounds": "json"}
COPY_AGAIN = "Copy the whole recording from the server again"
Piece = bytes | memoryview

# In the library's order, widest first, which keeps each tensor aligned.
_TYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
}
_ALIGNMENT = 8


@dataclass(frozen=True)
class Folder:
    root: Path

    def require_unused(self) -> None:
        if os.path.lexists(self.root) and (not self.root.is_dir() or any(self.root.iterdir())):
            cause = "it is not an empty folder, and a recording never overwrites anything"
            raise InputError.at(self.root, cause, "Name a new folder")

    def create(self) -> None:
        for folder in (self.root, *(self.root / kind for kind in _SUFFIXES)):
            folder.mkdir(OWNER_ONLY_FOLDER, parents=True, exist_ok=True)
            folder.chmod(OWNER_ONLY_FOLDER)

    def path(self, kind: Kind, file: File) -> Path:
        return self.root / kind / f"{file.sha256}.{_SUFFIXES[kind]}"

    def stored_models(self) -> list[Path]:
        """Return the files in `models` that are named as a writer names them."""
        return list(filter(is_stored, (self.root / "models").iterdir()))

    def write(self, kind: Kind, *pieces: Piece) -> File:
        """Store the content, unless it is there: one round's result is the next one's start."""
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
        file = File(sha256=digest.hexdigest(), bytes=sum(map(len, pieces)))
        if not self.path(kind, file).exists():
            _write_durably(self.path(kind, file), *pieces)
        return file

    def write_model(self, arrays: Arrays) -> File:
        return self.write("models", *safetensors_pieces(as_tensors(arrays)))

    def write_round(self, entry: RoundEntry) -> File:
        return self.write("rounds", entry.model_dump_json(indent=1).encode())

    def write_manifest(self, manifest: Manifest) -> None:
        """Write the manifest, which makes all that it lists part of the recording in one step."""
        content = manifest.model_dump(mode="json")
        sealed = {"format": FORMAT, "version": VERSION, "sha256": checksum(content), **content}
        _write_durably(self.root / MANIFEST, json.dumps(sealed, indent=1).encode() + b"\n")

    def require_whole(self, kind: Kind, file: File) -> None:
        """Check what can be checked without reading the file."""
        path = self.path(kind, file)
        try:
            size = path.stat().st_size
        except OSError as error:
            raise InputError.at(path, f"cannot read it: {error.strerror}", COPY_AGAIN) from None
        if size != file.bytes:
            what = "truncated" if size < file.bytes else "altered"
            cause = f"it is {what}: it has {size:,} bytes, and {file.bytes:,} were written"
            raise InputError.at(path, cause, COPY_AGAIN)

    def read(self, kind: Kind, file: File) -> bytes:
        self.require_whole(kind, file)
        most_bytes = MAX_MODEL_BYTES if kind == "models" else MAX_RESULT_BYTES
        content = read_file(self.path(kind, file), COPY_AGAIN, most_bytes)
        if hashlib.sha256(content).hexdigest() != file.sha256:
            raise _altered(self.path(kind, file))
        return content

    def read_model(self, file: File) -> dict[str, Tensor]:
        content = self.read("models", file)
        try:
            # The library's order changes from one call to the next.
            return dict(sorted(safetensors.torch.load(content).items()))
        except (safetensors.SafetensorError, KeyError) as error:
            raise _unreadable(self.path("models", file), error) from None

    def read_shapes(self, *files: File) -> dict[str, tuple[int, ...]]:
        """Return the name and shape of every array in these models, from their headers alone."""
        shapes: dict[str, tuple[int, ...]] = {}
        for path in (self.path("models", file) for file in files):
            try:
                with safetensors.safe_open(path, "pt") as model:
                    names = model.keys()
                    shapes |= {name: tuple(model.get_slice(name).get_shape()) for name in names}
            except (safetensors.SafetensorError, OSError) as error:
                raise _unreadable(path, error) from None
        return shapes

    def read_round(self, file: File) -> RoundEntry:
        content = self.read("rounds", file)
        return parsed_as(RoundEntry, content, self.path("rounds", file), COPY_AGAIN)

    def read_manifest(self) -> Manifest:
        path = self.root / MANIFEST
        text = read_file(path, f"Name the folder of a recording, which holds {MANIFEST}")
        content = parse_versioned(text, path, FORMAT, VERSION, COPY_AGAIN)
        if content.pop("sha256", None) != checksum(content):
            raise _altered(path)
        return parsed_as(Manifest, json.dumps(content), path, COPY_AGAIN)


def _altered(path: Path) -> InputError:
    return InputError.at(path, "it was altered: its checksum does not match", COPY_AGAIN)


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError.at(path, f"it was altered, or is no safetensors file: {error}", COPY_AGAIN)


def _write_durably(path: Path, *pieces: Piece) -> None:
    with replacing(path, private=True) as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def as_tensors(arrays: Arrays) -> dict[str, Tensor]:
    """Return dense tensors on the CPU that share no memory, as safetensors needs."""
    tensors, storages = {}, set()
    for name, array in arrays.items():
        if not isinstance(array, Tensor):
            array = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        tensor = array.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return tensors


def safetensors_pieces(tensors: Mapping[str, Tensor]) -> list[Piece]:
    """Return what `safetensors.torch.save` writes, as pieces of the tensors' own memory.

    The library makes two copies of the model, which takes longer than writing it to the disk.
    """
    if sys.byteorder != "little" or any(tensor.dtype not in _TYPES for tensor in tensors.values()):
        return [safetensors.torch.save(dict(tensors))]
    ranks = {dtype: rank for rank, dtype in enumerate(_TYPES)}
    entries, bodies, end = {}, [], 0
    for name in sorted(tensors, key=lambda name: (ranks[tensors[name].dtype], name)):
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _TYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        if size := tensor.numel():
            bodies.append(tensor.as_strided([size], [1]).view(torch.uint8).numpy().data)
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    return [len(header).to_bytes(8, "little"), header, *bodies]
