"""Changes to a network's behaviour that keep its classes and its state dict's names.

They are attached as `partial`s and plain objects, which `copy.deepcopy` binds to the copy.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedaudit.models.settings import Normalization
from fedaudit.support.errors import Fault, raise_faults, suggest

_FREEZE = "model.freeze"


@dataclass(frozen=True, eq=False)
class _Normalise:
    mean: Tensor
    std: Tensor

    def __call__(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs, *others = args
        return ((inputs - self.mean.to(inputs)) / self.std.to(inputs), *others)


def normalise_inputs(model: nn.Module, by: Normalization, input_shape: Sequence[int]) -> None:
    shape = (-1, *[1] * (len(input_shape) - 1))
    hook = _Normalise(torch.tensor(by.mean).view(shape), torch.tensor(by.std).view(shape))
    model.register_forward_pre_hook(hook)


def in_float32(model: nn.Module) -> nn.Module:
    """A model of another precision in float32, even if its `forward` casts its inputs."""
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
        for layer in model.float().modules():
            if list(layer.parameters(recurse=False)):
                layer.register_forward_pre_hook(_inputs_in_float32)
    return model


def _inputs_in_float32(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)


def allow_single_records(model: nn.Module) -> None:
    """One value has no variance: BatchNorm then uses its running statistics, and keeps them."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and layer.track_running_stats:
            vars(layer)["forward"] = partial(_forward_any_batch, layer)


def _forward_any_batch(layer: _BatchNorm, inputs: Tensor) -> Any:
    training = layer.training
    layer.training = training and inputs.numel() > layer.num_features
    try:
        return type(layer).forward(layer, inputs)
    finally:
        layer.training = training


def tensor_names(model: nn.Module) -> list[str]:
    return [name for name, _ in (*model.named_parameters(), *model.named_buffers())]


def matching_tensors(model: nn.Module, patterns: Iterable[str], place: str = _FREEZE) -> set[str]:
    """The parameters and buffers that the patterns name, themselves or by a layer above them."""
    names = tensor_names(model)
    found: set[str] = set()
    faults = []
    for pattern in patterns:
        matches = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not matches:
            layers = [name.split(".")[0] for name in names] + ["backbone"] * (place == _FREEZE)
            remedy = suggest(pattern, set(layers))
            faults.append(Fault(place, f"no layer matches '{pattern}'", remedy))
        found |= matches
    raise_faults(faults)
    return found


def freeze(model: nn.Module, names: Collection[str]) -> None:
    """Stop these parameters from training, and their layers' running statistics too."""
    for name, parameter in model.named_parameters():
        if name in names:
            parameter.requires_grad_(False)
    for path, layer in model.named_modules():
        if isinstance(layer, _NormBase):
            own = [name for name, _ in layer.named_parameters(path)] or [f"{path}.running_mean"]
            if all(name in names for name in own):
                vars(layer)["train"] = partial(_stay_in_eval_mode, layer)
                layer.eval()


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(layer, False)
