"""The changing state of some objects, as arrays and JSON, so that no pickle is ever read back."""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from types import FunctionType
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from fedaudit.support.arrays import Array

_NODES = "nodes"
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}


class UnsavableError(Exception):
    """The state holds something that has no plain form, such as an optimiser or an open file."""


class ObjectState:
    """Saves and restores all that can be reached from some objects.

    Args:
        roots: The objects, newly made. Another process must make them in just the same way.
        constants: The types whose instances never change, and so are only referred to.
        known: Constants that the objects do not refer to yet, and may later.
    """

    def __init__(
        self, roots: Sequence[object], constants: tuple[type, ...], known: Sequence[object]
    ) -> None:
        self._roots, self._kinds = roots, constants
        self._fixed: list[object] = [*roots, *known]
        _Writer(self._fixed, constants, may_add=True).write(roots)

    def saved(self) -> dict[str, Array]:
        """Return the state as it is now, or raise `UnsavableError`."""
        return _Writer(self._fixed, self._kinds, may_add=False).write(self._roots)

    def restore(self, saved: Mapping[str, Array]) -> None:
        """Give the objects a state that `saved` returned. If that fails, nothing changes."""
        kinds, nodes, top = json.loads(saved[_NODES].tobytes())
        if kinds != _kinds_of(self._fixed):
            raise ValueError("the state is that of other objects")
        states = _Reader(self._fixed, nodes, saved).value(top)
        for root, state in zip(self._roots, states, strict=True):
            vars(root).clear()
            vars(root).update(state)


class _Writer:
    """Lists each object once, as a node that names its parts by their numbers."""

    def __init__(self, fixed: list[object], constants: tuple[type, ...], may_add: bool) -> None:
        self._fixed, self._constants, self._may_add = fixed, constants, may_add
        self._nodes: list[Any] = [["fixed", place] for place in range(len(fixed))]
        # Holds each object too, so that no later one can take its id.
        self._seen = {id(value): (place, value) for place, value in enumerate(fixed)}
        self._arrays: dict[str, Array] = {}

    def write(self, roots: Sequence[object]) -> dict[str, Array]:
        top = self._reference([vars(root) for root in roots])
        text = json.dumps([_kinds_of(self._fixed), self._nodes, top])
        return self._arrays | {_NODES: np.frombuffer(text.encode(), np.uint8)}

    def _reference(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = (number := len(self._nodes)), value
            self._nodes.append(None)
            self._nodes[number] = self._node(value)
        return [self._seen[id(value)][0]]

    def _node(self, value: Any) -> list[Any]:
        kind = type(value)
        if self._may_add and self._is_constant(value):
            self._fixed.append(value)
            return ["fixed", len(self._fixed) - 1]
        if kind in _SEQUENCES.values():
            return [kind.__name__, *map(self._reference, value)]
        if kind is dict or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
            items = [list(map(self._reference, item)) for item in value.items()]
            return ["dict", kind is defaultdict and value.default_factory.__name__, items]
        if kind is np.ndarray or isinstance(value, np.generic):
            return ["array", self._stored(np.asarray(value)), kind is not np.ndarray]
        if kind is torch.Tensor and not value.requires_grad and value.layout == torch.strided:
            return ["tensor", self._stored(_numbers_of(value)), str(value.device)]
        if kind is csr_array:
            parts = value.data, value.indices, value.indptr
            return ["sparse", list(map(int, value.shape)), *map(self._stored, parts)]
        if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return ["generator", value.bit_generator.state]
        if kind is torch.Generator:
            return ["torch generator", self._stored(value.get_state().numpy()), str(value.device)]
        if _is_plain(kind) and not self._is_constant(value):
            return ["object", kind.__module__, kind.__qualname__, self._reference(vars(value))]
        raise UnsavableError(kind.__qualname__)

    def _is_constant(self, value: object) -> bool:
        if isinstance(value, FunctionType):
            return not value.__closure__
        return isinstance(value, (*self._constants, type, str, torch.device, torch.dtype))

    def _stored(self, array: Array) -> str:
        if array.dtype.hasobject:
            raise UnsavableError("an array of objects")
        self._arrays[name := str(len(self._arrays))] = array
        return name


class _Reader:
    def __init__(self, fixed: list[object], nodes: list[Any], arrays: Mapping[str, Array]) -> None:
        self._fixed, self._nodes, self._arrays = fixed, nodes, arrays
        self._made: dict[int, Any] = {}

    def value(self, reference: Any) -> Any:
        if not isinstance(reference, list):
            return reference
        (number,) = reference
        if number not in self._made:
            self._made[number] = self._make(number)
        return self._made[number]

    def _make(self, number: int) -> Any:
        made: Any
        match self._nodes[number]:
            case ["fixed", place]:
                made = self._fixed[place]
            case ["dict", factory, items]:
                made = self._made[number] = defaultdict(_FACTORIES[factory]) if factory else {}
                made.update((self.value(key), self.value(item)) for key, item in items)
            case ["array", name, is_scalar]:
                made = self._arrays[name][()] if is_scalar else self._arrays[name]
            case ["tensor", name, device]:
                made = torch.from_numpy(self._arrays[name]).clone().to(device)
            case ["sparse", shape, *names]:
                made = csr_array(tuple(self._arrays[name] for name in names), tuple(shape))
            case ["generator", state]:
                made = np.random.default_rng(0)
                made.bit_generator.state = state
            case ["torch generator", name, device]:
                made = torch.Generator(device).set_state(torch.from_numpy(self._arrays[name]))
            case ["object", module, name, attributes] if _is_plain(kind := _named(module, name)):
                made = self._made[number] = object.__new__(kind)
                object.__setattr__(made, "__dict__", self.value(attributes))
            case [name, *items]:
                made = _SEQUENCES[name](map(self.value, items))
        return made


def _numbers_of(tensor: torch.Tensor) -> Array:
    try:
        return tensor.cpu().numpy()
    except TypeError:  # NumPy has no bfloat16.
        raise UnsavableError(str(tensor.dtype)) from None


def _is_plain(kind: type) -> bool:
    """Tell whether a class is ours or a user's, and has all its state in attributes."""
    own = [base for base in kind.__mro__ if base.__module__ not in ("abc", "typing")][:-1]
    return bool(own) and all(
        base.__module__.startswith("fedaudit")
        and "<locals>" not in base.__qualname__
        and not vars(base).get("__slots__")
        for base in own
    )


def _named(module: str, name: str) -> Any:
    return reduce(getattr, name.split("."), sys.modules[module])


def _kinds_of(values: Sequence[object]) -> list[str]:
    return [type(value).__qualname__ for value in values]
