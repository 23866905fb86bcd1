"""Giving an estimator the columns that it was fitted on, from the inputs that the audit stores."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fedaudit.data.naming import GAPS, TRUTH, fold, listing, plural
from fedaudit.data.tables.encoding import ColumnEncoding, TableEncoding
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError

_PLACE = "data.features"


@dataclass(frozen=True)
class _Column:
    """One of the estimator's columns: one of the table's, or a dummy for one of its categories."""

    encoding: ColumnEncoding
    span: slice
    dummy: str | None = None
    spellings: tuple[str, ...] = ()
    """The column's categories as the estimator's own encoder learnt them, if they are text."""

    def values(self, inputs: Array) -> Any:
        """Return the column for these stored inputs."""
        values = self._decoded(inputs)
        if not self.spellings:
            return values
        # An encoder that ignores unknown values would drop another spelling without a word.
        known = {_meaning(text): text for text in self.spellings}
        known |= {text: text for text in self.spellings}
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        spelt = [known.get(value, known.get(_meaning(value), value)) for value in distinct]
        return np.array(spelt, dtype=object)[codes]

    def _decoded(self, inputs: Array) -> Any:
        own, categories = inputs[:, self.span], self.encoding.categories
        if self.encoding.kind != "category":
            is_gap = own[:, 1:].any(axis=1)
            return np.where(is_gap, np.nan, _as_written(own[:, 0]))
        chosen = np.where(own.max(axis=1) > 0, own.argmax(axis=1), -1).clip(max=len(categories))
        if self.dummy is not None:
            is_meant = [_key(name) == _key(self.dummy) for name in categories]
            return np.array([*is_meant, False], np.float64)[chosen]
        return _typed(categories, is_text=bool(self.spellings))[chosen]


@dataclass(frozen=True)
class EstimatorInputs:
    """Turns stored inputs into an estimator's: a data frame if it knows its columns' names."""

    columns: tuple[_Column, ...] = ()
    """Empty if the estimator takes the stored inputs as they are."""
    names: tuple[str, ...] = ()
    has_categoricals: bool = False
    """Whether text has to come in pandas's categorical type, as for boosted trees."""
    has_gap_marks: bool = False
    """Whether the second half of an array's row marks the gaps in the first."""

    @classmethod
    def of(
        cls, estimator: Any, width: int, encoding: TableEncoding | None, keeps_gaps: bool
    ) -> Self:
        """Match an estimator's columns with the data's. Raises `InputError` if they differ."""
        known = getattr(estimator, "feature_names_in_", None)
        names = () if known is None or known[0] == "Column_0" else tuple(map(str, known))
        has_gap_marks = keeps_gaps and encoding is None
        width //= 2 if has_gap_marks else 1
        count = getattr(estimator, "n_features_in_", width)
        own = [_Column(c, encoding.spans[c.name]) for c in encoding.columns] if encoding else []
        is_boosted = type(estimator).__module__.startswith(("xgboost", "lightgbm")) or hasattr(
            estimator, "booster"
        )
        if names and own:
            learnt = dict(_learnt_categories(estimator, ()))
            named = zip(names, _named(names, own), strict=True)
            columns = (replace(column, spellings=learnt.get(name, ())) for name, column in named)
            return cls(tuple(columns), names, is_boosted)
        if count == len(own):
            return cls(tuple(own))
        if count != width:
            cause = f"the model takes {plural(count, 'input')}, and the data gives {width}"
            remedy = "List its columns in order, or fit it on a data frame with their names"
            raise InputError.at(_PLACE, cause, remedy)
        return cls((), names, has_gap_marks=has_gap_marks)

    def __call__(self, inputs: Array) -> Any:
        rows = inputs.reshape(len(inputs), -1)
        if not self.columns:
            rows = rows.astype(np.float64)
            if self.has_gap_marks:
                numbers, marks = np.hsplit(rows, 2)
                rows = np.where(marks > 0.5, np.nan, numbers)
            return pd.DataFrame(rows, columns=list(self.names)) if self.names else rows
        frame = pd.DataFrame(dict(enumerate(column.values(rows) for column in self.columns)))
        if not self.names:
            return frame.to_numpy()
        for place, column in enumerate(self.columns):
            if self.has_categoricals and not pd.api.types.is_numeric_dtype(frame[place]):
                categories = sorted(filter(None, column.encoding.categories))
                frame[place] = pd.Categorical(frame[place], categories)
        return frame.set_axis(list(self.names), axis=1)


def _named(names: Sequence[str], columns: Sequence[_Column]) -> tuple[_Column, ...]:
    """Find each name among the table's columns, or among the dummies of `pandas.get_dummies`."""
    by_name = {_key(column.encoding.name): column for column in columns}
    by_name |= {column.encoding.name: column for column in columns}
    found = {name: by_name.get(name) or by_name.get(_key(name)) for name in names}
    for column in sorted(columns, key=lambda column: -len(column.encoding.name)):
        start = f"{_key(column.encoding.name)}_"
        for name in names:
            if (
                not found[name]
                and column.encoding.kind == "category"
                and _key(name).startswith(start)
            ):
                found[name] = _Column(column.encoding, column.span, _key(name).removeprefix(start))
    if lacking := [name for name in names if not found[name]]:
        cause = f"the model takes the columns {listing(lacking)}, which the data does not give"
        remedy = "List the model's columns, and name those with dummies in data.categorical"
        raise InputError.at(_PLACE, cause, remedy)
    return tuple(filter(None, found.values()))


def _learnt_categories(part: Any, names: Sequence[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each column that an encoder in a pipeline knows as text, with its categories."""
    if isinstance(part, list | tuple):
        for each in part:
            yield from _learnt_categories(each, names)
    elif hasattr(part, "get_params") and not isinstance(part, type):
        names = list(getattr(part, "feature_names_in_", names))
        if len(categories := getattr(part, "categories_", ())) == len(names):
            for name, own in zip(names, categories, strict=True):
                yield name, tuple(value for value in own if isinstance(value, str))
        yield from _learnt_categories(list(vars(part).values()), names)


def _meaning(value: object) -> float | str:
    """Return what two spellings of one value have in common. Every gap is the empty text."""
    if (text := fold(str(value))) in GAPS:
        return ""
    try:
        return float(text)
    except ValueError:
        return text


def _as_written(numbers: Array) -> Array:
    """Undo the rounding to float32 of short decimals, which may lie on a tree's threshold."""
    exact = numbers.astype(np.float64)
    scale = 10.0 ** np.clip(6 - np.floor(np.log10(np.abs(exact) + 1e-16)), 0, 22)
    short = np.rint(exact * scale) / scale
    return np.where(short.astype(np.float32) == numbers, short, exact)


def _typed(categories: Sequence[str], *, is_text: bool) -> Array:
    """Return categories as pandas reads them from a file, with NaN for a gap and at the end."""
    names = np.array([name or np.nan for name in (*categories, "")], dtype=object)
    if is_text:
        return names
    if {fold(name) for name in categories} - {""} <= {"true", "false"}:
        return np.array([TRUTH.get(fold(str(name)), np.nan) for name in names], np.float64)
    try:
        return names.astype(np.float64)
    except ValueError:
        return names


def _key(name: str) -> str:
    """Return a name as it is compared. LightGBM writes a space as an underscore."""
    return re.sub(r"\s", "_", fold(name))
