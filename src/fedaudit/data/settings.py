"""The `[data]` table of a spec."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedaudit.data.limits import MAX_IMAGE_SIZE
from fedaudit.support.settings import MAX_RECORDS, Code, Count, Reference, Settings

Name = Annotated[str, Field(min_length=1)]

# The keys that only some sources have a use for.
ROLE_KEYS = frozenset({"label", "id", "split", "sheet", "encoding", "ignore"})
PIXEL_KEYS = frozenset({"image_size", "channels", "window"})
COLUMN_KEYS = frozenset(
    {"features", "categorical", "categories", "missing", "standardize", "decimal"}
)
SOURCE_KEYS = ROLE_KEYS | PIXEL_KEYS | COLUMN_KEYS | {"file", "slices"}


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'{name!r} is not an encoding. Use a name such as "cp1251"') from None
    return name


class DataSettings(Settings):
    """Where the records are, and how to read them."""

    source: Reference
    """`"digits"`, the path of a file or folder, or `file.py:function`."""
    label: Name | None = None
    """The column of a table or manifest that holds the class. By default, the one named `label`."""
    group: Name | None = None
    """The column that names a record's patient or customer. A group is in or out as a whole."""
    site: Name | None = None
    """The column that names the site which holds a record."""
    local_ids: bool = False
    """Whether each site numbers its groups itself, so that one id at two sites is two groups."""
    id: Name | None = None
    """The column that names a record. It is never a feature."""
    file: Name | None = None
    """The column of a manifest that holds the images' paths. By default, the one that does."""
    split: Name | None = None
    """The column that marks each record as `train` or `test`."""
    limit: Annotated[int, Field(ge=2, le=MAX_RECORDS)] | None = None
    """The most records to use, test records included."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of records held out, where the source has no test split of its own."""
    image_size: Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)] | None = None
    """The side of the square to which images are scaled."""
    channels: Literal[1, 3] | None = None
    """1 for grey or 3 for colour. By default, colour if any image has some."""
    window: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The values that become black and white, in images of more than 8 bits."""
    slices: Count = 1
    """How many evenly spaced slices to take from each volume."""
    features: list[Name] | None = None
    """The columns of a table that the model is given. By default, all that have no other role."""
    ignore: list[Name] = Field(default_factory=list)
    """Columns of a table that the model is not given."""
    categorical: list[Name] = Field(default_factory=list)
    """Columns to read as categories, although they hold numbers."""
    categories: dict[Name, Annotated[list[str | Code], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    """All the categories of these columns. By default, those that the test records have."""
    missing: list[str] = Field(default_factory=list)
    """Further ways in which the table writes a missing value, such as `"-999"`."""
    standardize: bool | None = None
    """Whether to centre and scale numeric columns. By default, yes for a table, no for arrays."""
    sheet: Name | None = None
    """The sheet of an Excel workbook that has several."""
    encoding: Annotated[Name, AfterValidator(_text_encoding)] | None = None
    """The encoding of a text table, such as `"cp1251"`. By default, Unicode or Windows-1252."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a table whose numbers leave it in doubt."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("window does not rise. Give the lower value first")
        if self.local_ids and not (self.group and self.site):
            raise ValueError("local_ids is set without both group and site. Set them, or remove it")
        return self
