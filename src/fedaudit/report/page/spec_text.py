"""The spec of an audit, written out again as TOML."""

import json
import re
from collections.abc import Iterator, Mapping

from pydantic import JsonValue


def spec_lines(spec: Mapping[str, JsonValue]) -> list[str]:
    tables = [
        (f"[[{_key(name)}]]" if isinstance(value, list) else f"[{_key(name)}]", name, table)
        for name, value in spec.items()
        for table in (value if isinstance(value, list) else [value])
        if isinstance(table, dict)
    ]
    in_tables = {name for _, name, _ in tables}
    lines = list(_pairs({key: value for key, value in spec.items() if key not in in_tables}))
    for heading, _, table in tables:
        lines += ["", heading, *_pairs(table)]
    return lines


def _pairs(table: Mapping[str, JsonValue]) -> Iterator[str]:
    """TOML has no null: a key that is not set is left out."""
    return (f"{_key(key)} = {_value(value)}" for key, value in table.items() if value is not None)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: JsonValue) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(_pairs(value))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return json.dumps(value, ensure_ascii=False)
