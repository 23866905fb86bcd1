"""Data frames and dicts of arrays, which are read exactly as the files that would hold them."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedaudit.data.naming import as_text
from fedaudit.data.sources.tree import Archive
from fedaudit.data.store import Store
from fedaudit.support.arrays import Array, write_npz
from fedaudit.support.errors import InputError

PLACE = "data.source"


def is_frame(value: object) -> bool:
    """Tell whether the source is a table of pandas, Polars, PyArrow or the like."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")


def named_arrays(value: object) -> Mapping[Any, Any] | None:
    """Return a dict of arrays, or the pair (x, y) as one, or None if it holds no arrays."""
    if isinstance(value, Mapping):
        return value
    parts = value if isinstance(value, tuple | list) else [value]
    if is_frame(value) or not any(hasattr(part, "__array__") for part in parts[:1]):
        return None
    if is_frame(parts[0]):
        remedy = "Give one frame that has the label as a column, as in x.assign(label=y)"
        raise InputError.at(PLACE, "it has a data frame among other things", remedy)
    if len(parts) != 2:
        remedy = 'Give the pair (x, y), or a dict such as {"x": x, "y": y, "group": patients}'
        raise InputError.at(PLACE, "it does not say which array holds the labels", remedy)
    return dict(zip("xy", parts, strict=True))


def as_parquet(frame: Any) -> bytes:
    import pandas as pd
    import pyarrow.parquet

    content = io.BytesIO()
    try:
        table = _from_pandas(frame) if isinstance(frame, pd.DataFrame) else pyarrow.table(frame)
        pyarrow.parquet.write_table(table, content, compression="none")
    except (pyarrow.ArrowException, ValueError, TypeError) as error:
        remedy = "Give each column a name of its own, and numbers, text or dates"
        raise InputError.at(PLACE, f"the data frame cannot be read: {error}", remedy) from None
    return content.getvalue()


@contextmanager
def as_npz(arrays: Mapping[Any, Any], store: Store) -> Iterator[Archive]:
    with store.scratch() as file:
        with store.writing():
            write_npz(file, {str(name): _array(name, value) for name, value in arrays.items()})
        with zipfile.ZipFile(file) as archive:
            yield Archive(Path(PLACE), archive)


def _from_pandas(frame: Any) -> Any:
    """Convert a frame. A named index becomes a column, and an unnamed one is dropped."""
    import pyarrow

    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    columns = [_column(column) for _, column in frame.items()]
    return pyarrow.table(columns, names=list(map(str, frame.columns)))


def _column(column: Any) -> Any:
    import pyarrow

    with suppress(pyarrow.ArrowException):
        array = pyarrow.array(column, from_pandas=True)
        if not isinstance(getattr(array, "dictionary", array), pyarrow.ExtensionArray):
            return array
    # Numbers mixed with text, or the intervals of `pd.cut`.
    return pyarrow.array(column.astype(object).map(as_text, na_action="ignore"), from_pandas=True)


def _array(name: object, value: Any) -> Array:
    try:
        if hasattr(value, "detach"):
            value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        array = np.asarray(value)
        if array.dtype.hasobject:  # As pandas gives its columns of text.
            array = np.array(array.tolist())
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.hasobject:
        remedy = "Give an array or tensor of numbers or text, with a row for each record"
        raise InputError.at(PLACE, f"'{name}' is not an array, or has values missing", remedy)
    return array
