"""Ghost clipping: the norms and the weighted sum of the records' gradients, without the gradients.

A layer's inputs and the gradient of its outputs determine both (Li et al. 2022). They are kept
from one backward pass, so no second pass is needed (Bu et al. 2023).
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

MOST_GRADIENT_VALUES = 2**25
"""Where records' gradients have to be written out, they take at most some 128 MB at a time."""
_ROUNDING = 1e-6


class RecordGradients(ABC):
    """One parameter's gradient for each record of a batch, in whatever form is cheapest."""

    shape: torch.Size
    """The parameter's."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def written_out(self, records: slice) -> Tensor:
        """These records' gradients, a row each."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """The sum of the gradients, with a weight for each record."""

    def squared_norms(self) -> Tensor:
        size = max(1, MOST_GRADIENT_VALUES // self.shape.numel())
        parts = (self.written_out(slice(at, at + size)) for at in range(0, len(self), size))
        return torch.cat([_squared_norms(part) for part in parts])

    def made_finite(self) -> Self:
        """With zeros for NaNs and infinities, which would outlast a weight of 0."""
        tensors = {k: v.nan_to_num(0, 0, 0) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors)  # type: ignore[type-var]


Gradients = dict[nn.Parameter, RecordGradients]


class RowMismatchError(Exception):
    """A layer was not given one row for each record."""


@dataclass
class Explicit(RecordGradients):
    """Gradients that are written out anyway, as those of a bias are."""

    shape: torch.Size
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def written_out(self, records: slice) -> Tensor:
        return self.rows[records].reshape(-1, self.shape.numel())

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return (weights @ self.rows.reshape(len(self), -1)).view(self.shape)

    def squared_norms(self) -> Tensor:
        return _squared_norms(self.rows)


@dataclass
class _Products(RecordGradients):
    """Each record's gradient is leftᵀ right, where both are (records, positions, features)."""

    shape: torch.Size
    left: Tensor
    right: Tensor

    def __len__(self) -> int:
        return len(self.left)

    def written_out(self, records: slice) -> Tensor:
        return (self.left[records].mT @ self.right[records]).flatten(1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        left = (self.left * weights[:, None, None]).flatten(0, 1)
        return (left.T @ self.right.flatten(0, 1)).view(self.shape)

    def squared_norms(self) -> Tensor:
        positions = self.left.shape[1]
        if positions == 1:
            return _squared_norms(self.left) * _squared_norms(self.right)
        if not _ghost_is_cheaper(positions, self.left.shape[2], self.right.shape[2]):
            return super().squared_norms()
        terms = (self.left @ self.left.mT) * (self.right @ self.right.mT)
        # Terms may cancel, and a norm that is rounded down would let too much through.
        return terms.sum((1, 2)) + _ROUNDING * terms.abs().sum((1, 2))


@dataclass
class _Lookups(RecordGradients):
    """An embedding's: each of a record's `ids` adds the gradient at its position to one row."""

    shape: torch.Size
    ids: Tensor
    errors: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def written_out(self, records: slice) -> Tensor:
        ids, errors = self.ids[records], self.errors[records]
        rows = errors.new_zeros(len(ids), *self.shape)
        return rows.scatter_add_(1, ids[..., None].expand_as(errors), errors).flatten(1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        errors = (self.errors * weights[:, None, None]).flatten(0, 1)
        return errors.new_zeros(self.shape).index_add_(0, self.ids.flatten(), errors)

    def squared_norms(self) -> Tensor:
        records = torch.arange(len(self), device=self.ids.device)[:, None]
        pairs, places = torch.unique(
            (records * self.shape[0] + self.ids).flatten(), return_inverse=True
        )
        errors = self.errors.flatten(0, 1)
        rows = errors.new_zeros(len(pairs), self.shape[1]).index_add_(0, places, errors)
        return rows.new_zeros(len(self)).index_add_(0, pairs // self.shape[0], _squared_norms(rows))


@dataclass
class _Convolutions(RecordGradients):
    shape: torch.Size
    layer: nn.modules.conv._ConvNd
    padding: Sequence[int]
    inputs: Tensor
    errors: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def written_out(self, records: slice) -> Tensor:
        # Side by side as groups of channels, the records do not meet.
        inputs, errors = self.inputs[records], self.errors[records]
        count = len(inputs)
        joined = self._gradient(inputs.flatten(0, 1)[None], errors.flatten(0, 1)[None], count)
        return joined.reshape(count, -1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        errors = self.errors * weights.view(-1, *[1] * (self.errors.ndim - 1))
        return self._gradient(self.inputs, errors, 1)

    def squared_norms(self) -> Tensor:
        layer, positions = self.layer, math.prod(self.errors.shape[2:])
        is_plain = isinstance(layer, nn.Conv2d) and layer.groups == 1
        if not (is_plain and _ghost_is_cheaper(positions, self.shape[0], self.shape[1:].numel())):
            return super().squared_norms()
        patches = functional.unfold(
            self.inputs, layer.kernel_size, layer.dilation, tuple(self.padding), layer.stride
        )
        return _Products(self.shape, self.errors.flatten(2).mT, patches.mT).squared_norms()

    def _gradient(self, inputs: Tensor, errors: Tensor, copies: int) -> Tensor:
        layer = self.layer
        weight = inputs.new_empty(copies * self.shape[0], *self.shape[1:])
        geometry = layer.stride, self.padding, layer.dilation, layer.transposed
        gradient: Tensor = torch.ops.aten.convolution_backward(
            *(errors, inputs, weight, None, *geometry, layer.output_padding),
            copies * layer.groups,
            (False, True, False),
        )[1]
        return gradient


@dataclass
class _Shared(RecordGradients):
    """Those of a parameter that is used several times in one pass."""

    shape: torch.Size
    uses: Sequence[RecordGradients]

    def __len__(self) -> int:
        return len(self.uses[0])

    def written_out(self, records: slice) -> Tensor:
        first, *others = self.uses
        return sum((use.written_out(records) for use in others), first.written_out(records))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        first, *others = self.uses
        return sum((use.weighted_sum(weights) for use in others), first.weighted_sum(weights))

    def made_finite(self) -> Self:
        return replace(self, uses=[use.made_finite() for use in self.uses])


def _squared_norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows.reshape(len(rows), -1), dim=1)
    return norms.square()


def _ghost_is_cheaper(positions: int, outputs: int, inputs: int) -> bool:
    return positions * (outputs + inputs) < outputs * inputs


_Rule = Callable[[Any, Tensor, Tensor], tuple[RecordGradients, Tensor]]
"""From a layer, its inputs and its outputs' gradient, to the weight's gradients and the bias's."""


def _dense(layer: Any, inputs: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    inputs, errors = (part.reshape(len(part), -1, part.shape[-1]) for part in (inputs, errors))
    factors = (errors, inputs) if isinstance(layer, nn.Linear) else (inputs, errors)
    return _Products(layer.weight.shape, *factors), errors.sum(1)


def _embedding(layer: Any, ids: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    ids = ids.reshape(len(ids), -1).long()
    errors = errors.reshape(*ids.shape, -1)
    if layer.padding_idx is not None:
        errors = errors.masked_fill((ids == layer.padding_idx)[..., None], 0)
    return _Lookups(layer.weight.shape, ids, errors), errors


def _convolution(layer: Any, inputs: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    padding = layer.padding
    if isinstance(padding, str) or layer.padding_mode != "zeros":
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        inputs = functional.pad(inputs, layer._reversed_padding_repeated_twice, mode)
        padding = [0] * len(layer.stride)
    weight = _Convolutions(layer.weight.shape, layer, padding, inputs, errors)
    return weight, errors.flatten(2).sum(2)


def _channel_norm(layer: Any, inputs: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    groups = layer.num_groups if isinstance(layer, nn.GroupNorm) else inputs.shape[1]
    normal = torch.group_norm(inputs, groups, eps=layer.eps)
    weight, bias = (
        part.reshape(*errors.shape[:2], -1).sum(2) for part in (normal * errors, errors)
    )
    return Explicit(layer.weight.shape, weight), bias


def _feature_norm(layer: Any, inputs: Tensor, errors: Tensor) -> tuple[RecordGradients, Tensor]:
    if isinstance(layer, nn.LayerNorm):
        normal = functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
    else:
        normal = functional.rms_norm(inputs, list(layer.normalized_shape), eps=layer.eps)
    shape = len(errors), -1, layer.weight.numel()
    weight, bias = (part.reshape(shape).sum(1) for part in (normal * errors, errors))
    return Explicit(layer.weight.shape, weight), bias


_KINDS: dict[_Rule, tuple[type[nn.Module], ...]] = {
    _dense: (nn.Linear,),
    _embedding: (nn.Embedding,),
    _convolution: (
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    ),
    _channel_norm: (nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    _feature_norm: (nn.LayerNorm, nn.RMSNorm),
}
_RULES = {kind.forward: rule for rule, kinds in _KINDS.items() for kind in kinds}
_TRANSPOSED_DENSE = "transformers.pytorch_utils.Conv1D"


def _rule_of(layer: nn.Module) -> _Rule | None:
    """By the layer's `forward`, so that a subclass which changes it gets none."""
    kind, names = type(layer), {name for name, _ in layer.named_parameters()}
    if not {"weight"} <= names <= {"weight", "bias"} or "forward" in vars(layer):
        return None
    if f"{kind.__module__}.{kind.__name__}" == _TRANSPOSED_DENSE:
        return _dense
    if kind.__module__.startswith("opacus."):  # Its recurrent layers shrink a batch as they go.
        return None
    return _RULES.get(kind.forward)


def _trained_layers(module: nn.Module) -> Iterator[nn.Module]:
    for layer in module.modules():
        if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
            yield layer


def allows_ghost_clipping(module: nn.Module) -> bool:
    return all(map(_rule_of, _trained_layers(module)))


class GhostTape:
    """Notes the trained layers' inputs from `start` on, and turns them into `gradients`."""

    def __init__(self, module: nn.Module) -> None:
        self._records = 0
        self._rules = {layer: _rule_of(layer) for layer in _trained_layers(module)}
        self._calls: list[tuple[nn.Module, Tensor, GradientEdge]] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self._rules:
                hook = layer.register_forward_hook(self._note, prepend=True, with_kwargs=True)
                hooks.callback(hook.remove)
            yield

    def start(self, records: int) -> None:
        self._records, self._calls = records, []

    def gradients(self, losses: Tensor) -> Gradients:
        calls, self._calls = self._calls, []
        if not calls or not losses.requires_grad:
            return {}
        edges = [edge for _, _, edge in calls]
        all_errors = torch.autograd.grad(losses.sum(), edges, allow_unused=True)
        uses: dict[nn.Parameter, list[RecordGradients]] = defaultdict(list)
        for (layer, inputs, _), errors in zip(calls, all_errors, strict=True):
            if errors is None or not (rule := self._rules[layer]):
                continue
            if len(inputs) != self._records or errors.ndim < 2:
                raise RowMismatchError
            weight, bias = rule(layer, inputs, errors)
            for name, parameter in layer._parameters.items():
                if parameter is not None and parameter.requires_grad:
                    own = weight if name == "weight" else Explicit(parameter.shape, bias)
                    uses[parameter].append(own)
        return {p: own[0] if len(own) == 1 else _Shared(p.shape, own) for p, own in uses.items()}

    def _note(
        self, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
    ) -> Tensor:
        if not output.requires_grad:
            return output
        inputs = (args or tuple(kwargs.values()))[0].detach()
        if isinstance(layer, nn.Embedding) and inputs.ndim > 1 and len(inputs) == 1 < self._records:
            # Positions are looked up once for all records, and each has a gradient of its own.
            inputs, output = (t.expand(self._records, *t.shape[1:]) for t in (inputs, output))
        if output._base is not None:
            # If a view were changed in place, its gradient would go round the edge.
            output = output.clone()
        self._calls.append((layer, inputs, get_gradient_edge(output)))
        return output
