"""Reading `report.json` back, with a plain cause for whatever keeps it from being a report."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from fedaudit.questions.results import AuditResult
from fedaudit.report.text import printable
from fedaudit.support.errors import Fault, InputError

JSON_NAME = "report.json"
_VERSION = 1
_FAULTS_SHOWN = 5
_REMEDY = "Give a report.json as fedaudit wrote it, or the folder that holds one"

Result = TypeVar("Result", bound=AuditResult)


def read_result(kind: type[Result], path: Path) -> Result:
    try:
        path = path / JSON_NAME if path.is_dir() else path
        content = path.read_bytes()
    except OSError as error:
        raise InputError.at(path, f"it cannot be read: {error.strerror}", _REMEDY) from None
    stored = _parse(path, content)
    version = stored.get("schema_version") if isinstance(stored, dict) else None
    if type(version) is not int or version < 1:
        raise InputError.at(path, "it has no schema_version, so it is no report", _REMEDY)
    if version > _VERSION:
        cause = f"its format is version {version}, and this fedaudit reads up to {_VERSION}"
        raise InputError.at(path, cause, "Upgrade fedaudit")
    try:
        return kind.model_validate(stored)
    except ValidationError as error:
        faults = (
            Fault(printable(f"{path}: {'.'.join(map(str, one['loc']))}"), one["msg"], _REMEDY)
            for one in error.errors()[:_FAULTS_SHOWN]
        )
        raise InputError(*faults) from None


def _parse(path: Path, content: bytes) -> object:
    try:
        # Given bytes, json also takes the UTF-16 and the byte order marks that Windows leaves.
        return json.loads(content, parse_constant=_refuse)
    except json.JSONDecodeError as error:
        cause = f"it is not JSON, or is cut short, at line {error.lineno}"
    except (ValueError, RecursionError) as error:
        cause = f"it is not strict JSON ({error})"
    raise InputError.at(path, cause, _REMEDY)


def _refuse(constant: str) -> None:
    raise ValueError(f"it holds {constant}")
