"""Digests of the software that is running, without which the cache could be stale."""

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from fedaudit.support.reuse import MODEL_LIBRARIES

_PACKAGE = Path(__file__).parents[1]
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


def software_digest() -> str:
    """Return the part that every key in the cache has in common."""
    return sources_digest() + packages_digest()


@cache
def sources_digest() -> str:
    """Return a digest of fedaudit's sources, which change more often than its version."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py"), key=lambda path: path.parts):
        if path.relative_to(_PACKAGE).parts[0] not in _PRESENTATION:
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


@cache
def packages_digest() -> str:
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
