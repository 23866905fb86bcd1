"""From a TOML file, or from its tables as a mapping, to a checked `Spec`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from fedaudit.audit.questions import policy_faults
from fedaudit.audit.spec import Spec, spec_model
from fedaudit.audit.sweep import arm_specs, with_values
from fedaudit.data.toml_file import read_toml
from fedaudit.support.documents import plain_document, validated
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.paths import paths_in

SpecSource = str | PathLike[str] | Mapping[str, Any]
_VERSION = Spec.model_fields["spec_version"].default


def load_spec(source: SpecSource) -> Spec:
    """Read and check a spec, without touching its data.

    Args:
        source: The path of a TOML file, to which its own paths are relative; or the same tables
            as a mapping, whose paths are relative to the working directory. In a mapping, data
            frames, arrays, datasets, modules and functions may stand in place of files.

    Raises:
        InputError: With every fault that was found.
    """
    document, base = _document(source)
    file = None if isinstance(source, Mapping) else Path(source)
    return _checked(document, base).relative_to(base, file)


def files_of(source: Spec | SpecSource) -> list[Path]:
    """Return a spec's own file and the paths that it names, which no output may replace."""
    if isinstance(source, Spec):
        file, document, base = source.file, source.model_dump(mode="json"), source.base
    else:
        file, (document, base) = None if isinstance(source, Mapping) else source, _document(source)
    return [*([Path(file)] if file else []), *paths_in(document, base)]


def load_spec_asking(source: SpecSource, question: str) -> Spec:
    """As `load_spec`, with this question asked even if its table is missing."""
    document, base = _document(source)
    return _checked({question: {}} | document, base)


def _checked(document: dict[str, Any], base: Path) -> Spec:
    faults: list[Fault] = []
    with collect_into(faults):
        spec = validated(spec_model(Spec), document).relative_to(base)
        raise_faults(policy_faults(spec, arm_specs(spec)))
        return spec
    if "defenses" in document:
        with collect_into(faults):
            own = {"data": {"source": "digits"}} | _only(document, "defenses", "sweep")
            arm_specs(validated(spec_model(Spec), own).relative_to(base))
    raise InputError(*dict.fromkeys(faults))


def sound_part(source: SpecSource) -> Spec | None:
    """The data and model of a faulty spec, if their tables are in order, to check them as well."""
    with suppress(InputError):
        document, base = _document(source)
        for tables in (("task", "data", "model"), ("task", "data")):
            with suppress(InputError):
                return validated(spec_model(Spec), _only(document, *tables)).relative_to(base)
    return None


def _document(source: SpecSource) -> tuple[dict[str, Any], Path]:
    if isinstance(source, Mapping):
        document, base = plain_document(source), Path.cwd()
    else:
        document, base = read_toml(Path(source)), Path(source).parent
    if isinstance(version := document.get("spec_version"), int) and version > _VERSION:
        cause = f"it is {version}, and this fedaudit reads version {_VERSION}"
        raise InputError.at("spec_version", cause, "Upgrade fedaudit")
    if isinstance(document.get("defenses"), Mapping):
        document["defenses"] = [document["defenses"]]  # Written [defenses], for [[defenses]].
    if isinstance(sweep := document.get("sweep"), Mapping):
        document["sweep"] = sweep = dict(_dotted(sweep))
        # A key that is swept needs no value of its own.
        first = {
            key: values[0] for key, values in sweep.items() if isinstance(values, list) and values
        }
        document = with_values(document, first)
    return document, base


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted key without quotes as nested tables."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _only(document: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: document[name] for name in names if name in document}
