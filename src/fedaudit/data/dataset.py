"""The records of an audit, in the one form that the rest of the product reads."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedaudit.data.store import map_array, mapped_file
from fedaudit.support.arrays import Array, Ints


@dataclass(frozen=True, eq=False)
class Dataset:
    """Records are addressed by their index. `train` and `test` share no record and no group."""

    features: Array
    """Images (N, C, H, W) as uint8, uint16 or float32, or table rows (N, F) as float32."""
    labels: Ints
    """Indices into `class_names`."""
    class_names: tuple[str, ...]
    train: Ints
    test: Ints
    fingerprint: str
    """A digest of everything above and below that can change a figure."""
    groups: Ints | None = None
    sites: Ints | None = None
    """Indices into `site_names`."""
    site_names: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What the user should know about their data. It names no record, as it enters the report."""
    store: Path | None = None
    """The folder that `features` is mapped from, if any. Mapped arrays pickle as their paths."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.features.shape[1:])

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def is_images(self) -> bool:
        return self.features.ndim == 4

    @property
    def units(self) -> Ints:
        """Each record's independent unit: its group, or else itself."""
        return np.arange(len(self)) if self.groups is None else self.groups

    def inputs(self, records: Ints) -> NDArray[np.float32]:
        """What a model is given for these records: whole-number pixels are scaled to [0, 1]."""
        return as_inputs(self.features[records])

    def in_memory(self) -> Self:
        """A copy that needs no file and pickles whole, for a cluster with no shared disk."""
        copies: dict[str, Any] = {name: np.array(getattr(self, name)) for name in self._files()}
        return replace(self, store=None, **copies)

    def __getstate__(self) -> dict[str, Any]:
        files = self._files() if self.store else {}
        values = {name: value for name, value in vars(self).items() if name not in files}
        return {"files": files, "values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays = {name: map_array(path) for name, path in state["files"].items()}
        vars(self).update(state["values"], **arrays)

    def _files(self) -> dict[str, Path]:
        return {name: path for name, value in vars(self).items() if (path := mapped_file(value))}


def as_inputs(features: Array) -> NDArray[np.float32]:
    inputs = np.array(features, dtype=np.float32)
    if features.dtype.kind == "u":
        inputs /= np.iinfo(features.dtype).max
    return inputs
