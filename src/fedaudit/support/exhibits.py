"""Tables and plots as plain data, so that any part of an audit can show something in a report."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedaudit.support.estimate import Estimate


class Plain(BaseModel):
    """A part of a report: immutable, and strict JSON, so with no NaN and no infinity."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class _Exhibit(Plain):
    id: str
    """A stable name for scripts, such as `forgetting`."""
    title: str
    caption: str = ""
    """How to read it, in a sentence or two."""


class Table(_Exhibit):
    kind: Literal["table"] = "table"
    columns: list[str]
    rows: list[list[str | int | float | Estimate | None]]


class Series(Plain):
    name: str
    x: list[float] | list[str]
    y: list[float | None]
    low: list[float | None] | None = None
    high: list[float | None] | None = None
    marked: list[int] = Field(default_factory=list)
    """The positions of points that stand out, such as the true labels."""


class Plot(_Exhibit):
    kind: Literal["lines", "bars"] = "lines"
    x_label: str
    y_label: str
    log_x: bool = False
    log_y: bool = False
    series: list[Series]


class Picture(_Exhibit):
    """The one exhibit that may show records, and so is made only on request."""

    kind: Literal["picture"] = "picture"
    png_base64: Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")]


Exhibit = Annotated[Table | Plot | Picture, Field(discriminator="kind")]
