"""Changes to a network's behaviour that keep its classes and its state dict's names.

They are attached as `partial`s and plain objects, which `copy.deepcopy` binds to the copy.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedaudit.data.items import InputForm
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
    """Make the model subtract a mean from its first input, and divide by a deviation."""
    shape = (-1, *[1] * (len(input_shape) - 1))
    hook = _Normalise(torch.tensor(by.mean).view(shape), torch.tensor(by.std).view(shape))
    model.register_forward_pre_hook(hook, prepend=True)


@dataclass(frozen=True)
class InputLayouts:
    """Turns a batch from the layout of the stored records to that of the user's items, or back.

    An input that is in the wanted layout already is left alone.
    """

    forms: tuple[InputForm, ...]
    shapes: tuple[tuple[int, ...], ...]
    """The shapes of a stored record's inputs."""

    def as_in_items(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Act as a forward pre-hook that gives a model the layout of the items."""
        return self._each(args, _as_in_items)

    def as_stored(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Act as a forward pre-hook that gives a model the stored layout."""
        return self._each(args, _as_stored)

    def _each(self, args: Sequence[Any], turn: Callable[..., Tensor]) -> tuple[Any, ...]:
        if len(args) == 1 and len(self.forms) > 1 and isinstance(args[0], tuple | list):
            return (self._each(args[0], turn),)
        known = zip(args, self.forms, self.shapes, strict=False)
        turned = [turn(x, form, shape) if isinstance(x, Tensor) else x for x, form, shape in known]
        return (*turned, *args[len(turned) :])


def _as_in_items(batch: Tensor, form: InputForm, shape: tuple[int, ...]) -> Tensor:
    is_stored = batch.ndim == len(shape) + 1 and batch.shape[1] == shape[0]
    return form.arrange(batch).contiguous() if is_stored else batch


def _as_stored(batch: Tensor, form: InputForm, shape: tuple[int, ...]) -> Tensor:
    if form.channels == "none" and batch.ndim == len(shape):
        return batch[:, None]
    is_last = batch.ndim == len(shape) + 1 and batch.shape[1] != shape[0] == batch.shape[-1]
    return batch.movedim(-1, 1).contiguous() if form.channels == "last" and is_last else batch


def in_float32(model: nn.Module) -> nn.Module:
    """Convert a model of another precision to float32, even if its `forward` casts its inputs."""
    if any(p.is_floating_point() and p.dtype != torch.float32 for p in model.parameters()):
        for layer in model.float().modules():
            if list(layer.parameters(recurse=False)):
                layer.register_forward_pre_hook(_inputs_in_float32)
    return model


def _inputs_in_float32(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)


def allow_single_records(model: nn.Module) -> None:
    """Let BatchNorm use its running statistics on a single value, which has no variance."""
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
    """Return the parameters and buffers that the patterns name, or whose layer they name."""
    names = tensor_names(model)
    found: set[str] = set()
    faults = []
    for pattern in patterns:
        matches = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not matches:
            layers = [name.split(".")[0] for name in names] + (
                ["backbone"] if place == _FREEZE else []
            )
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


def fixed_buffers(model: nn.Module) -> set[str]:
    """Return the buffers that training leaves alone: those of norms that stay in eval mode."""
    norms = (
        (n, x) for n, x in model.named_modules() if isinstance(x, _NormBase) and not x.training
    )
    return {name for path, norm in norms for name, _ in norm.named_buffers(path)}


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(layer, False)


def keep_served_outputs(model: nn.Module) -> None:
    """Make `train` reach only the innermost layers, so that the outputs keep their served form."""
    vars(model)["train"] = partial(_train_innermost, model)


def restore_training_outputs(model: nn.Module) -> None:
    """Undo `keep_served_outputs`."""
    if getattr(vars(model).get("train"), "func", None) is _train_innermost:
        del vars(model)["train"]


def _train_innermost(model: nn.Module, mode: bool = True) -> nn.Module:
    for layer in type(model).train(model, mode).modules():
        if layer is model or next(layer.children(), None) is not None:
            layer.training = False
    return model


def load_frozen_apart(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load some of a model's state, without writing to memory that frozen weights may share."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in state and not parameter.requires_grad:
            parameter.data = torch.empty_like(parameter)
    model.load_state_dict(state, strict=False)
