"""Passes through a module that leave nothing behind for the next one."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, NoneType
from typing import Any

from torch import Tensor, nn

_IMMUTABLE = (bool, int, float, str, NoneType, FunctionType, type)
_BOOKKEEPING = frozenset(vars(nn.Module()))


class Isolation:
    """Lends each pass its own copy of the layers' buffers and attributes.

    What a record writes into a module could change another record's gradient, or reach the
    model with no noise. Here it is thrown away.
    """

    def __init__(self, module: nn.Module) -> None:
        self._layers = list(module.modules())
        self._shared = {id(part): part for part in (*self._layers, *module.parameters())}
        self._buffers = list(module.buffers())
        self._mutable = [
            [key for key, value in vars(layer).items() if self._needs_copy(key, value)]
            for layer in self._layers
        ]

    @contextmanager
    def fresh(self, stand_ins: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
        """Run a block on fresh copies, with these tensors in place of these parameters."""
        copies: dict[int, Any] = self._shared | {id(p): own for p, own in stand_ins.items()}
        copies |= {id(buffer): buffer.clone() for buffer in self._buffers}
        originals = [vars(layer) for layer in self._layers]
        try:
            for layer, own, keys in zip(self._layers, originals, self._mutable, strict=True):
                lent = own | {key: copy.deepcopy(own[key], copies) for key in keys}
                for kind in ("_parameters", "_buffers", "_modules"):
                    lent[kind] = {name: copies.get(id(v), v) for name, v in own[kind].items()}
                object.__setattr__(layer, "__dict__", lent)
            yield
        finally:
            for layer, own in zip(self._layers, originals, strict=True):
                object.__setattr__(layer, "__dict__", own)

    def put(self, stand_ins: Mapping[nn.Parameter, Tensor]) -> None:
        """Replace these parameters until the block of `fresh` ends."""
        for layer in self._layers if stand_ins else ():
            for name, parameter in layer._parameters.items():
                if parameter is not None and parameter in stand_ins:
                    layer._parameters[name] = stand_ins[parameter]  # type: ignore[assignment]

    def _needs_copy(self, key: str, value: object) -> bool:
        if key in _BOOKKEEPING or isinstance(value, _IMMUTABLE):
            return False
        try:
            return copy.deepcopy(value, dict(self._shared)) is not value
        except (TypeError, RuntimeError):  # A lock or an open file, which holds no record.
            return False
