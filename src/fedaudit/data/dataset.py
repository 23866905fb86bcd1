"""The records of an audit, in the one form that the rest of the product reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from fedaudit.data.coded_rows import CodedRows
from fedaudit.data.store import digest_of, map_array, mapped_file
from fedaudit.support.arrays import Array, Ints

if TYPE_CHECKING:
    from fedaudit.data.items import ItemForm
    from fedaudit.data.tables.encoding import TableEncoding

TargetKind = Literal["class", "flags", "numbers", "mask", "tokens"]
"""What a task asks of the readers, and so what `Dataset.targets` holds for N records.

class: None, as the targets are the `labels`. flags: (N, labels) float32 of 0 and 1, with NaN for
unknown. numbers: (N, columns) float32. mask: (N, ...) class indices. tokens: (N, length) token ids.
"""


@dataclass(frozen=True, eq=False)
class Dataset:
    """An audit's records, by their index. `train` and `test` share no record and no group."""

    features: Array
    """(N, ...). Unsigned integers are pixels, signed ones are ids or codes, the rest is float32.

    For a large table with many categories, it is a `CodedRows`: index it by rows, never whole.
    """
    labels: Ints
    """Indices into `class_names`: the classes or, beside `targets`, the strata to report by."""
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
    targets: Array | None = None
    """What the model has to predict, unless that is the `labels`. See `TargetKind`."""
    target_names: tuple[str, ...] = ()
    """The columns of `targets`, or the classes of a mask."""
    extra_features: tuple[Array, ...] = ()
    """Further inputs of the model, such as the columns beside an image. Each is (N, ...)."""
    fitted_on_training: tuple[str, ...] = ()
    """What training records decided about how all are encoded, and the remedy. It voids any ε."""
    encoding: "TableEncoding | None" = None
    """How a table's columns became the inputs."""
    blurred_share: float = 0.0
    """The share of training units with a category that has no input of its own."""
    target_scale: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The means and the deviations by which `data.inputs` scales a regression's targets."""
    table_rows: Ints | None = None
    """Each record's place among the rows of its table."""
    positions: Ints | None = None
    """Each record's place in its source's catalogue."""
    planted: Ints | None = None
    """Made-up records in neither `train` nor `test`, which the membership game trains on too."""
    secret_digits: tuple[int, ...] = ()
    """The tokens for 0 to 9, in which those records end."""
    item_form: "ItemForm | None" = None
    """The form of the items, if the records came from a PyTorch dataset."""
    item_outlines: Array | None = None
    """What else each of those items holds, as bytes. None if it is the same in all."""
    parted_people: str = ""
    """What shows that one person's records are in several units, and the remedy."""
    other_task: str = ""
    """What shows that the classes are the targets of another task, and the remedy."""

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
        return self.features.ndim == 4 and self.features.dtype.kind != "i"

    @property
    def units(self) -> Ints:
        """Each record's independent unit: its group, or else itself."""
        return np.arange(len(self)) if self.groups is None else self.groups

    @property
    def stored_bytes(self) -> int:
        """The size of the inputs and the targets, which the processes of a machine share."""
        arrays = (self.features, *self.extra_features, self.targets)
        return sum(array.nbytes for array in arrays if array is not None)

    def inputs(self, records: Ints) -> Array:
        """Return a model's first input for these records."""
        return as_inputs(self.features[records])

    @property
    def groups_at_several_sites(self) -> int:
        if self.groups is None or self.sites is None:
            return 0
        width = len(self.site_names)
        return int((np.bincount(np.unique(self.groups * width + self.sites) // width) > 1).sum())

    def features_of(self, records: Ints) -> Array:
        """Return these records as stored, with all their inputs."""
        return packed([source[records] for source in (self.features, *self.extra_features)])

    def targets_of(self, records: Ints) -> Array:
        return np.asarray((self.labels if self.targets is None else self.targets)[records])

    def made_up(self, features: Array, targets: Array, extra: Sequence[Array] = ()) -> "Dataset":
        """Return other records for the same task, all of them for training."""
        rows, has_classes = np.arange(len(features)), self.targets is None
        return Dataset(
            features,
            targets if has_classes else np.zeros_like(rows),
            self.class_names if has_classes else ("all",),
            train=rows,
            test=rows[:0],
            fingerprint=digest_of(self.fingerprint, features, targets, *extra),
            targets=None if has_classes else targets,
            target_names=self.target_names,
            extra_features=tuple(extra),
        )

    def in_memory(self) -> Self:
        """Return a copy that needs no file and pickles whole, for a cluster with no shared disk."""
        copies: dict[str, Any] = {name: np.array(getattr(self, name)) for name in self._files()}
        if isinstance(self.features, CodedRows):
            copies["features"] = self.features.in_memory()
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


def as_inputs(features: Array) -> Array:
    """Return a copy for a model: pixels in [0, 1], ids as int64, and all else as float32."""
    if features.dtype.kind == "i":
        return np.array(features, dtype=np.int64)
    inputs = np.array(features, dtype=np.float32)
    if features.dtype.kind == "u":
        inputs /= np.iinfo(features.dtype).max
    return inputs


def packed(inputs: Sequence[Array]) -> Array:
    """Pack several inputs into one structured array, so that records can be sliced and joined."""
    if len(inputs) == 1:
        return inputs[0]
    fields = [(f"input{n}", part.dtype, part.shape[1:]) for n, part in enumerate(inputs)]
    features = np.empty(len(inputs[0]), fields)
    for whole, part in zip(separated(features), inputs, strict=True):
        whole[...] = part
    return features


def separated(features: Array) -> list[Array]:
    """Return the inputs in an array from `packed`."""
    return [features[name] for name in features.dtype.names or ()] or [features]
