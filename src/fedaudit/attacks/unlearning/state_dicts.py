"""Reading state dicts from anyone's code, and finding their output layer without the model."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.models.weights_file import WRAPPER_PREFIXES, read_weights
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError, suggest

StateDict = Mapping[str, Tensor | Array] | nn.Module | str | os.PathLike[str]
Arrays = dict[str, Tensor]

_USUAL_NAMES = {"classifier", "fc", "head", "heads", "logits", "out", "output"}


def read_state(state: StateDict, place: str) -> Arrays:
    """Return a model's floating-point arrays on the CPU, without any wrapper's prefix."""
    if isinstance(state, nn.Module):
        state = state.state_dict()
    elif isinstance(state, str | os.PathLike):
        state = read_weights(Path(state))
    if not isinstance(state, Mapping):
        raise InputError.at(
            place,
            f"it is a {type(state).__name__}",
            "Give a state dict, a module, or the path of a weights file",
        )
    return {
        bare_name(str(name)): (
            value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(value.copy())
        )
        for name, value in state.items()
        if (isinstance(value, Tensor) and value.is_floating_point())
        or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    }


def bare_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if f"{part}." not in WRAPPER_PREFIXES)


def output_weight(arrays: Arrays, layer: str | None, num_classes: int | None) -> str:
    """Return the name of the matrix with a row for each label. Refuse to choose among equals."""
    matrices = [name for name, array in arrays.items() if array.ndim == 2 and min(array.shape) > 0]
    if not matrices:
        raise InputError.at(
            "global_before",
            "it holds no matrix, and so no linear output layer to read",
            "Give the whole state dict of a model that ends in a torch.nn.Linear",
        )
    if layer is not None:
        for name in (bare_name(layer), f"{bare_name(layer)}.weight"):
            if name in matrices:
                return name
        raise InputError.at(
            "layer", f"no linear layer is named '{layer}'", suggest(layer, map(_layer, matrices))
        )
    # The order of the keys is no guide, since safetensors and Flower may sort them.
    candidates = [name for name in matrices if len(arrays[name]) == num_classes] or matrices
    for is_likelier in (_feeds_no_other, _has_bias, _has_usual_name):
        candidates = [name for name in candidates if is_likelier(name, arrays)] or candidates
    if len({re.sub(r"\d+", "", name) for name in candidates}) == 1:
        return max(candidates, key=lambda name: list(map(int, re.findall(r"\d+", name))))
    raise InputError.at(
        "layer",
        f"the output layer could be any of {', '.join(map(_layer, candidates))}",
        f"Name it, as in layer='{_layer(candidates[-1])}'",
    )


def _layer(name: str) -> str:
    return name.removesuffix(".weight")


def _feeds_no_other(name: str, arrays: Arrays) -> bool:
    others = (array for other, array in arrays.items() if other != name and array.ndim == 2)
    return all(array.shape[1] != len(arrays[name]) for array in others)


def _has_bias(name: str, arrays: Arrays) -> bool:
    return f"{name.removesuffix('weight')}bias" in arrays


def _has_usual_name(name: str, arrays: Arrays) -> bool:
    parts = [part for part in _layer(name).split(".") if not part.isdigit()]
    return bool(parts) and parts[-1].lower() in _USUAL_NAMES
