"""The base of every table in a spec, and the types of its keys."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, WrapValidator
from pydantic_core import CoreSchema

MAX_INTEGER = 1_000_000
MAX_FLOAT = 1e38  # Within the range of float32.
MAX_ITEMS = 1_000_000
"""The three limits that hold for every key which states none of its own."""
MAX_RECORDS = 10**9
MAX_REPETITIONS = 100_000
"""Rounds, epochs or trials."""

Count = Annotated[int, Field(ge=1)]
Repetitions = Annotated[int, Field(ge=1, le=MAX_REPETITIONS)]
RecordCount = Annotated[int, Field(ge=1, le=MAX_RECORDS)]
Code = Annotated[int, Field(ge=-(2**63), le=2**63)]
"""A whole number that names something, such as a class, and counts nothing."""
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


class InMemory(str):
    """A Python object in place of a file. As text, and so in a report, it is only its name."""

    name: str
    value: Any

    def __new__(cls, value: object, name: str = "") -> Self:
        if not name:
            name = getattr(value, "__name__", "") if callable(value) else ""
            name = name.strip("<>") or type(value).__name__
        text = super().__new__(cls, f"<{name}>")
        text.name, text.value = name, value
        return text

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the object behind, since settings go to workers that have no need of it."""
        return InMemory, (None, self.name)


def _keep_object(value: object, as_text: Callable[[object], str]) -> str:
    if isinstance(value, InMemory):
        return value
    return InMemory(value) if callable(value) else as_text(value)


Reference = Annotated[str, Field(min_length=1), WrapValidator(_keep_object)]
"""A name or `file.py:name`, or from Python the object itself. `UserCode.read` takes both."""


def _add_limits(schema: Any) -> None:
    """Give every number and list in a pydantic core schema the limits that it lacks."""
    if isinstance(schema, list | tuple):
        for item in schema:
            _add_limits(item)
    elif isinstance(schema, dict):
        kind = schema.get("type")
        if kind in ("int", "float"):
            limit = MAX_INTEGER if kind == "int" else MAX_FLOAT
            if "lt" not in schema:
                schema.setdefault("le", limit)
            if "gt" not in schema:
                schema.setdefault("ge", -limit)
        elif kind == "list":
            schema.setdefault("max_length", MAX_ITEMS)
        for key, part in schema.items():
            if not isinstance(kind, str) or key != "default":
                _add_limits(part)


class Settings(BaseModel):
    """A spec's table: immutable and strictly typed, with no unknown key, NaN or infinity.

    A validator that raises `ValueError("cause. Remedy")` is shown under the table's name.
    """

    model_config = ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        if cls.__module__.startswith("fedaudit."):  # A user's own keys are theirs to limit.
            _add_limits(handler.resolve_ref_schema(schema))
        return schema
