"""The weights that a user's training function leaves in its model, or returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.models.foreign import ForeignModule
from fedaudit.models.weights_file import by_position, renamed

Arrays = dict[str, Tensor]


def arrays_in(model: Any, module: nn.Module) -> Arrays | None:
    """Return a model's arrays under the names that `module` has, or None if it is no model."""
    if isinstance(module, ForeignModule) and (listed := module.arrays_of(model)) is not None:
        return module.state_from([torch.as_tensor(array) for array in listed]) or {}
    if not isinstance(model, nn.Module):
        return None
    arrays = dict(model.named_parameters()) | dict(model.named_buffers())
    return renamed(arrays, module.state_dict())


def returned_arrays(returned: Any, module: nn.Module) -> Arrays | None:
    """Find weights in what a function returned: a model, a state dict or a list of arrays.

    They may stand beside a loss or a count, in a tuple or a dict. Return None if there are none.
    """
    if (arrays := arrays_in(returned, module)) is not None:
        return arrays
    if hasattr(returned, "to_torch_state_dict"):  # Flower's ArrayRecord.
        returned = returned.to_torch_state_dict()
    if not isinstance(returned, Mapping | tuple | list):
        return None
    parts = dict(returned.items() if isinstance(returned, Mapping) else enumerate(returned))
    tensors = {
        str(name): torch.as_tensor(part)
        for name, part in parts.items()
        if isinstance(part, Tensor | np.generic | np.ndarray) and _holds_numbers(part)
    }
    state = module.state_dict()
    named = by_position(tensors, module) or renamed(tensors, state)
    if any(
        name in state and named[name].ndim and named[name].shape == state[name].shape
        for name in named
    ):
        return {name: named[name] for name in named if name in state}
    return next(filter(None, (returned_arrays(part, module) for part in parts.values())), None)


def _holds_numbers(array: Any) -> bool:
    return isinstance(array, Tensor) or array.dtype.kind in "biuf"
