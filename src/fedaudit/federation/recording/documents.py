"""Reading JSON documents that name their format and its version."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedaudit.support.errors import Fault, InputError
from fedaudit.support.files import MAX_RESULT_BYTES, read_limited

Model = TypeVar("Model", bound=BaseModel)
_FAULTS_SHOWN = 5


def read_file(path: Path, remedy: str, most_bytes: int = MAX_RESULT_BYTES) -> bytes:
    try:
        return read_limited(path, most_bytes)
    except OSError as error:
        raise InputError.at(path, f"cannot read it: {error.strerror}", remedy) from None


def parse_versioned(
    text: bytes, path: Path, name: str, version: int, remedy: str
) -> dict[str, Any]:
    """Return the document without its `format` and `version`, which may be from 1 to `version`."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError.at(path, f"it is truncated, or not JSON: {error}", remedy) from None
    if not isinstance(content, dict) or content.pop("format", None) != name:
        raise InputError.at(path, f"its format is not '{name}'", remedy)
    found = content.pop("version", None)
    if isinstance(found, int) and found > version:
        cause = f"it has the newer format version {found}, and this fedaudit reads up to {version}"
        raise InputError.at(path, cause, "Upgrade fedaudit")
    if found not in range(1, version + 1):
        raise InputError.at(path, "it has no known format version", remedy)
    return content


def checksum(content: Mapping[str, Any]) -> str:
    """Return a document's SHA-256, which does not depend on its spacing or the order of keys."""
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def parsed_as(model: type[Model], text: str | bytes, path: Path, remedy: str) -> Model:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        faults = (
            Fault(", ".join([str(path), *map(str, found["loc"])]), found["msg"], remedy)
            for found in error.errors()[:_FAULTS_SHOWN]
        )
        raise InputError(*faults) from None
