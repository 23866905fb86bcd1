"""The `[data]` table of a spec."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fedaudit.data.limits import MAX_CLASSES, MAX_IMAGE_SIZE, MAX_TOKENS
from fedaudit.support.settings import MAX_RECORDS, Code, Count, Reference, Settings

Name = Annotated[str, Field(min_length=1)]
DateOrder = Literal["dmy", "mdy", "ymd"]

# The keys that only some sources have a use for.
ROLE_KEYS = frozenset({"label", "id", "split", "table", "sheet", "columns", "encoding", "ignore"})
LABEL_GAP_KEYS = frozenset({"blank_labels", "uncertain_labels"})
PIXEL_KEYS = frozenset({"image_size", "channels", "window"})
COLUMN_KEYS = frozenset(
    {"features", "categorical", "categories", "missing", "standardize"}
    | {"decimal", "date_order", "inputs"}
)
MASK_KEYS = frozenset({"mask", "mask_threshold", "ignore_label"})
SOURCE_KEYS = ROLE_KEYS | LABEL_GAP_KEYS | PIXEL_KEYS | COLUMN_KEYS | MASK_KEYS
SOURCE_KEYS |= {"file", "slices", "volumes", "images", "text", "max_tokens"}


def path_of(text: str, base: Path) -> Path:
    """Return the path that a key of the table names, however Windows or a shell writes it."""
    return base / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 - never raises


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'{name!r} is not an encoding. Use a name such as "cp1251"') from None
    return name


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError) as error:
        remedy = r"Write one such as 'patient\d+'"
        raise ValueError(f"it is no regular expression: {error}. {remedy}") from None
    return text


class DataSettings(Settings):
    """Where the records are, and how to read them."""

    source: Reference
    """`"digits"`, the path of a file or folder, or `file.py:function`."""
    label: Name | Annotated[list[Name], Field(min_length=1, max_length=MAX_CLASSES)] | None = None
    """The column that the model predicts, or several. By default, the one named `label`."""
    classes: Annotated[list[str | int], Field(min_length=2, max_length=MAX_CLASSES)] | None = None
    """All the classes, in the order of the model's outputs. By default, those of the records."""
    group: str | None = None
    """The column that names a record's patient or customer, or `""` to protect single records."""
    group_pattern: Annotated[Name, Field(max_length=200), AfterValidator(_pattern)] | None = None
    """A regular expression that finds the group in each image's path, in place of `group`."""
    site: Name | None = None
    """The column that names the site which holds a record."""
    local_ids: bool = False
    """Whether each site numbers its groups itself, so that one id at two sites is two groups."""
    id: Name | None = None
    """The column that names a record. It is never a feature."""
    file: Name | None = None
    """The column of a manifest that holds the images' paths. By default, the one that does."""
    mask: Name | None = None
    """The column, array or key that holds the masks. By default, the one named like that."""
    mask_threshold: float | None = None
    """For masks with soft edges: the lowest value that is foreground."""
    ignore_label: int | Annotated[str, Field(pattern=r"^#[0-9a-fA-F]{6}$")] | None = None
    """The value or colour in the masks of pixels that are not annotated."""
    blank_labels: Name | int | None = None
    """The label that a blank cell stands for, or `"skip"` to leave such rows out."""
    uncertain_labels: Literal["unknown", "yes", "no"] | None = None
    """What -1 stands for in a label of yes and no, as in CheXpert."""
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
    slices: Count | None = None
    """How many evenly spaced slices to take from each volume. By default, one."""
    volumes: bool | None = None
    """Whether a volume is one record, whole. By default, only in segmentation with no `slices`."""
    images: bool | None = None
    """Whether arrays hold pixels. By default, the test records and the model tell."""
    text: Name | None = None
    """The column of a table that holds the text which the model is given."""
    max_tokens: Annotated[int, Field(ge=2, le=MAX_TOKENS)] = 128
    """The length at which each text is cut off."""
    features: list[Name] | None = None
    """The columns of a table that the model is given. By default, all that have no other role."""
    ignore: list[Name] = Field(default_factory=list)
    """Columns of a table that the model is not given."""
    categorical: list[Name] = Field(default_factory=list)
    """Columns to read as categories, although they hold numbers."""
    categories: dict[Name, Annotated[list[str | Code], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    """All the categories of these columns. By default, those that the records have."""
    missing: list[str] = Field(default_factory=list)
    """Further ways in which the table writes a missing value, such as `"-999"`."""
    standardize: bool | None = None
    """Whether to centre and scale numeric columns. By default, yes for a table, no for arrays."""
    keep_gaps: bool = False
    """Without scaling, give a missing number as 0, and mark it by a further input."""
    table: Name | None = None
    """The file to read, in a folder or an archive that holds several tables."""
    columns: Annotated[list[Name], Field(min_length=1)] | None = None
    """The names of the columns, for a table with no header."""
    sheet: Name | None = None
    """The sheet of an Excel workbook that has several."""
    encoding: Annotated[Name, AfterValidator(_text_encoding)] | None = None
    """The encoding of a text table, such as `"cp1251"`. By default, Unicode or Windows-1252."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a table whose numbers leave it in doubt."""
    date_order: DateOrder | None = None
    """The order of day, month and year, for a table whose dates leave it in doubt."""
    inputs: Name | None = None
    """A file from `fedaudit inputs`, which says how the table's columns become inputs."""
    for_proof: bool | None = None
    """Whether held-out records alone decide a table's inputs. By default, in arms with an ε."""

    def for_report(self) -> dict[str, Any]:
        """Return the keys as a report shows them, with the values of records only counted."""
        keys = self.model_dump(mode="json", exclude_none=True)
        keys["categories"] = {name: f"{len(own):,} listed" for name, own in self.categories.items()}
        return keys | ({"classes": f"{len(self.classes):,} listed"} if self.classes else {})

    @property
    def labels(self) -> list[str]:
        """The columns that `label` names."""
        return [self.label] if isinstance(self.label, str) else self.label or []

    @property
    def has_groups(self) -> bool:
        return bool(self.group or self.group_pattern)

    @property
    def may_fit_columns(self) -> bool:
        """Whether the source may be a table whose inputs are yet to be found from its records."""
        is_other = self.source == "digits" or self.source.lower().endswith(".npz") or self.text
        return not (self.inputs or is_other or (self.asks_for_pixels and not self.features))

    @property
    def records_per_file(self) -> int:
        return self.slices or 1

    @property
    def asks_for_pixels(self) -> bool:
        return any(getattr(self, key) for key in PIXEL_KEYS)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.group and self.group_pattern:
            raise ValueError("group and group_pattern both give the groups. Keep one")
        if self.volumes and self.slices:
            raise ValueError("volumes keeps a volume whole, and slices cuts it. Keep one")
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("window does not rise. Give the lower value first")
        if self.local_ids and not (self.has_groups and self.site):
            raise ValueError("local_ids is set without both group and site. Set them, or remove it")
        return self
