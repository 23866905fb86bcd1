"""The one file that leaves a site."""

import json
from pathlib import Path
from typing import Final, Self

from pydantic import ConfigDict, JsonValue

from fedaudit.federation.recording.documents import parse_versioned, parsed_as, read_file
from fedaudit.federation.recording.format import SiteName
from fedaudit.questions.results import ArmResult
from fedaudit.support.exhibits import Plain
from fedaudit.support.outputs import FileKind
from fedaudit.support.settings import Count

FORMAT: Final = "fedaudit-site-result"
VERSION: Final = 3
_WIDTH = 100
_REMEDY = "Give the file that `fedaudit site` wrote"


class SiteResult(Plain):
    model_config = ConfigDict(extra="forbid")

    site: SiteName
    run: str
    models: str
    """A digest of the global models that were audited."""
    rounds: Count
    sites: list[SiteName]
    """The sites that the recording names, by which `merge` knows who is missing."""
    site_count: Count
    policy: dict[str, JsonValue] | None
    """The limits that were in force, defaults included."""
    group_name: str | None
    data_kind: str | None = None
    """What the records are. Versions 1 and 2 do not say."""
    reference_models: int
    min_cell: int
    versions: dict[str, str]
    settings: dict[str, JsonValue] = {}
    """How the site prepared its records and trained. Version 1 has none."""
    received: dict[int, str] = {}
    """Where the site recorded itself: a digest of the model that it was sent, by round."""
    noise_in_sum: tuple[float, float] | None = None
    """Under shared noise: the least and the most that the site put into a round's weighted sum."""
    audit: ArmResult

    @classmethod
    def read(cls, path: Path) -> Self:
        content = parse_versioned(read_file(path, _REMEDY), path, FORMAT, VERSION, _REMEDY)
        content.pop("seal", None)
        return parsed_as(cls, json.dumps(content), path, _REMEDY)

    def write(self, path: Path) -> None:
        content = {"format": FORMAT, "version": VERSION, **self.model_dump(mode="json")}
        content["audit"]["findings"] = [
            finding.model_dump(mode="json", exclude_defaults=True)
            for finding in self.audit.findings
        ]
        content["audit"]["checks"] = [
            check.model_dump(mode="json", exclude_defaults=True) for check in self.audit.checks
        ]
        content["seal"] = SITE_RESULT.seal
        SITE_RESULT.write(path, f"{_laid_out(content)}\n".encode())


def _is_unsealed_result(path: Path) -> bool:
    SiteResult.read(path)
    text = path.read_text(encoding="utf-8")
    return text == f"{_laid_out(json.loads(text))}\n"


SITE_RESULT = FileKind("site result", _is_unsealed_result)


def _laid_out(value: object, indent: str = "") -> str:
    """Write JSON with each figure on one line, since a person is to read all of it."""
    line = json.dumps(value, ensure_ascii=False, allow_nan=False)
    if len(indent + line) <= _WIDTH or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _laid_out(item, inner) for item in value) + f"\n{indent}]"
    items = (f"{inner}{_laid_out(key)}: {_laid_out(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"
