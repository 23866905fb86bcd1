"""A site's own dataset, model and loss, in the form that private training takes."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fedaudit.data.copies import record_digests
from fedaudit.data.naming import as_text, id_key
from fedaudit.federation.client_dataset import ClientDataset
from fedaudit.federation.plain import augmented_batch
from fedaudit.federation.training import LocalTraining
from fedaudit.models.factory import as_array
from fedaudit.models.outputs import as_outputs
from fedaudit.privacy.gradients.clipper import Loader
from fedaudit.privacy.gradients.passes import Batch
from fedaudit.privacy.objective import Loss, TaskLoss, as_batch
from fedaudit.privacy.site_spec import TrainerSpec
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import global_states, seeded_globals
from fedaudit.tasks.registry import task_class

_TARGET_KEYS = ("labels", "label", "target", "y", "mask")
_BLOCK_RECORDS = 64
_PAIRS = "Make each item a pair (input, target) of tensors, or a dict with a 'label'"


def require_indexable(dataset: object) -> None:
    if isinstance(dataset, DataLoader):
        cause = "it is a DataLoader, and the trainer has to draw the batches itself"
        raise InputError.at("dataset", cause, "Pass the loader's .dataset")
    can_draw = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not can_draw or isinstance(dataset, IterableDataset | Mapping | Tensor | np.ndarray):
        cause = f"it is a {type(dataset).__name__}, whose records cannot be drawn one by one"
        raise InputError.at("dataset", cause, "Pass a Dataset, such as TensorDataset(x, y)")


def unwrapped(dataset: Any) -> Any:
    """Return a `Subset` of prepared records as prepared records, which know their groups."""
    if type(dataset) is Subset and isinstance(whole := unwrapped(dataset.dataset), ClientDataset):
        positions = np.array([int(at) for at in dataset.indices], dtype=np.int64)
        return replace(whole, records=whole.records.take(positions))
    return dataset


def group_keys(groups: Any, records: int) -> list[Hashable]:
    """Return each record's group as a plain value. Raise `InputError` if one has none."""
    import pandas as pd

    remedy = "Give one id for each record, in the dataset's order"
    listed = groups.tolist() if hasattr(groups, "tolist") else groups
    if not isinstance(listed, Sequence) or isinstance(listed, str):
        raise InputError.at("groups", f"it is a {type(groups).__name__}", remedy)
    # A tensor is hashed by identity, which would split every patient into single records.
    keys = [key.tolist() if hasattr(key, "tolist") else key for key in listed]
    keys = [tuple(key) if isinstance(key, list) else key for key in keys]
    if len(keys) != records:
        raise InputError.at("groups", f"it has {len(keys):,} ids for {records:,} records", remedy)
    parts = (part for key in keys for part in (key if isinstance(key, tuple) else [key]))
    if any(not isinstance(part, Hashable) or pd.isna(part) for part in parts):
        raise InputError.at("groups", "the id of some record is missing", remedy)
    return [tuple(map(_spelt, key)) if isinstance(key, tuple) else _spelt(key) for key in keys]


def _spelt(key: object) -> str:
    """Return one spelling for 7, 7.0 and "007", which would otherwise split a patient."""
    return id_key(as_text(key))


class ItemReader:
    """Reads a dataset one item at a time, so that no record is encoded by another.

    An item is a tuple that ends with the target, or a dict with the target under a usual name.
    """

    def __init__(self, dataset: Any, model: nn.Module) -> None:
        self._dataset, self._like = dataset, next(p for p in model.parameters() if p.requires_grad)
        first = dataset[0]
        self._keys: list[str] = []
        if isinstance(first, Mapping):
            target = next((key for key in _TARGET_KEYS if key in first), None)
            self._keys = [key for key in first if key != target and _is_numeric(first[key])]
            if target is None or not self._keys:
                raise InputError.at("dataset", "an item has no input, or no target", _PAIRS)
            self._keys.append(target)
        elif not isinstance(first, tuple | list) or len(first) < 2:
            raise InputError.at("dataset", f"an item is a {type(first).__name__}", _PAIRS)
        elif len(first) == 2 and isinstance(first[0], Mapping):
            self._keys = [*first[0], "target"]
        self.has_own_loss = "input_ids" in self._keys and self._keys[-1] == "labels"
        """Whether the items are those of transformers, whose models work out their own loss."""

    def read(self, positions: Ints) -> list[Batch]:
        """Return these records as one batch or, if they differ in shape, as a batch each."""
        if (tensors := _rows_of(self._dataset, positions)) is not None:
            return [tuple(map(self._tensor, tensors))]
        records = [tuple(map(self._tensor, self._values(at))) for at in positions.tolist()]
        if len({tuple((part.shape, part.dtype) for part in own) for own in records}) == 1:
            return [tuple(map(torch.stack, zip(*records, strict=True)))]
        return [tuple(part[None] for part in own) for own in records]

    def content_keys(self) -> list[Hashable]:
        """Return a key for each record that only its exact copies share."""
        count = len(self._dataset)
        blocks = np.split(np.arange(count), range(_BLOCK_RECORDS, count, _BLOCK_RECORDS))
        before, keys = global_states(), []
        for block in blocks:
            keys += self._digests(block)
            if global_states() != before:
                # A random transform would tell copies apart, unless each meets the same draws.
                return [key for at in range(count) for key in self._seeded_digests(at)]
        return keys

    def _digests(self, positions: Ints) -> list[Hashable]:
        arrays = ([as_array(part) for part in batch] for batch in self.read(positions))
        return [digest for parts in arrays for digest in record_digests(parts)]

    def _seeded_digests(self, position: int) -> list[Hashable]:
        with seeded_globals(0):
            return self._digests(np.array([position]))

    def loader(self, training: LocalTraining, has_masks: bool, rng: np.random.Generator) -> Loader:
        def prepared(batch: Batch) -> Batch:
            *inputs, targets = (part.to(self._like.device) for part in batch)
            return as_batch(
                *augmented_batch(tuple(inputs), targets, training.augment, has_masks, rng)
            )

        return lambda positions: list(map(prepared, self.read(positions)))

    def runner(self, *, with_labels: bool) -> Callable[[nn.Module, Batch], Any]:
        """Return the function that calls a model on one record."""
        keys = self._keys

        def run(model: nn.Module, record: Batch) -> Any:
            if with_labels:
                return model(**dict(zip(keys, record, strict=True)))
            inputs = record[:-1]
            if keys and len(inputs) > 1:
                return model(**dict(zip(keys[:-1], inputs, strict=True)))
            outputs = model(*inputs)
            # A model that ends in squeeze() drops the axis of a batch of one.
            is_squeezed = isinstance(outputs, Tensor) and outputs.shape[:1] != (1,)
            return outputs[None] if is_squeezed else outputs

        return run

    def _values(self, position: int) -> Sequence[Any]:
        """Return an item's inputs and then its target."""
        item = self._dataset[position]
        if isinstance(item, Mapping):
            return [item[key] for key in self._keys]
        if self._keys:
            return [*(item[0][key] for key in self._keys[:-1]), item[1]]
        is_nested = isinstance(item[0], tuple | list) and np.ndim(item[0][0]) > 0
        return [*item[0], *item[1:]] if is_nested and not isinstance(item[0][0], list) else item

    def _tensor(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            if not _is_numeric(value):
                raise InputError.at("dataset", f"an item holds a {type(value).__name__}", _PAIRS)
            value = torch.from_numpy(np.array(value))
        tensor: Tensor = value.detach() if value.requires_grad else value
        return tensor.to(self._like.dtype) if tensor.dtype == torch.float64 else tensor


class OwnLoss:
    """A user's loss on a batch of one record, with any reduction."""

    def __init__(self, loss: Loss) -> None:
        if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
            cause = "it has weights that train, and they are not part of the model"
            raise InputError.at("loss", cause, "Move them into the model, or freeze them")
        if not callable(loss) or isinstance(loss, type):
            raise InputError.at("loss", f"it is {loss!r}", "Give a function loss(outputs, targets)")
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and loss.weight is not None:
            # Their mean divides by the weights, which would cancel that of a single record.
            loss = copy.copy(loss)
            loss.reduction = "sum" if loss.reduction == "sum" else "none"
        self.loss = loss

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        return self.loss(outputs, targets).mean()[None]


def returned_loss(outputs: Any, targets: Tensor) -> Tensor:
    loss: Tensor = outputs["loss"]
    return loss[None]


def task_loss(spec: TrainerSpec, training: LocalTraining) -> Loss:
    """Return the loss of the spec's task, for a model whose width only its outputs show."""
    kind, tasks = task_class(spec.task, spec.base), dict[int, TaskLoss]()
    has_classes = kind.reads in ("class", "mask")

    def loss(returned: Any, targets: Tensor) -> Tensor:
        outputs = _predictions(returned)
        if kind.reads == "tokens":
            return TaskLoss(kind(()))(outputs, _next_tokens(targets))
        outputs = outputs[:, None] if outputs.ndim == 1 else outputs
        width = max(outputs.shape[1], 2 if has_classes else 1)
        if width not in tasks:
            task = kind([str(number) for number in range(width)])
            task = task.weighted(training.class_weights, lambda: np.zeros(0))
            tasks[width] = TaskLoss(task.smoothed(training.label_smoothing))
        if not has_classes:
            return tasks[width](outputs, targets.to(outputs.dtype).reshape(outputs.shape))
        if targets.is_floating_point():
            cause = f"the targets are not whole numbers, as the task '{kind.name}' needs"
            raise InputError.at("dataset", cause, "Pass loss=, or name another task in [task]")
        logits = as_outputs(outputs, (1, width, *outputs.shape[2:]), has_classes=True)
        return tasks[width](logits, targets.long().reshape(1, *outputs.shape[2:]))

    return loss


def _predictions(returned: Any) -> Tensor:
    if isinstance(returned, Mapping):
        returned = [returned[key] for key in ("logits", "out", "output") if key in returned]
    outputs = returned[0] if isinstance(returned, tuple | list) and returned else returned
    if not isinstance(outputs, Tensor):
        cause = "it returns no tensor of predictions"
        raise InputError.at("model", cause, "Return the logits, or pass a loss= that reads them")
    return outputs


def _next_tokens(ids: Tensor) -> Tensor:
    return nn.functional.pad(ids[:, 1:].long().clamp(min=-1), (0, 1), value=-1)


def _rows_of(dataset: object, positions: Ints) -> list[Tensor] | None:
    """Return these records at once, if the dataset does nothing but look them up in tensors."""
    if type(dataset) is Subset:
        return _rows_of(dataset.dataset, np.array([int(dataset.indices[at]) for at in positions]))
    if type(dataset) is TensorDataset:
        return [tensor[torch.from_numpy(positions)] for tensor in dataset.tensors]
    return None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, Tensor | int | float):
        return True
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value[:1]))
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
