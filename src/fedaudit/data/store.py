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
from typing import IO, Any

import numpy as np

from fedaudit.data.limits import MAX_UNPACKED_BYTES, check_bytes
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.files import OWNER_ONLY_FOLDER, mark_used, replacing

RECEIPT_VERSION = 3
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
        """Open a private file that vanishes when it is closed."""
        with self.writing():
            return tempfile.TemporaryFile(dir=self.folder)

    def put(self, array: Array) -> Stored:
        return self._write(len(array), [array])

    def decode_once(
        self, key: str | None, count: int, decode: Callable[[list[str]], Iterable[Array]]
    ) -> Stored:
        """Return the `count` rows that `decode(notes)` yields in blocks, or did under this key."""
        if key and (known := self.recall(key)):
            ((digest, array),) = known[1].items()
            return Stored(array, digest, tuple(known[0]["notes"]))
        notes: list[str] = []
        stored = self._write(count, decode(notes))
        if key:
            self.remember(key, {"notes": notes}, [stored.digest])
        return Stored(stored.array, stored.digest, tuple(notes))

    def remember(self, key: str, values: dict[str, Any], digests: list[str]) -> None:
        """Write a receipt with these plain values, and the digests of arrays that are stored."""
        with self.writing(), replacing(self.folder / f"{key}.json", private=True) as file:
            file.write(json.dumps(_receipt(key, values, digests)).encode())

    def recall(self, key: str) -> tuple[dict[str, Any], dict[str, Array]] | None:
        """Return a receipt's values and its arrays by digest, or None if any of it is damaged."""
        path = self.folder / f"{key}.json"
        with suppress(OSError, ValueError, KeyError, TypeError):
            receipt = json.loads(path.read_bytes())
            values, digests = receipt["values"], receipt["digests"]
            if receipt == _receipt(key, values, digests) and all(map(self._is_intact, digests)):
                mark_used(path)
                return values, {digest: map_array(self._path(digest)) for digest in digests}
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


def _receipt(key: str, values: dict[str, Any], digests: list[str]) -> dict[str, object]:
    checksum = digest_of(key, values, digests)
    return {"version": RECEIPT_VERSION, "values": values, "digests": digests, "checksum": checksum}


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
    """Return a digest of plain values and arrays."""
    plain = [
        hashlib.sha256(part.tobytes()).hexdigest() if isinstance(part, np.ndarray) else part
        for part in parts
    ]
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def map_array(path: Path) -> Array:
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def mapped_file(value: object) -> Path | None:
    """Return the file, if the value is the whole of an array that `map_array` gave."""
    if isinstance(value, np.ndarray) and isinstance(base := value.base, np.memmap):
        is_whole = value.__array_interface__ == base.__array_interface__
        if is_whole and base.filename:
            return Path(base.filename)
    return None
