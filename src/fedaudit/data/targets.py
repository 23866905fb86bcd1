"""What a model is trained to predict: classes in their order, flags or numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.data.naming import Named, listed_places, listing
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError

_QUARTERS = ("lowest quarter", "second quarter", "third quarter", "highest quarter")


@dataclass(frozen=True, eq=False)
class Targets:
    """The targets of a task that does not give each record one class."""

    values: Array
    """(records, columns) as float32: numbers, or flags of 0 and 1 with NaN for unknown."""
    names: tuple[str, ...]
    are_found: bool = False
    """Whether the names were collected from the records, as those of `Edema|Mass` are."""

    @property
    def are_flags(self) -> bool:
        return bool((np.isin(self.values, (0, 1)) | np.isnan(self.values)).all())

    def strata(self) -> Named:
        """Return kinds of record to split and report by, in place of classes.

        With flags, that is a record's rarest label. With numbers, it is the quarter that the
        first of them falls in. No name holds a value, since the names go into the report.
        """
        if self.are_flags:
            is_set = self.values == 1
            rarity = np.where(is_set, is_set.sum(axis=0), np.inf)
            kinds = np.where(is_set.any(axis=1), rarity.argmin(axis=1), len(self.names))
            names = (*self.names, "no label")
        else:
            first = self.values[:, 0]
            kinds, names = np.searchsorted(np.quantile(first, (0.25, 0.5, 0.75)), first), _QUARTERS
        present, indices = np.unique(kinds, return_inverse=True)
        return Named(indices, tuple(names[kind] for kind in present))


def in_order(labels: Named, classes: Sequence[str | int], key: str) -> Named:
    """Return the labels as indices into the classes that a spec lists under `key`."""
    names = tuple(map(str, classes))
    if len(set(listed_places(names, names).values())) < len(names):
        raise InputError.at(key, "it names a class twice", "Give each output's label")
    places = listed_places(labels.names, names)
    if unknown := [f"'{name}'" for name in labels.names if name not in places]:
        cause = f"it lacks {listing(unknown)}, which records have"
        raise InputError.at(key, cause, "Spell the labels as the records do")
    return Named(np.array([places[name] for name in labels.names])[labels.indices], names)
