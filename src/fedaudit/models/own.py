"""A network from the user's own `file.py:name`: a function, a class or a module."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fedaudit.models import adapt
from fedaudit.support.dependencies import settings_in
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.usercode import UserCode

_SHAPE_NAMES = ("input_shape", "in_shape", "shape")
_CHANNEL_NAMES = ("in_channels", "in_chans", "n_channels", "num_channels")
_FEATURE_NAMES = ("in_features", "input_dim", "input_size", "n_features", "num_features")
_OUTPUT_NAMES = ("num_classes", "n_classes", "classes", "num_outputs", "num_labels", "out_features")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class OwnNetwork:
    code: UserCode
    input_shape: tuple[int, ...]
    num_classes: int
    extra_shapes: tuple[tuple[int, ...], ...] = ()
    """Those of a record's further inputs."""

    def __call__(self) -> nn.Module:
        # The file runs once in a process: what it draws must not shift that one build's weights.
        with seeded_globals(0):
            model = self.code.load()
        if not isinstance(model, nn.Module):
            model = self._called(model)
        if isinstance(model, torch.jit.ScriptModule):
            raise self._refusal(f"'{self.code.name}' gives TorchScript, whose layers are hidden")
        try:
            # A copy, in case the function hands out the same layers every time.
            copied = copy.deepcopy(_unwrapped(model)).cpu()
        except Exception as error:
            raise self.code.blame(error, "copying the model, as each client must,") from None
        return adapt.in_float32(copied)

    def _called(self, make: object) -> nn.Module:
        if not callable(make):
            raise self._refusal(f"'{self.code.name}' is not a function, a class or a module")
        failures = []
        for positional, named in self._arguments(make):
            shown = [*map(str, positional), *(f"{name}={value}" for name, value in named.items())]
            call = f"{self.code.name}({', '.join(shown)})"
            try:
                with self.code.tracking_files():
                    model = make(*positional, **named)
            except (Exception, SystemExit) as error:
                failures.append(self.code.blame(error, f"calling {call}"))
                continue
            if not isinstance(model, nn.Module):
                raise self._refusal(f"{call} returned {type(model).__name__}")
            return model
        raise failures[0]

    def _arguments(
        self, make: Callable[..., object]
    ) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """The calls to try: with the shape and the outputs, and with sizes by their usual names."""
        sizes = {
            **dict.fromkeys(_SHAPE_NAMES, self.input_shape),
            **dict.fromkeys(_CHANNEL_NAMES, self.input_shape[0]),
            **dict.fromkeys(_FEATURE_NAMES, self.input_shape[-1]),
            **dict.fromkeys(_OUTPUT_NAMES, self.num_classes),
            "extra_shapes": self.extra_shapes,
        }
        signature = inspect.signature(make)
        named = {name: sizes[name] for name in signature.parameters if name in sizes}
        later = {name: named[name] for name in list(signature.parameters)[2:] if name in named}
        by_position, by_name = ((self.input_shape, self.num_classes), later), ((), named)
        first = next(iter(signature.parameters.values()), None)
        if first is None or first.name in _OUTPUT_NAMES:
            return [by_name]
        # A shape in place of a class's option, such as `use_norm=False`, builds another network.
        if inspect.isclass(make) and isinstance(first.default, int | float | str):
            return [by_name]
        return [by_position, by_name]

    def _refusal(self, cause: str) -> InputError:
        remedy = "Name a function(input_shape, num_classes) that returns a plain torch.nn.Module"
        return InputError.at(self.code.place, cause, remedy)


def layer_settings(model: nn.Module) -> str:
    """Each layer's type and attributes, which show a setting wherever it came from."""
    inherited = vars(nn.Module())
    return "".join(
        f"{name} {type(layer).__qualname__} "
        + settings_in({key: value for key, value in vars(layer).items() if key not in inherited})
        for name, layer in model.named_modules()
    )


def inputs_needed(model: nn.Module, offered: int) -> int:
    """How many of a record's inputs `forward` asks for. One with a default is an option."""
    parameters = inspect.signature(model.forward).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return offered
    return max(
        1, sum(each.kind in _POSITIONAL and each.default is each.empty for each in parameters)
    )


def _unwrapped(model: nn.Module) -> nn.Module:
    """The network inside `DataParallel` or `torch.compile`."""
    inner = (
        model.module if isinstance(model, nn.DataParallel) else getattr(model, "_orig_mod", None)
    )
    return _unwrapped(inner) if isinstance(inner, nn.Module) else model
