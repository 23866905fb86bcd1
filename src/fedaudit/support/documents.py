"""Validating a spec's tables, with pydantic's errors reworded to give a cause and a remedy."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedaudit.support.errors import Fault, InputError, suggest
from fedaudit.support.settings import InMemory

_Model = TypeVar("_Model", bound=BaseModel)

MAX_DEPTH = 32
_KINDS = {
    "int_type": "a whole number, without quotes",
    "float_type": "a number, without quotes",
    "finite_number": "a finite number",
    "bool_type": "true or false, without quotes",
    "string_type": "text, in quotes",
    "list_type": "a list, in square brackets",
    "dict_type": "a table",
    "model_type": "a table",
}
_BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}
_LONGEST_VALUE = 60


def plain_document(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a spec's tables, with paths as text and Python objects as `InMemory` names."""
    objects: dict[int, InMemory] = {}

    def named(value: object) -> InMemory:
        if id(value) not in objects:
            name = InMemory(value).name
            # Arms are told apart by name, and a sweep may hold two lambdas.
            others = sum(InMemory(other.value).name == name for other in objects.values())
            objects[id(value)] = InMemory(value, f"{name} {others + 1}" if others else name)
        return objects[id(value)]

    def plain(value: Any, key: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            cause = f"it is nested more than {MAX_DEPTH} deep, which is the limit"
            raise InputError.at(key, cause, "Name a table and its key, as in federation.rounds")
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        is_source = key in ("data.source", "sweep.data.source[]")
        is_estimator = key == "model.name" and hasattr(value, "predict")
        if callable(value) or is_estimator or (is_source and not _is_typed(value)):
            return named(value)
        if isinstance(value, list):
            return [plain(item, f"{key}[]", depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {name: plain(item, f"{key}.{name}", depth + 1) for name, item in value.items()}
        return value

    return {name: plain(table, str(name), 1) for name, table in tables.items()}


def _is_typed(value: object) -> bool:
    """Tell whether a value could be a path, or a slip in typing one, and so holds no records."""
    if isinstance(value, Mapping):
        value = list(value.values())
    parts = value if isinstance(value, list) else [value]
    return all(isinstance(part, str | int | float | os.PathLike | None) for part in parts)


def validated(model: type[_Model], values: object, place: str = "") -> _Model:
    """Return the settings, or one `InputError` with a fault for each key that is wrong."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        by_key: dict[str, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(_place(place, detail, values), []).append(detail)
        faults = [Fault(key, *_explained(model, details)) for key, details in by_key.items()]
        raise InputError(*faults) from None


def tables_of(model: type[BaseModel]) -> dict[str, type[BaseModel]]:
    """Return the fields that are tables themselves."""
    return {
        name: table
        for name, field in model.model_fields.items()
        for table in _models_in(field.annotation)
    }


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _place(place: str, detail: ErrorDetails, values: Any) -> str:
    """Return the dotted key, without the names that pydantic gives to a union's branches."""
    for step in detail["loc"]:
        if isinstance(step, int) and isinstance(values, list) and step < len(values):
            place, values = f"{place}[{step}]", values[step]
        elif isinstance(values, Mapping) and (step in values or detail["type"] == "missing"):
            place, values = f"{place}.{step}" if place else str(step), values.get(step, {})
    return place or "the spec"


def _explained(model: type[BaseModel], details: Sequence[ErrorDetails]) -> tuple[str, str]:
    first = details[0]
    if first["type"] == "extra_forbidden":
        return "there is no such key", _for_unknown_key(model, first["loc"])
    if first["type"] == "missing":
        return "it is missing", "Add it"
    if first["type"] == "value_error":
        cause, _, remedy = str(first["ctx"]["error"]).partition(". ")
        return cause, remedy or "Change it"
    value = first["input"]
    cause = f"it is {_shown(value)}"
    if [detail["type"] for detail in details] == ["literal_error"]:
        choices = first["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return cause, suggest(str(value), choices)
    return cause, "Give " + ", or ".join(dict.fromkeys(map(_wanted, details)))


def _wanted(detail: ErrorDetails) -> str:
    context = detail.get("ctx", {})
    if detail["type"] in _KINDS:
        return _KINDS[detail["type"]]
    for bound, words in _BOUNDS.items():
        if bound in context:
            limit = context[bound]
            return f"{words} {limit:,}" if isinstance(limit, int) else f"{words} {limit:g}"
    if "min_length" in context:
        return f"something of length {context['min_length']} or more"
    if "max_length" in context:
        return f"something of length {context['max_length']:,} or less"
    return str(context.get("expected") or detail["msg"].removeprefix("Input should be "))


def _for_unknown_key(root: type[BaseModel], location: Sequence[str | int]) -> str:
    table, key = root, str(location[-1])
    for step in location[:-1]:
        table = tables_of(table).get(str(step), table)
    if table is not root and key in root.model_fields and key not in tables_of(root):
        return "Move it to the top of the file, above every table"
    if homes := [f"[{name}]" for name, t in tables_of(root).items() if key in t.model_fields]:
        return f"Move it to {' or '.join(homes)}"
    return suggest(key, table.model_fields)


def _shown(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
