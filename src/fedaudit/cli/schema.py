"""`fedaudit schema`: the JSON Schemas of the spec and of `report.json`."""

import json
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from fedaudit.questions.results import AuditResult
from fedaudit.support.errors import InputError, suggest

Schema = dict[str, Any]


class _Untitled(GenerateJsonSchema):
    """Leaves out the titles that only repeat a key."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class _ForToml(_Untitled):
    """TOML has no null: a key that may be unset is simply left out."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        found = super().default_schema(schema)
        if found.get("default") is None or isinstance(found["default"], dict):
            found.pop("default", None)
        return found


def schema_text(name: str) -> str:
    makers = {"report": _report_schema, "spec": _spec_schema}
    if name not in makers:
        raise InputError.at("schema", f"there is none called '{name}'", suggest(name, makers))
    schema = {"$schema": GenerateJsonSchema.schema_dialect, **makers[name]()}
    return json.dumps(schema, indent=2) + "\n"


def _report_schema() -> Schema:
    schema = AuditResult.model_json_schema(mode="serialization", schema_generator=_Untitled)
    required = ["schema_version", "verdict", *schema["required"]]
    return schema | {"title": "fedaudit report", "required": required}


def _spec_schema() -> Schema:
    from fedaudit.audit.spec import Spec, spec_model
    from fedaudit.defenses.registry import DEFENSES

    models: list[type[BaseModel]] = [spec_model(Spec), *DEFENSES.values()]
    _, shared = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_ForToml
    )
    tables = shared["$defs"]
    schema: Schema = tables.pop(Spec.__name__)
    for table in tables.values():
        table.pop("required", None)  # A sweep may give the key.
    defence = {"$ref": "#/$defs/Defense"}
    common = {
        "label": {"type": "string", "description": "The arm's name in reports."},
        "also": {"type": "array", "items": defence, "description": "Defences stacked on this."},
    }
    for name, kind in DEFENSES.items():
        tables[kind.__name__]["properties"] |= {"name": {"const": name}, **common}
    own = {"type": "string", "pattern": ":", "description": "Your own, as in file.py:Class."}
    tables["Defense"] = {
        "type": "object",
        "required": ["name"],
        "properties": {"name": {"anyOf": [{"enum": list(DEFENSES)}, own]}, **common},
        "allOf": [
            {
                "if": {"properties": {"name": {"const": name}}, "required": ["name"]},
                "then": {"$ref": f"#/$defs/{kind.__name__}"},
            }
            for name, kind in DEFENSES.items()
        ],
    }
    schema["properties"]["defenses"]["items"] = defence
    description = "What to audit. `fedaudit check` also finds the faults that a schema cannot."
    return schema | {"title": "fedaudit spec", "description": description, "$defs": tables}
