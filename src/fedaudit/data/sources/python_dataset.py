"""A PyTorch dataset, or a training and a test one, given as it is or by a user's function."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, count
from typing import IO, Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fedaudit.data import dataset as stored
from fedaudit.data.dataset import TargetKind
from fedaudit.data.images.arrays import channel_axis
from fedaudit.data.images.pixels import resized, resized_mask, with_channels
from fedaudit.data.images.raster import mask_of, pixels_of
from fedaudit.data.items import (
    Blank,
    ClassForm,
    ItemForm,
    NumbersForm,
    ValueType,
    numbers_in,
    outline_of,
)
from fedaudit.data.naming import as_text, listing, name_values, number_ids
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.array_targets import ArrayMasks, read_array_labels, used_keys
from fedaudit.data.sources.arrays import ArrayFeatures, LazyArray, chosen, further_input
from fedaudit.data.sources.catalogue import (
    FEATURE_KEYS,
    LABEL_KEYS,
    MASK_NAMES,
    TEST,
    TRAINING,
    Catalogue,
    unlabelled,
)
from fedaudit.data.sources.item_forms import class_form, input_form, mask_form, numbers_forms
from fedaudit.data.store import Store, check_decoded_size, digest_of
from fedaudit.data.tables.headers import names_any_id
from fedaudit.data.tables.people import are_recurring_people, parted_message
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.usercode import UserCode

_ITEM_FORMS = 'Make each item (input, label), or (input, label, {"patient": ..., "site": ...})'


@contextmanager
def open_python_dataset(
    code: UserCode, settings: DataSettings, store: Store, reads: TargetKind = "class"
) -> Iterator[Catalogue]:
    """Read every item once, since a dataset has no other way to tell its labels."""
    with ExitStack() as files:
        collector = _ItemCollector(
            lambda: files.enter_context(store.scratch()), settings, code.place, reads
        )
        # A random split or transform in the user's code must come out alike in every run.
        with seeded_globals(0), store.writing():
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
    """Tell two datasets, which `random_split` gives as a list, from a list of two items."""
    if isinstance(made, list) and not all(isinstance(part, Dataset) for part in made):
        return False
    return isinstance(made, tuple | list) and len(made) == 2


def _inputs(given: Any) -> Sequence[Any]:
    """Return the inputs in a value: several in a tuple of arrays or a list of unlike ones."""
    if not isinstance(given, tuple | list):
        return [given]
    shapes = {"image" if isinstance(x, Image.Image) else getattr(x, "shape", ()) for x in given}
    is_several = len(shapes) > 1 or (isinstance(given, tuple) and any(shapes))
    return given if is_several else [given]


def _blanked(given: Any, numbers: Iterator[int]) -> Any:
    """Return a value with a numbered blank in the place of each input in it."""
    if _inputs(given) is not given:
        return Blank(next(numbers))
    return _like(given, [Blank(next(numbers)) for _ in given])


def _like(sequence: Any, parts: list[Any]) -> Any:
    if hasattr(sequence, "_fields"):
        return sequence._make(parts)
    return parts if isinstance(sequence, list) else tuple(parts)


class _Spool:
    """Keeps one array of each item in a file, so that the data set need not fit in memory."""

    def __init__(self, file: IO[bytes], first: Array) -> None:
        self._file, self.shape, self.dtype = file, first.shape, first.dtype
        self._count = 0

    def add(self, array: Array) -> None:
        self._file.write(array.tobytes())
        self._count += 1
        check_decoded_size(1, self._file.tell())

    def array(self, place: str) -> LazyArray:
        return LazyArray.streamed(place, self._rewound, 0, (self._count, *self.shape), self.dtype)

    @contextmanager
    def _rewound(self) -> Iterator[IO[bytes]]:
        self._file.seek(0)
        yield self._file


def _id_text(value: Any) -> str:
    return as_text(value.item() if getattr(value, "shape", None) == () else value)


class _ItemCollector:
    def __init__(
        self,
        scratch: Callable[[], IO[bytes]],
        settings: DataSettings,
        place: str,
        reads: TargetKind,
    ) -> None:
        self._scratch, self._settings, self._place, self._reads = scratch, settings, place, reads
        self._spools: list[_Spool] = []
        """One for each input, and then one for the masks."""
        self._labels: dict[str, list[Array]] = defaultdict(list)
        self._is_test: list[bool] = []
        self._ids: dict[str, list[str]] = {"group": [], "site": []}
        self._people: dict[str, list[str]] = defaultdict(list)
        """Without `data.group`, the facts that are named like a person's id."""
        self._is_pillow = self._has_unread_parts = False
        self._types: list[ValueType] = []
        """The types of the first item's inputs, and then of its labels."""
        self._label_shapes: list[tuple[int, ...]] = []
        self._outlines: list[bytes] = []
        self._masks: ArrayMasks | None = None

    def add(self, item: Any, is_test: bool) -> None:
        inputs, labels, facts, blanked = self._unpack(item)
        self._outlines.append(outline_of(blanked))
        self._is_pillow = isinstance(inputs[0], Image.Image)
        arrays = list(map(self._array, inputs))
        if self._reads == "mask":
            arrays.append(self._mask(next(iter(labels.values())), arrays[0]))
        else:
            for name, label in labels.items():
                self._labels[name].append(values := self._array(label).squeeze())
                if values.shape != self._labels[name][0].shape:
                    raise self._error("has a label of another shape than the first", _ITEM_FORMS)
        self._spool(arrays)
        if not self._types:
            self._types = [ValueType.of(v, numbers_in(v)) for v in (*inputs, *labels.values())]
            self._label_shapes = [numbers_in(label).shape for label in labels.values()]
        for role, ids in self._ids.items():
            if key := getattr(self._settings, role):
                if facts.get(key) is None:
                    raise self._error(f"has no '{key}' for data.{role}", _ITEM_FORMS)
                ids.append(_id_text(facts[key]))
        for name in () if self._settings.group else facts:
            if name not in labels and name != self._settings.site and names_any_id(str(name)):
                self._people[name].append(_id_text(facts[name]))
        self._is_test.append(is_test)

    def catalogue(self) -> Catalogue:
        if not self._spools:
            raise InputError.at(self._place, "the dataset is empty", "Return one with records")
        settings, notes = self._settings, list[str]()
        first, *others = ([spool.array(self._place)] for spool in self._spools)
        labels, targets, masks = unlabelled(len(self._is_test)), None, None
        if self._reads == "mask":
            self._masks = masks = ArrayMasks.beside(first, others.pop(), settings)
            features = masks.images(first, are_inputs=True)
        else:
            found = {name: [(np.stack(rows), self._place)] for name, rows in self._labels.items()}
            labels, targets = read_array_labels(found, settings, self._reads, notes)
            features = ArrayFeatures(
                first, settings, floats_are_inputs=True, are_images=self._is_pillow
            )
        if self._has_unread_parts:
            notes.append(
                "The items have parts after the input and the label, which only a function in "
                "federation.train is given. For a model with several inputs, make each item "
                "((image, columns), label)."
            )
        groups = number_ids(self._ids["group"], notes) if self._ids["group"] else None
        parted = (
            parted_message(f"Items share values in '{name}'", "group", f'"{name}"')
            for name, ids in self._people.items()
            if are_recurring_people(str(name), ids)
        )
        return Catalogue(
            "a PyTorch dataset",
            features,
            labels,
            groups=groups.indices if groups else None,
            group_names=groups,
            sites=name_values(np.array(self._ids["site"])) if self._ids["site"] else None,
            parts=np.where(self._is_test, TEST, TRAINING),
            notes=tuple(notes),
            used_keys=used_keys(self._reads),
            targets=targets,
            masks=masks,
            extra_features=tuple(further_input(parts, settings) for parts in others),
            with_item_form=self._with_item_form,
            parted_people=next(parted, ""),
        )

    def _with_item_form(
        self, dataset: stored.Dataset, records: Ints, store: Store
    ) -> stored.Dataset:
        settings, inputs = self._settings, []
        for number, features in enumerate((dataset.features, *dataset.extra_features)):
            shape = self._spools[number].shape
            axis = channel_axis(shape) if len(shape) > 1 else None
            axis = self._masks.image_axis if self._masks and not number else axis
            is_changed = settings.standardize if len(shape) < 2 else settings.window and not number
            inputs.append(input_form(self._types[number], shape, features, axis, bool(is_changed)))
        outlines = [self._outlines[record] for record in records]
        labels = self._label_forms(self._types[len(inputs) :], dataset, records)
        form = ItemForm(tuple(inputs), labels, outlines[dataset.test[0]])
        if len(set(outlines)) == 1:
            return replace(dataset, item_form=form)
        varying = store.put(np.array(outlines))
        fingerprint = digest_of(dataset.fingerprint, varying.digest)
        return replace(
            dataset, item_form=form, item_outlines=varying.array, fingerprint=fingerprint
        )

    def _label_forms(
        self, types: list[ValueType], dataset: stored.Dataset, records: Ints
    ) -> tuple[NumbersForm | ClassForm, ...]:
        if self._masks and dataset.targets is not None:
            masks = chain.from_iterable(chosen(self._masks.parts, records))
            return (mask_form(types[0], masks, self._masks.axis, dataset.targets),)
        values = [
            np.stack(rows)[records].reshape(-1, *shape)
            for rows, shape in zip(self._labels.values(), self._label_shapes, strict=True)
        ]
        if dataset.targets is None:
            return (class_form(types[0], values[0], dataset),)
        return tuple(numbers_forms(zip(types, values, strict=True)))

    def _spool(self, arrays: list[Array]) -> None:
        self._spools = self._spools or [_Spool(self._scratch(), array) for array in arrays]
        if len(arrays) != len(self._spools):
            raise self._error("has another number of inputs than the first", _ITEM_FORMS)
        for spool, array in zip(self._spools, arrays, strict=True):
            if (array.shape, array.dtype) != (spool.shape, spool.dtype):
                kind = "a mask" if self._reads == "mask" and array is arrays[-1] else "an input"
                raise self._error(
                    f"has {kind} of {array.dtype} {array.shape}, "
                    f"and the first has {spool.dtype} {spool.shape}",
                    "Give all items one shape and type",
                )
            spool.add(array)

    def _unpack(self, item: Any) -> tuple[Sequence[Any], dict[str, Any], Mapping[str, Any], Any]:
        """Return the item's inputs, its labels by name, its facts, and the item with blanks."""
        numbers = count()
        if isinstance(item, Mapping):
            inputs, labels = self._keys_in(item)
            blanks = {key: _blanked(item[key], numbers) for key in inputs}
            blanks |= {key: Blank(next(numbers)) for key in labels}
            parts = [part for key in inputs for part in _inputs(item[key])]
            return parts, {key: item[key] for key in labels}, item, {**item, **blanks}
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise self._error(f"is a {type(item).__name__} with no input and label", _ITEM_FORMS)
        facts = item[-1] if isinstance(item[-1], Mapping) else {}
        self._has_unread_parts = any(not isinstance(part, Mapping) for part in item[2:])
        blanked = _like(item, [_blanked(item[0], numbers), Blank(next(numbers)), *item[2:]])
        return _inputs(item[0]), {"y": item[1]}, facts, blanked

    def _keys_in(self, item: Mapping[str, Any]) -> tuple[Sequence[str], Sequence[str]]:
        """Return the keys of a dict's inputs, and those of its labels."""
        settings, is_mask = self._settings, self._reads == "mask"
        first = [key for key in FEATURE_KEYS if key in item][:1]
        inputs = list(dict.fromkeys([*first, *(settings.features or ())]))
        usual = [key for key in (MASK_NAMES if is_mask else LABEL_KEYS) if key in item][:1]
        labels = [settings.mask] if is_mask and settings.mask else settings.labels or usual
        if not inputs or not labels:
            raise self._error(f"is a {type(item).__name__} with no input and label", _ITEM_FORMS)
        if lacking := [key for key in (*inputs, *labels) if key not in item]:
            remedy = f"Name keys among {listing(list(item))} in data.features and data.label"
            raise self._error(f"has no '{lacking[0]}'", remedy)
        return inputs, labels

    def _mask(self, value: Any, image: Array) -> Array:
        mask = mask_of(value)[0] if isinstance(value, Image.Image) else self._array(value)
        is_scaled = self._is_pillow and self._settings.image_size and mask.ndim == 2
        return resized_mask(mask, image.shape[1:]) if is_scaled else mask

    def _array(self, value: Any) -> Array:
        if isinstance(value, Image.Image):
            pixels, size = pixels_of(value, self._settings.window), self._settings.image_size
            pixels = with_channels(pixels, self._settings.channels or len(pixels))
            return resized(pixels, (size, size)) if size else pixels
        try:
            array = numbers_in(value)
        except (TypeError, ValueError, RuntimeError):
            array = np.array(None)
        if array.dtype.hasobject:
            remedy = "Give tensors, arrays, numbers or Pillow images"
            raise self._error(f"holds a {type(value).__name__} that is not an array", remedy)
        return array

    def _error(self, cause: str, remedy: str) -> InputError:
        return InputError.at(self._place, f"item {len(self._is_test)} {cause}", remedy)
