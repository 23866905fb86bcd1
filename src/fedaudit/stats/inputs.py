"""Checks the columns that statistics are computed from, and turns them into NumPy arrays."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from fedaudit.support.arrays import Array, Bools, Floats, Ints
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

_ROWS_NAMED = 5


def as_numbers(values: object, name: str, *, finite: bool = False) -> Floats:
    """Return one float for each row. Refuse NaN, and infinities too if `finite`."""
    column = _column(values, name)
    if column.dtype.kind in "biuf":
        numbers = column.astype(np.float64, copy=False)
    else:
        numbers = np.array([_number_or_nan(value) for value in column.tolist()], dtype=np.float64)
    refuse_rows(
        np.isnan(numbers), name, "NaN, missing or not a number", "Give a number in each row"
    )
    if finite:
        refuse_rows(np.isinf(numbers), name, "infinite", "Give a finite number in each row")
    return numbers


def as_flags(values: object, name: str) -> Bools:
    """Return one bool for each row, given bools or 0 and 1."""
    column = _column(values, name)
    if column.dtype == np.bool_:
        return column
    numbers = np.array([_number_or_nan(value) for value in column.tolist()], dtype=np.float64)
    refuse_rows(
        ~np.isin(numbers, (0, 1)), name, "neither 0 nor 1", "Use True and False, or 1 and 0"
    )
    return numbers.astype(np.bool_)


def as_group_codes(groups: Any, rows: int, name: str = "groups") -> Ints | None:
    """Turn any hashable labels into codes from 0 up, without gaps. None stays None."""
    if groups is None:
        return None
    # NumPy would turn a list of tuples into a matrix, and both 1 and "1" into "1".
    is_sequence = isinstance(groups, list | tuple)
    labels = np.fromiter(groups, dtype=object) if is_sequence else _column(groups, name)
    require_rows(labels, rows, name)
    if labels.dtype.kind in "biuSU":
        return np.unique(labels, return_inverse=True)[1]
    # Tensors are hashed by identity, so equal ones would fall into different groups.
    listed = [label.tolist() if hasattr(label, "detach") else label for label in labels.tolist()]
    unusable = np.array([not _is_label(label) for label in listed], dtype=np.bool_)
    refuse_rows(unusable, name, "missing or not a label", "Give each row a number or a text")
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(label, len(codes)) for label in listed], dtype=np.intp)


def scores_and_members(scores: object, members: object) -> tuple[Floats, Bools]:
    """Return the scores and the truth as arrays, or refuse a NaN or a missing side."""
    faults: list[Fault] = []
    with collect_into(faults):
        numbers = as_numbers(scores, "scores")
    with collect_into(faults):
        flags = as_flags(members, "members")
        _require_both_sides(flags)
    raise_faults(faults)
    require_rows(flags, len(numbers), "members")
    return numbers, flags


def require_rows(column: Array, rows: int, name: str) -> None:
    if len(column) != rows:
        cause = f"its length is {len(column)}, but there are {rows} records"
        raise InputError.at(name, cause, "Give one value for each record")


def refuse_rows(bad: Bools, name: str, cause: str, remedy: str) -> None:
    """Raise an error that names the first few bad rows, if there are any."""
    if not bad.any():
        return
    rows = np.flatnonzero(bad)
    named = ", ".join(map(str, rows[:_ROWS_NAMED]))
    more = f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else ""
    place = f"{name}, {'row' if len(rows) == 1 else 'rows'} {named}{more} (counting from 0)"
    raise InputError.at(place, f"the value is {cause}", remedy)


def _require_both_sides(members: Bools) -> None:
    if members.any() and not members.all():
        return
    found = (
        "no records" if not len(members) else "only members" if members[0] else "only non-members"
    )
    raise InputError.at("members", f"there are {found}", "Give both members and non-members")


def _column(values: Any, name: str) -> Array:
    if hasattr(values, "detach"):  # A tensor, which may carry gradients or a type that NumPy lacks.
        values = values.tolist()
    remedy = "Give a list, an array or a series with one value for each record"
    try:
        column = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError.at(name, "it cannot be read as a column", remedy) from error
    if column.ndim == 2 and column.shape[1] == 1:
        return column[:, 0]
    if column.ndim != 1:
        raise InputError.at(name, f"its shape is {column.shape}, which is not a column", remedy)
    return column


def _number_or_nan(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def _is_label(label: object) -> bool:
    try:
        hash(label)
        return label is not None and bool(label == label)  # NaN differs from itself.
    except TypeError:  # Unhashable, or pandas' NA, which has no truth value.
        return False
