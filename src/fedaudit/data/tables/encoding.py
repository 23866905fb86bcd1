"""How a table's columns become a model's inputs, as plain data that sites can agree on."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, compress
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedaudit.data.limits import MAX_CATEGORIES
from fedaudit.data.naming import category_keys, name_categories
from fedaudit.data.store import digest_of
from fedaudit.data.tables.columns import Cells, ColumnKind, Notation
from fedaudit.support.arrays import Array, Bools, Floats, Ints

_MOST_DEVIATIONS = 100
_SPARE_FOR_EACH_RARE = 8
"""Four times as many records are trained on as held out, and half of the inputs stay free."""


class ColumnEncoding(BaseModel):
    """One column's inputs: its number if it has one, then its categories, then the spare ones.

    Any other category is hashed, so that it reaches the model without being listed. It sets one of
    the spare inputs or, if there are none, one of the others, to a negative value of its own.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    kind: ColumnKind
    unit: str = ""
    centre: float = 0.0
    scale: Annotated[float, Field(gt=0)] | None = None
    """None leaves the numbers as they are."""
    categories: tuple[str, ...] = ()
    """Among numbers, these are words such as `not done`. The empty text is a gap."""
    spare: Annotated[int, Field(ge=0, le=MAX_CATEGORIES)] = 0
    closed: bool = False
    """Whether the spec listed the categories, so that any other is refused."""

    @model_validator(mode="after")
    def _has_inputs(self) -> Self:
        if not self.width:
            raise ValueError("the column has no categories. List them")
        return self

    @property
    def notation(self) -> Notation:
        return Notation(self.kind, self.unit)

    @property
    def width(self) -> int:
        return int(self.kind != "category") + len(self.categories) + self.spare

    def codes(self, texts: tuple[str, ...]) -> tuple[Ints, Array]:
        """Return the input that each of these texts sets among the column's, and to what value."""
        first = int(self.kind != "category")
        if self.closed:
            keys: dict[str, float | str] = {text: text for text in (*self.categories, *texts)}
        else:
            keys = category_keys((*self.categories, *texts), self.categories)
        known = {keys[text]: first + at for at, text in enumerate(self.categories)}
        places, values = np.zeros(len(texts), np.int32), np.zeros(len(texts), np.float32)
        for at, text in enumerate(texts):
            if keys[text] in known:
                places[at], values[at] = known[keys[text]], 1
            elif text or (self.kind == "category" and not self.closed):
                places[at], values[at] = self._hashed(keys[text])
        return places, values

    def scaled(self, numbers: Floats) -> Floats:
        """Return the numbers as the model is given them."""
        if self.scale is None:
            return numbers
        return np.clip((numbers - self.centre) / self.scale, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def _hashed(self, key: float | str) -> tuple[int, float]:
        digest = hashlib.sha256(repr(key).encode()).digest()
        choice, share = int.from_bytes(digest[:8]), int.from_bytes(digest[8:12]) / 2**32
        return self.width - 1 - choice % (self.spare or self.width), -1 - share / 2


class TableEncoding(BaseModel):
    """The inputs of a table's columns, in the order in which the model is given them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    columns: Annotated[tuple[ColumnEncoding, ...], Field(min_length=1)]

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each column's inputs lie in a row."""
        ends = accumulate(column.width for column in self.columns)
        return {
            c.name: slice(end - c.width, end) for c, end in zip(self.columns, ends, strict=True)
        }

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def digest(self) -> str:
        """Equal wherever the same row becomes the same inputs."""
        return digest_of(self.model_dump(mode="json"))


class ColumnCoder:
    """An encoding applied to a column's cells, which codes any of its rows on demand."""

    def __init__(self, encoding: ColumnEncoding, cells: Cells) -> None:
        self._encoding, self._cells = encoding, cells
        self._places, self._values = encoding.codes(cells.texts.names)

    def coded(self, rows: Ints) -> tuple[Ints, Array]:
        """Return the input that each of these rows sets among the column's, and to what value."""
        texts = self._cells.texts.indices[rows]
        if self._cells.numbers is None:
            return self._places[texts], self._values[texts]
        numbers = self._encoding.scaled(self._cells.numbers[rows])
        is_text = np.isnan(numbers)
        return self._places[texts] * is_text, np.where(is_text, self._values[texts], numbers)

    def is_unlisted(self, rows: Ints) -> Bools:
        """Tell which of these rows have a category that the encoding does not list."""
        unlisted: Bools = self._values[self._cells.texts.indices[rows]] < 0
        return unlisted

    def is_blurred(self, rows: Ints) -> Bools:
        """Tell which of these rows have an unlisted category whose input is not theirs alone."""
        texts = self._cells.texts.indices[rows]
        present = np.unique(texts)
        codes = set(
            zip(self._places[present].tolist(), self._values[present].tolist(), strict=True)
        )
        users = np.bincount([place for place, _ in codes], minlength=self._encoding.width)
        is_shared: Bools = users[self._places[texts]] > 1
        return self.is_unlisted(rows) & (is_shared | (not self._encoding.spare))


def fit_column(
    name: str, cells: Cells, held_out: Ints, seen: Ints, *, is_scaled: bool
) -> ColumnEncoding:
    """Return an encoding in which each category of some rows has an input of its own.

    Args:
        name: The column's header.
        cells: Its cells.
        held_out: The rows that give the centre and the scale, and show whether numbers have gaps.
        seen: The rows that give the categories.
        is_scaled: Whether to centre and scale numbers.
    """
    texts, notation = cells.texts, cells.notation
    present = [texts.names[at] for at in np.unique(texts.indices[seen]).tolist()]
    centre, scale = 0.0, None
    if cells.numbers is not None:
        numbers = cells.numbers[held_out]
        has_gaps = (np.isnan(numbers) & ~cells.is_word[held_out]).any()
        present = [*([""] if has_gaps else []), *filter(None, present)]
        centre, scale = _moments(numbers) if is_scaled else (centre, scale)
    categories = name_categories(sorted(present)).names
    return ColumnEncoding(
        name=name,
        kind=notation.kind,
        unit=notation.unit,
        centre=centre,
        scale=scale,
        categories=categories,
    )


def with_spare_inputs(
    encoding: ColumnEncoding, cells: Cells, held_out: Ints, units: Ints
) -> ColumnEncoding:
    """Replace the categories that one held-out person has by spare inputs for unlisted ones.

    How many categories were seen just once tells how many more there are to see (Good, 1953).
    `units` names the person of each of the `held_out` rows.
    """
    if not any(encoding.categories):
        return encoding
    places, _ = ColumnCoder(encoding, cells).coded(held_out)
    holders = np.bincount(np.unique([places, units], axis=1)[0], minlength=encoding.width)
    holders = holders[-len(encoding.categories) :].tolist()
    is_kept = [
        count > 1 or not name for name, count in zip(encoding.categories, holders, strict=True)
    ]
    spare = min(_SPARE_FOR_EACH_RARE * is_kept.count(False), MAX_CATEGORIES)
    kept = tuple(compress(encoding.categories, is_kept))
    return encoding.model_copy(update={"categories": kept, "spare": spare})


def standardized(values: Floats, is_test: Bools) -> Iterator[Floats]:
    """Yield an array's column centred and scaled, and then its gaps if test records have any."""
    centre, scale = _moments(values[is_test])
    encoding = ColumnEncoding(name="", kind="number", centre=centre, scale=scale)
    yield np.nan_to_num(encoding.scaled(values))
    if np.isnan(values[is_test]).any():
        yield np.isnan(values).astype(np.float64)


def _moments(numbers: Floats) -> tuple[float, float]:
    known = numbers[~np.isnan(numbers)]
    centre = float(known.mean()) if known.size else 0.0
    # The mean of equal numbers is not always that number, so their deviation may not be 0.
    spread = float(known.std()) if known.size and np.ptp(known) else abs(centre)
    return centre, spread or 1.0
