"""A PyTorch dataset, or a training and a test one, given as it is or by a user's function."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fedaudit.data.images.pixels import resized, with_channels
from fedaudit.data.images.raster import pixels_of
from fedaudit.data.naming import as_text, name_values, number_ids
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.arrays import ArrayFeatures, LazyArray, class_labels
from fedaudit.data.sources.catalogue import FEATURE_KEYS, LABEL_KEYS, TEST, TRAINING, Catalogue
from fedaudit.data.store import Store, check_decoded_size
from fedaudit.support.arrays import Array
from fedaudit.support.dependencies import files_read
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.usercode import UserCode

_ITEM_FORMS = 'Make each item (input, label), or (input, label, {"patient": ..., "site": ...})'


@contextmanager
def open_python_dataset(
    code: UserCode, settings: DataSettings, store: Store
) -> Iterator[Catalogue]:
    """Every item is read once, since a dataset has no other way to tell its labels."""
    with store.scratch() as file:
        collector = _ItemCollector(file, settings, code.place)
        # A random split or transform in the user's code must come out alike in every run.
        # The records are keyed by content, so the files that they come from need no tracking.
        with seeded_globals(0), store.writing(), files_read():
            for is_test, item in _items(code):
                collector.add(item, is_test)
        yield collector.catalogue()


def _items(code: UserCode) -> Iterator[tuple[bool, Any]]:
    function = code.load()
    try:
        made = function() if callable(function) else function
        for is_test, part in enumerate(made if _is_pair(made) else [made]):
            dataset: Any = part.dataset if isinstance(part, DataLoader) else part
            is_indexed = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
            items = map(dataset.__getitem__, range(len(dataset))) if is_indexed else dataset
            for item in items:
                yield bool(is_test), item
    except (Exception, SystemExit) as error:
        raise code.blame(error, f"reading the dataset from {code.name}") from None


def _is_pair(made: object) -> bool:
    """`random_split` gives its two parts as a list, but a list may also hold two items."""
    if isinstance(made, list) and not all(isinstance(part, Dataset) for part in made):
        return False
    return isinstance(made, tuple | list) and len(made) == 2


class _ItemCollector:
    """Writes each item's input to a file, so that the data set need not fit in memory."""

    def __init__(self, file: IO[bytes], settings: DataSettings, place: str) -> None:
        self._file, self._settings, self._place = file, settings, place
        self._first: Array | None = None
        self._labels: list[Array] = []
        self._is_test: list[bool] = []
        self._ids: dict[str, list[str]] = {"group": [], "site": []}

    def add(self, item: Any, is_test: bool) -> None:
        features, label, facts = self._unpack(item)
        inputs = self._array(features)
        first = self._first = inputs if self._first is None else self._first
        if (inputs.shape, inputs.dtype) != (first.shape, first.dtype):
            raise self._error(
                f"has an input of {inputs.dtype} {inputs.shape}, "
                f"and the first has {first.dtype} {first.shape}",
                "Give all inputs one shape and type",
            )
        self._file.write(inputs.tobytes())
        check_decoded_size(1, self._file.tell())
        for role, ids in self._ids.items():
            if key := getattr(self._settings, role):
                if facts.get(key) is None:
                    raise self._error(f"has no '{key}' for data.{role}", _ITEM_FORMS)
                value = facts[key]
                ids.append(as_text(value.item() if getattr(value, "shape", None) == () else value))
        labels = self._array(label).reshape(-1)
        if self._labels and labels.shape != self._labels[0].shape:
            raise self._error("has a label of another shape than the first", _ITEM_FORMS)
        self._labels.append(labels)
        self._is_test.append(is_test)

    def catalogue(self) -> Catalogue:
        if self._first is None:
            raise InputError.at(self._place, "the dataset is empty", "Return one with records")
        shape = (len(self._labels), *self._first.shape)
        inputs = LazyArray.streamed(self._place, self._rewound, 0, shape, self._first.dtype)
        notes: list[str] = []
        return Catalogue(
            "a PyTorch dataset",
            ArrayFeatures([inputs], self._settings, floats_are_inputs=True),
            name_values(class_labels(np.stack(self._labels), self._place)),
            groups=number_ids(self._ids["group"], notes) if self._ids["group"] else None,
            sites=name_values(np.array(self._ids["site"])) if self._ids["site"] else None,
            parts=np.where(self._is_test, TEST, TRAINING),
            notes=tuple(notes),
            used_keys=frozenset({"label"}),
        )

    @contextmanager
    def _rewound(self) -> Iterator[IO[bytes]]:
        self._file.seek(0)
        yield self._file

    def _unpack(self, item: Any) -> tuple[Any, Any, Mapping[str, Any]]:
        if isinstance(item, Mapping):
            labels = (self._settings.label,) if self._settings.label else LABEL_KEYS
            found = [[item[key] for key in keys if key in item] for keys in (FEATURE_KEYS, labels)]
            if all(found):
                return found[0][0], found[1][0], item
        elif isinstance(item, tuple | list) and len(item) >= 2:
            return item[0], item[1], item[-1] if isinstance(item[-1], Mapping) else {}
        raise self._error(f"is a {type(item).__name__} with no input and label", _ITEM_FORMS)

    def _array(self, value: Any) -> Array:
        if isinstance(value, Image.Image):
            pixels, size = pixels_of(value, self._settings.window), self._settings.image_size
            pixels = with_channels(pixels, self._settings.channels or len(pixels))
            return resized(pixels, size, size) if size else pixels
        try:
            if isinstance(value, torch.Tensor):
                value = (value.float() if value.is_floating_point() else value).numpy(force=True)
            array = np.array(value)
        except (TypeError, ValueError, RuntimeError):
            array = np.array(None)
        if array.dtype.hasobject:
            remedy = "Give tensors, arrays, numbers or Pillow images"
            raise self._error(f"holds a {type(value).__name__} that is not an array", remedy)
        return array

    def _error(self, cause: str, remedy: str) -> InputError:
        return InputError.at(self._place, f"item {len(self._labels)} {cause}", remedy)
