"""How the usual layers' gradients follow from their inputs and the gradient of their outputs.

A rule's tensors have an axis for the records, and then the shape that the layer sees for one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedaudit.privacy.gradients.forms import (
    Convolutions,
    Explicit,
    Lookups,
    Products,
    RecordGradients,
)

Rule = Callable[[Any, Tensor, Tensor], tuple[RecordGradients, Tensor]]
"""Takes a layer, its inputs and its outputs' gradient. Gives the weight's and bias's gradients."""


def _dense(layer: Any, inputs: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    inputs, errors = (part.reshape(len(part), -1, part.shape[-1]) for part in (inputs, errors))
    factors = (errors, inputs) if isinstance(layer, nn.Linear) else (inputs, errors)
    return _cheapest(Products(layer.weight.shape, *factors), inputs.shape[1]), errors.sum(1)


def _embedding(layer: Any, ids: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    ids = ids.reshape(len(ids), -1).long()
    errors = errors.reshape(*ids.shape, -1)
    if layer.padding_idx is not None:
        errors = errors.masked_fill((ids == layer.padding_idx)[..., None], 0)
    return Lookups(layer.weight.shape, ids, errors), errors


def _convolution(layer: Any, inputs: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    count, shape, padding = len(inputs), layer.weight.shape, layer.padding
    inputs, errors = (part.reshape(-1, *part.shape[1 - len(shape) :]) for part in (inputs, errors))
    if isinstance(padding, str) or layer.padding_mode != "zeros":
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        inputs = functional.pad(inputs, layer._reversed_padding_repeated_twice, mode)
        padding = [0] * len(layer.stride)
    weight = Convolutions(shape, layer, padding, inputs, errors)
    bias = _per_record(errors.flatten(2).sum(2), count)
    if len(inputs) > count:  # A record has several images, such as the frames of a video.
        return Explicit(shape, _per_record(weight.written_out(slice(None)), count)), bias
    return _cheapest(weight, math.prod(errors.shape[2:])), bias


def _channel_norm(layer: Any, inputs: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    count, channels = len(inputs), len(layer.weight)
    is_group_norm = isinstance(layer, nn.GroupNorm)
    first = 2 if is_group_norm else inputs.ndim - layer._get_no_batch_dim()
    pixels = math.prod(inputs.shape[first + 1 :])
    inputs, errors = (part.reshape(-1, channels, pixels) for part in (inputs, errors))
    groups = layer.num_groups if is_group_norm else channels
    normal = torch.group_norm(inputs, groups, eps=layer.eps)
    weight, bias = (_per_record(part.sum(2), count) for part in (normal * errors, errors))
    return Explicit(layer.weight.shape, weight), bias


def _feature_norm(layer: Any, inputs: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    if isinstance(layer, nn.LayerNorm):
        normal = functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
    else:
        normal = functional.rms_norm(inputs, list(layer.normalized_shape), eps=layer.eps)
    shape = len(errors), -1, layer.weight.numel()
    weight, bias = (part.reshape(shape).sum(1) for part in (normal * errors, errors))
    return Explicit(layer.weight.shape, weight), bias


def _per_record(rows: Tensor, count: int) -> Tensor:
    return rows if len(rows) == count else rows.view(count, -1, rows.shape[1]).sum(1)


def _cheapest(gradients: RecordGradients, positions: int) -> RecordGradients:
    """Write the gradients out where they are smaller than what they are made of."""
    outputs, inputs = gradients.shape[0], gradients.shape[1:].numel()
    if positions * (outputs + inputs) < outputs * inputs:
        return gradients
    return Explicit(gradients.shape, gradients.written_out(slice(None)))


_KINDS: dict[Rule, tuple[type[nn.Module], ...]] = {
    _dense: (nn.Linear,),
    _embedding: (nn.Embedding,),
    _convolution: (
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    ),
    _channel_norm: (nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    _feature_norm: (nn.LayerNorm, nn.RMSNorm),
}
_RULES = {kind: rule for rule, kinds in _KINDS.items() for kind in kinds}
_TRANSPOSED_DENSE = "transformers.pytorch_utils.Conv1D"


def rule_of(layer: nn.Module) -> Rule | None:
    """Return the layer's rule. A subclass gets none, since it may compute something else."""
    kind, names = type(layer), {name for name, _ in layer.named_parameters()}
    if not {"weight"} <= names <= {"weight", "bias"} or "forward" in vars(layer):
        return None
    if getattr(layer, "scale_grad_by_freq", False) or getattr(layer, "track_running_stats", False):
        return None
    if f"{kind.__module__}.{kind.__name__}" == _TRANSPOSED_DENSE:
        return _dense
    return _RULES.get(kind)
