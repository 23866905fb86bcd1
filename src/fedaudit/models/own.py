"""A network from the user's own `file.py:function`."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

from fedaudit.support.dependencies import settings_in
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.usercode import CodeInMemory, UserCode


@dataclass(frozen=True)
class OwnNetwork:
    code: UserCode
    input_shape: tuple[int, ...]
    num_classes: int

    def __call__(self) -> nn.Module:
        # The file runs once in a process: what it draws must not shift that one build's weights.
        with seeded_globals(0):
            function = self.code.load()
        call = f"{self.code.name}({self.input_shape}, {self.num_classes})"
        is_built = isinstance(function, nn.Module)
        if not callable(function) or (is_built and not isinstance(self.code, CodeInMemory)):
            raise self._refusal(f"'{self.code.name}' is not a function")
        try:
            with self.code.tracking_files():
                model = function if is_built else function(self.input_shape, self.num_classes)
        except (Exception, SystemExit) as error:
            raise self.code.blame(error, f"calling {call}") from None
        if not isinstance(model, nn.Module):
            raise self._refusal(f"{call} returned {type(model).__name__}")
        if isinstance(model, torch.jit.ScriptModule):
            raise self._refusal(f"{call} returned TorchScript, whose layers cannot be observed")
        try:
            # A copy, in case the function hands out the same layers every time.
            model = copy.deepcopy(_unwrapped(model)).cpu()
        except Exception as error:
            raise self.code.blame(error, "copying the model, as each client must,") from None
        if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
            self._materialise(model)
        return model

    def _materialise(self, model: nn.Module) -> None:
        try:
            with torch.no_grad():
                model.eval()(torch.zeros(2, *self.input_shape))
        except Exception as error:
            raise self.code.blame(error, "running a batch to size the lazy layers") from None
        for name, tensor in model.state_dict(keep_vars=True).items():
            if nn.parameter.is_lazy(tensor):
                raise InputError.at(
                    self.code.place,
                    f"the lazy layer of '{name}' is never run, so it has no size",
                    "Remove it, or give it a size",
                )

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


def _unwrapped(model: nn.Module) -> nn.Module:
    """The network inside `DataParallel` or `torch.compile`."""
    inner = (
        model.module if isinstance(model, nn.DataParallel) else getattr(model, "_orig_mod", None)
    )
    return _unwrapped(inner) if isinstance(inner, nn.Module) else model
