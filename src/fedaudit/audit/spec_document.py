"""A spec's tables as they are written, and the faults that show in them without PyTorch."""

import os
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fedaudit.audit.spec import Spec, spec_model
from fedaudit.data.toml_file import read_toml
from fedaudit.defenses.keys import DEFENSE_KEYS
from fedaudit.support.documents import plain_document, tables_of, validated
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults, suggest
from fedaudit.support.usercode import is_code_reference

SpecSource = str | os.PathLike[str] | Mapping[str, Any]
_VERSION = Spec.model_fields["spec_version"].default
_LIKENESS = 0.75


def refuse_typos(path: Path, *, is_for_site: bool = False) -> None:
    """Raise `InputError` for the faults in a spec's own text, in less time than PyTorch loads.

    Args:
        path: The spec.
        is_for_site: Whether it may have a `[site]` table, which is left to the site to check.
    """
    document, base = read_document(path)
    if is_for_site:
        document.pop("site", None)
    faults: list[Fault] = []
    with collect_into(faults):
        validated(spec_model(Spec), document)
    faults += _defense_typos(document.get("defenses"), "defenses")
    if faults:
        raise_faults([*faults, *_missing_source(document.get("data"), base)])


def _defense_typos(tables: object, place: str) -> Iterator[Fault]:
    """Yield a fault for each name or key that nearly matches one of a built-in defence."""
    for index, table in enumerate(tables if isinstance(tables, list) else ()):
        if not isinstance(table, Mapping) or not isinstance(name := table.get("name"), str):
            continue
        at = f"{place}[{index}]"
        if _is_typo(name, DEFENSE_KEYS) and not is_code_reference(name):
            yield Fault(f"{at}.name", f"there is no defence '{name}'", suggest(name, DEFENSE_KEYS))
        known = DEFENSE_KEYS.get(name, ())
        for key in table:
            if _is_typo(key, known):
                yield Fault(f"{at}.{key}", "there is no such key", suggest(key, known))
        yield from _defense_typos(table.get("also"), f"{at}.also")


def _is_typo(word: str, known: Collection[str]) -> bool:
    return word not in known and bool(get_close_matches(word.lower(), known, cutoff=_LIKENESS))


def _missing_source(data: object, base: Path) -> Iterator[Fault]:
    source = data.get("source") if isinstance(data, Mapping) else None
    if isinstance(source, str) and source != "digits" and not is_code_reference(source):
        path = base / os.path.expanduser(source.replace("\\", "/"))  # noqa: PTH111 - never raises
        if not os.path.lexists(path):
            yield Fault("data.source", f"there is no {path}", "Give a path relative to the spec")


def read_document(source: SpecSource) -> tuple[dict[str, Any], Path]:
    """Return a spec's tables, and the folder that its paths are relative to."""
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
    """Yield the values by their dotted keys, which TOML nests unless they are in quotes."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def with_values(document: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a spec's tables with these dotted keys set, if a sweep can set them."""
    document = deepcopy(dict(document))
    for dotted in filter(sweepable_keys().__contains__, values):
        name, _, key = dotted.rpartition(".")
        if name and document.get(name) is None:
            document[name] = {}
        if isinstance(table := document[name] if name else document, dict):
            table[key] = values[dotted]
    if "federation.counts" in values and isinstance(document["federation"], dict):
        document["federation"].pop("clients", None)  # The counts decide it anew.
    return document


def sweepable_keys() -> set[str]:
    """Return the dotted keys that a sweep can set, apart from those of defences."""
    tables = tables_of(spec_model(Spec))
    del tables["policy"]
    keys = {f"{name}.{key}" for name, table in tables.items() for key in table.model_fields}
    # An arm is named by its swept values, and a report holds no value of a record.
    return {"seed", "repeats", *keys} - {"data.categories", "data.classes"}
