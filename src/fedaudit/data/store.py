"""Decoded arrays on disk, written once and mapped by every process that needs them.

An array's file is named by the digest of its contents, which is checked whenever the file is
reused. Two runs that write it at once write the same bytes. A receipt remembers which array a given
decoding produced.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from fedaudit.data.limits import MAX_UNPACKED_BYTES, check_bytes
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.files import OWNER_ONLY_FOLDER, mark_used, replacing

RECEIPT_VERSION = 2
_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class Stored:
    array: Array
    digest: str
    notes: tuple[str, ...] = ()


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        with self.writing():
            self.folder.mkdir(mode=OWNER_ONLY_FOLDER, parents=True, exist_ok=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"decoded data cannot be written here: {error.strerror or error}"
            raise InputError.at(
                self.folder, cause, "Free some space, or use another folder"
            ) from None

    def scratch(self) -> IO[bytes]:
        """A private file that vanishes when it is closed."""
        with self.writing():
            return tempfile.TemporaryFile(dir=self.folder)

    def put(self, array: Array) -> Stored:
        return self._write(len(array), [array])

    def decode_once(
        self, key: str | None, count: int, decode: Callable[[list[str]], Iterable[Array]]
    ) -> Stored:
        """The `count` rows that `decode(notes)` yields in blocks, or did before under this key."""
        if key and (known := self._recall(key)):
            return known
        notes: list[str] = []
        stored = self._write(count, decode(notes))
        if key:
            receipt = _receipt(key, stored.digest, notes)
            with self.writing(), replacing(self.folder / f"{key}.json", private=True) as file:
                file.write(json.dumps(receipt).encode())
        return Stored(stored.array, stored.digest, tuple(notes))

    def _recall(self, key: str) -> Stored | None:
        """Whatever is missing or damaged is decoded again."""
        path = self.folder / f"{key}.json"
        with suppress(OSError, ValueError, KeyError, TypeError):
            receipt = json.loads(path.read_bytes())
            digest, notes = receipt["digest"], receipt["notes"]
            if receipt == _receipt(key, digest, notes) and self._is_intact(digest):
                mark_used(path)
                return Stored(map_array(self._path(digest)), digest, tuple(notes))
        return None

    def _is_intact(self, digest: str) -> bool:
        path = self._path(digest)
        mark_used(path)
        # NumPy's parser raises errors of many types on a damaged header.
        with suppress(Exception), path.open("rb") as file:
            version = np.lib.format.read_magic(file)
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            header = {"descr": dtype.str, "fortran_order": fortran_order, "shape": shape}
            found = hashlib.sha256(json.dumps(header).encode())
            while block := file.read(_BLOCK_BYTES):
                found.update(block)
            return version == (1, 0) and found.hexdigest() == digest
        return False

    def _write(self, count: int, blocks: Iterable[Array]) -> Stored:
        with self.writing():
            handle, name = tempfile.mkstemp(dir=self.folder, prefix=".", suffix=".part")
            draft = Path(name)
            try:
                with os.fdopen(handle, "wb") as file:
                    digest = _write_npy(file, count, iter(blocks))
                path = self._path(digest)
                # Replacing a whole file would part this run's pages from another run's.
                if not self._is_intact(digest):
                    draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            return Stored(map_array(path), digest)

    def _path(self, digest: str) -> Path:
        return self.folder / f"{digest}.npy"


def _receipt(key: str, digest: str, notes: list[str]) -> dict[str, object]:
    checksum = digest_of(key, digest, notes)
    return {"version": RECEIPT_VERSION, "digest": digest, "notes": notes, "checksum": checksum}


def _write_npy(file: IO[bytes], count: int, blocks: Iterator[Array]) -> str:
    first = next(blocks)
    check_decoded_size(count, first[:1].nbytes)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
    np.lib.format.write_array_header_1_0(file, header)
    digest = hashlib.sha256(json.dumps(header).encode())
    for block in chain([first], blocks):
        content = block.tobytes()
        digest.update(content)
        file.write(content)
    return digest.hexdigest()


def check_decoded_size(count: int, bytes_each: int) -> None:
    remedy = "Set data.limit, or a smaller data.image_size"
    check_bytes("data.source", count * bytes_each, MAX_UNPACKED_BYTES, remedy)


def digest_of(*parts: object) -> str:
    """A digest of plain values and arrays."""
    plain = [
        hashlib.sha256(part.tobytes()).hexdigest() if isinstance(part, np.ndarray) else part
        for part in parts
    ]
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def map_array(path: Path) -> Array:
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def mapped_file(value: object) -> Path | None:
    """The file, if the value is the whole of an array that `map_array` gave."""
    if isinstance(value, np.ndarray) and isinstance(base := value.base, np.memmap):
        is_whole = value.__array_interface__ == base.__array_interface__
        if is_whole and base.filename:
            return Path(base.filename)
    return None
