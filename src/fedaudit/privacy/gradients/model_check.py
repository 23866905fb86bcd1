"""The layers that cannot be trained privately, found without running the model."""

from collections import defaultdict

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from fedaudit.data.naming import listing
from fedaudit.support.errors import Fault


def layer_faults(module: nn.Module, *, is_built_in: bool = False) -> list[Fault]:
    """Return a fault for each kind of layer that DP-SGD cannot train, in a module in training mode.

    Args:
        module: The model.
        is_built_in: Whether the spec's keys, and not the user's code, choose its layers.
    """
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, layer in module.named_modules():
        if trouble := _trouble(layer, is_built_in):
            found[trouble].append(name or "the model")
    return [
        Fault("model", f"dp-sgd cannot train {listing(names)}: {cause}", remedy)
        for (cause, remedy), names in found.items()
    ]


def _trouble(layer: nn.Module, is_built_in: bool) -> tuple[str, str] | None:
    if isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats):
        own = "Use GroupNorm or LayerNorm in its place, or freeze it, as model.freeze does"
        remedy = 'Set model.norm = "group"' if is_built_in else own
        return "BatchNorm mixes the records of a batch, so clipping one bounds nothing", remedy
    if isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
        return "no noise covers its running statistics", "Set track_running_stats=False"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        cause = "max_norm rewrites the rows that a batch looks up, outside the clipping and noise"
        return cause, "Remove max_norm, and normalise the embedding's outputs if you need to"
    if isinstance(layer, torch.jit.ScriptModule):
        return "TorchScript hides what a pass writes", "Pass the model as it was before scripting"
    trained = [p for p in layer.parameters(recurse=False) if p.requires_grad]
    if any(map(nn.parameter.is_lazy, trained)):
        return "a lazy layer has no size yet", "Run one made-up batch through the model first"
    if any(p.dtype not in (torch.float32, torch.float64) for p in trained):
        cause = "its weights' type is too coarse for clipping, or is not real"
        return cause, "Keep the weights that train in float32, as model.float() does"
    return None
