"""Pairs of IDX files, gzipped or not, as MNIST and Fashion-MNIST are published."""

import gzip
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

import numpy as np

from fedaudit.data.naming import listing
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.array_targets import class_labels, joined_names
from fedaudit.data.sources.arrays import ArrayFeatures, LazyArray
from fedaudit.data.sources.catalogue import PARTS, TEST, TEST_PARTS, TRAINING, Catalogue
from fedaudit.data.sources.tree import Tree, reading
from fedaudit.data.store import digest_of
from fedaudit.support.errors import InputError

_NAME = re.compile(r"(?P<part>.*?)(?P<role>images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MARK = b"\x1f\x8b"


def idx_part(name: str) -> str | None:
    """Return what precedes `images` or `labels` in an IDX file's name, or else None."""
    match = _NAME.fullmatch(posixpath.basename(name))
    return match["part"].lower() if match else None


def read_idx(tree: Tree, names: list[str], settings: DataSettings) -> Catalogue:
    """Return the catalogue of the records in pairs of IDX files."""
    pairs: dict[str, dict[str, str]] = {}
    # Where a file is there both gzipped and unpacked, the unpacked one is read.
    for name in sorted(names, key=lambda name: name.lower().endswith(".gz")):
        if match := _NAME.fullmatch(posixpath.basename(name)):
            pairs.setdefault(match["part"].lower(), {}).setdefault(match["role"].lower(), name)
    if len(sets := sorted({_set_name(part) for part in pairs})) > 1:
        cause = f"it holds several sets, whose labels may mean different things: {listing(sets)}"
        remedy = "Put one set's files in a folder of their own, or name one file of images"
        raise InputError.at(tree.path, cause, remedy)
    images, labels = [], []
    parts = sorted(pairs, key=lambda part: (_is_test(part), part))
    for part in parts:
        pair = pairs[part]
        if lacking := {"images", "labels"} - set(pair):
            cause = f"its file of {lacking.pop()} is missing"
            raise InputError.at(tree.place(*pair.values()), cause, "Put both in one folder")
        images.append(_array(tree, pair["images"]))
        found = _array(tree, pair["labels"])
        if found.shape[0] != images[-1].shape[0]:
            cause = f"it has {found.shape[0]:,} labels, for {images[-1].shape[0]:,} images"
            raise InputError.at(found.place, cause, "Use the two files of one set")
        labels.append(class_labels(found.whole(), found.place))
    kinds = [TEST if _is_test(part) else TRAINING for part in parts]
    files = [pairs[part]["images"] for part in parts]
    return Catalogue(
        "IDX files",
        ArrayFeatures(
            images, settings, lambda: digest_of(*map(tree.digest, files)), are_images=True
        ),
        joined_names(labels),
        parts=np.repeat(kinds, [len(part) for part in labels]),
    )


def _set_name(part: str) -> str:
    """Return the name of a set, such as `emnist-letters`, without any shard's number."""
    return "-".join(word for word in re.findall(r"t10k|[a-z]+", part) if word not in PARTS)


def _is_test(part: str) -> bool:
    return any(word in TEST_PARTS for word in re.split(r"[-._ ]", part))


def _array(tree: Tree, name: str) -> LazyArray:
    place = tree.place(name)
    with reading(place), _unzipped(tree, name) as file:
        mark = file.read(4)
        if len(mark) < 4 or mark[:2] != b"\0\0" or mark[2] not in _TYPES:
            raise InputError.at(place, "it is not an IDX file", "Download or copy it again")
        shape = tuple(int.from_bytes(file.read(4), "big") for _ in range(mark[3]))
    offset, dtype = 4 + 4 * len(shape), np.dtype(_TYPES[mark[2]])
    return LazyArray.streamed(place, lambda: _unzipped(tree, name), offset, shape, dtype)


@contextmanager
def _unzipped(tree: Tree, name: str) -> Iterator[IO[bytes]]:
    """Detect gzip by content, since a browser may unpack a download and keep its name."""
    with tree.open(name) as file:
        is_gzipped = file.read(2) == _GZIP_MARK
        file.seek(0)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzipped else file
