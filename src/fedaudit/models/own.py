"""A network from the user's own `file.py:name`: a function, a class or a model."""

import copy
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from fedaudit.data.dataset import TargetKind
from fedaudit.models import adapt, estimators, keras_model, linear_estimator
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.usercode import UserCode

_SHAPE_NAMES = ("input_shape", "in_shape", "shape")
_CHANNEL_NAMES = ("in_channels", "in_chans", "n_channels", "num_channels")
_FEATURE_NAMES = ("in_features", "input_dim", "input_size", "n_features", "num_features")
_CLASS_NAMES = ("num_classes", "n_classes", "classes", "num_outputs", "num_labels")
# Beside a name for the classes, these are the widths of inner layers.
_OUTPUT_NAMES = ("out_features", "out_channels", "out_dim", "output_dim", "output_size")
_OPTION_NAME = re.compile("hidden|layer|width|depth|filters|units|blocks|^channels")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class OwnNetwork:
    code: UserCode
    input_shape: tuple[int, ...]
    num_classes: int
    extra_shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of a record's further inputs."""
    reads: TargetKind = "class"
    white: int = 1
    """The stored value of a white pixel, which the network is given as 1."""
    layouts: adapt.InputLayouts | None = None
    """Set if the model takes its inputs in the layout of the user's items."""

    def __call__(self) -> nn.Module:
        """Build the network, or a PyTorch module that stands for another library's model."""
        model = self.made()
        if keras_model.is_keras(model):
            return keras_model.KerasModule(
                self.made, model, self.input_shape, self.reads, self.white
            )
        if estimators.is_estimator(model):
            sizes = self.input_shape, self.num_classes
            return linear_estimator.LinearEstimatorModule(model, *sizes, self.reads)
        if isinstance(model, torch.jit.ScriptModule):
            raise self._refusal(f"'{self.code.name}' gives TorchScript, whose layers are hidden")
        try:
            # A copy, in case the function hands out the same layers every time.
            copied = copy.deepcopy(_unwrapped(model)).cpu()
        except Exception as error:
            raise self.code.blame(error, "copying the model, as each client must,") from None
        if self.layouts:
            copied.register_forward_pre_hook(self.layouts.as_in_items, prepend=True)
        return adapt.in_float32(copied)

    def made(self) -> Any:
        """Return what the user's code gives: a module, a Keras model or an estimator."""
        # The file runs once in a process: what it draws must not shift that one build's weights.
        with seeded_globals(0):
            found = self.code.load()
        if _is_model(found):
            return copy.deepcopy(found) if keras_model.is_keras(found) else found
        if (shape := keras_model.keras_shape(self.input_shape)) != self.input_shape:
            # Seeded apart, so that a PyTorch model's weights do not depend on this attempt.
            with suppress(InputError), seeded_globals(torch.initial_seed()):
                if keras_model.is_keras(model := replace(self, input_shape=shape)._called(found)):
                    return model
        return self._called(found)

    def _called(self, make: object) -> Any:
        if not callable(make):
            raise self._refusal(f"'{self.code.name}' is not a function, a class or a module")
        failures = []
        for positional, named in self._arguments(make):
            shown = [*map(str, positional), *(f"{name}={value}" for name, value in named.items())]
            call = f"{self.code.name}({', '.join(shown)})"
            try:
                model = make(*positional, **named)
            except (Exception, SystemExit) as error:
                failures.append(self.code.blame(error, f"calling {call}"))
                continue
            if not _is_model(model):
                raise self._refusal(f"{call} returned {type(model).__name__}")
            return model
        raise failures[0]

    def _arguments(
        self, make: Callable[..., object]
    ) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """List the calls to try: with the shape first, and with all sizes by their usual names.

        A size in the place of an option, such as `hidden=256`, would build another network.
        """
        parameters = inspect.signature(make).parameters
        counts = [name for name in parameters if name in _CLASS_NAMES]
        outputs = counts or [name for name in parameters if name in _OUTPUT_NAMES]
        sizes = {
            **dict.fromkeys(_SHAPE_NAMES, self.input_shape),
            **dict.fromkeys(_CHANNEL_NAMES, self.input_shape[0]),
            **dict.fromkeys(_FEATURE_NAMES, self.input_shape[-1]),
            **dict.fromkeys(outputs, self.num_classes),
            "extra_shapes": self.extra_shapes,
        }
        named = {name: sizes[name] for name in parameters if name in sizes}
        first, second, *_ = *parameters.values(), None, None
        if first is None or first.name in outputs or _is_option(first, int):
            return [((), named)]
        if first.kind is first.VAR_POSITIONAL or (
            second and not _is_option(second) and (not counts or second.name in counts)
        ):
            needed = {
                name: named[name]
                for name, parameter in list(parameters.items())[2:]
                if name in named
                and (parameter.default is parameter.empty or name == "extra_shapes")
            }
            return [((self.input_shape, self.num_classes), needed), ((), named)]
        others = {name: size for name, size in named.items() if name != first.name}
        return [((self.input_shape,), others), ((), named)]

    def _refusal(self, cause: str) -> InputError:
        remedy = "Name a function(input_shape, num_classes) that returns a plain torch.nn.Module"
        return InputError.at(self.code.place, cause, remedy)


def _is_model(value: object) -> bool:
    is_foreign = keras_model.is_keras(value) or estimators.is_estimator(value)
    return isinstance(value, nn.Module) or is_foreign


def _is_option(parameter: inspect.Parameter, *types: type) -> bool:
    """Tell whether a parameter's default or name shows that it takes neither shape nor classes."""
    if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
        return True
    if parameter.default is parameter.empty:
        return False
    is_typed = isinstance(parameter.default, (bool, float, str, *types))
    return is_typed or bool(_OPTION_NAME.search(parameter.name))


def input_counts(model: nn.Module, offered: int) -> list[int]:
    """Return how many of a record's inputs `forward` may take, the most first.

    An argument whose default is None may be an input. One with any other default is an option.
    """
    parameters = inspect.signature(model.forward).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return [offered]
    defaults = [each.default for each in parameters if each.kind in _POSITIONAL]
    needed = max(1, sum(default is inspect.Parameter.empty for default in defaults))
    optional = len(list(takewhile(lambda default: default is None, defaults[needed:])))
    return list(range(max(needed, min(offered, needed + optional)), needed - 1, -1))


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the network inside `DataParallel` or `torch.compile`."""
    inner = (
        model.module if isinstance(model, nn.DataParallel) else getattr(model, "_orig_mod", None)
    )
    return _unwrapped(inner) if isinstance(inner, nn.Module) else model
