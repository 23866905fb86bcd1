"""The ways to take each record's gradient so that no other record can change it.

Each takes an *objective*: a module that is called with a batch's tensors, and returns each
record's loss. `UnitLoop` suits any objective. `VectorisedPass` is faster, and suits those that
`torch.vmap` can follow, which also treats every record as if it came alone.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedaudit.federation.plain import trainable
from fedaudit.privacy.gradients.forms import (
    MOST_GRADIENT_VALUES,
    Explicit,
    Gradients,
    RecordGradients,
    SeveralUses,
    Sums,
)
from fedaudit.privacy.gradients.isolation import Isolation
from fedaudit.privacy.gradients.layer_rules import rule_of

Batch = tuple[Tensor, ...]
"""Some records' tensors, each with a row for every record."""

_MOST_RECORDS = 512


class UnitLoop:
    """Runs one unit at a time, record by record, on its own copy of all the weights."""

    def __init__(self, objective: nn.Module) -> None:
        self._objective, self._isolation = objective, Isolation(objective)
        # Frozen weights can be large, so the units share one copy, which `rewritten` checks.
        frozen = (p for p in objective.parameters() if not p.requires_grad)
        self._frozen = {p: p.detach().clone() for p in frozen}

    @contextmanager
    def lent(self) -> Iterator[Sums]:
        """Run a block on a copy of the weights, and give the copies of those that train."""
        copies = {p: p.detach().clone().requires_grad_() for p in trainable(self._objective)}
        with self._isolation.fresh(self._frozen | copies):
            yield copies

    def summed_gradient(self, unit: Iterable[Batch]) -> Sums:
        """Return the sum of the gradients of one unit's records."""
        with self.lent() as copies:
            for record in records_of(unit):
                if (loss := self._objective(*record).sum()).requires_grad:
                    loss.backward(inputs=list(copies.values()))
        return {p: own.grad.to_dense() for p, own in copies.items() if own.grad is not None}

    def rewritten(self) -> list[str]:
        """Return the names of the frozen weights that a pass has written to."""
        named = self._objective.named_parameters()
        return [n for n, p in named if p in self._frozen and not is_same(p, self._frozen[p])]


class VectorisedPass:
    """Runs a whole batch under `torch.vmap`.

    The `ghosts` are the parameters whose gradients follow from their layer's rule. Of every other
    parameter, each record gets a view of its own. With `has_channels_last`, convolutions hand on
    their maps in the layout in which pooling is fastest, which a model's `view` may refuse.
    """

    def __init__(
        self,
        objective: nn.Module,
        ghosts: Collection[nn.Parameter],
        *,
        has_channels_last: bool = False,
    ) -> None:
        self._objective, self._isolation, self._ghosts = objective, Isolation(objective), ghosts
        self._viewed = [p for p in trainable(objective) if p not in ghosts]
        self._rules = {
            layer: rule
            for layer in objective.modules()
            if any(p in ghosts for p in layer.parameters(recurse=False))
            if (rule := rule_of(layer))
        }
        self._calls: list[tuple[nn.Module, Tensor, GradientEdge]] = []
        self._has_channels_last = has_channels_last
        self._cut: Tensor | None = None

    @property
    def most_records(self) -> int:
        """The most records that one pass may take, for the sake of memory."""
        values = sum(parameter.numel() for parameter in self._viewed)
        return max(1, min(_MOST_RECORDS, MOST_GRADIENT_VALUES // max(values, 1)))

    def gradients(self, batch: Batch) -> Gradients:
        """Return each record's gradient for every parameter that the batch reaches."""
        losses, views = self._losses(batch)
        calls, self._calls = self._calls, []
        if not losses.requires_grad:
            return {}
        wanted: list[Any] = [*views.values(), *(edge for _, _, edge in calls)]
        found = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
        uses: dict[nn.Parameter, list[RecordGradients]] = defaultdict(list)
        for parameter, rows in zip(views, found, strict=False):
            if rows is not None:
                uses[parameter].append(Explicit(parameter.shape, rows.to_dense()))
        for (layer, inputs, _), errors in zip(calls, found[len(views) :], strict=True):
            if errors is not None:
                for parameter, own in self._by_rule(layer, inputs, errors):
                    uses[parameter].append(own)
        return {p: u[0] if len(u) == 1 else SeveralUses(p.shape, u) for p, u in uses.items()}

    def missed(self, batch: Batch) -> set[nn.Parameter]:
        """Return the parameters of whose gradient `gradients` would lack a part.

        Those are the ones that the loss still depends on when the layers' own uses are cut off.
        """
        self._cut = torch.zeros((), requires_grad=True, device=batch[0].device)
        try:
            losses, parameters = self._losses(batch)[0], trainable(self._objective)
        finally:
            self._cut, self._calls = None, []
        found = torch.autograd.grad(losses.sum(), parameters, allow_unused=True)
        return {p for p, gradient in zip(parameters, found, strict=True) if gradient is not None}

    def _losses(self, batch: Batch) -> tuple[Tensor, Sums]:
        count = len(batch[0])
        views = {p: p.detach().expand(count, *p.shape).requires_grad_() for p in self._viewed}

        def losses(own_views: list[Tensor], *record: Tensor) -> Any:
            self._isolation.put(dict(zip(views, own_views, strict=True)))

            level = _functorch.current_level()

            def tap(layer: nn.Module, inputs: Tensor, output: Tensor) -> Tensor:
                inputs, output = (_whole_batch(seen, level, count) for seen in (inputs, output))
                if self._has_channels_last and type(layer) is nn.Conv2d:
                    output = output.movedim(-3, -1).contiguous().movedim(-1, -3)
                return _functorch._add_batch_dim(self._note(layer, inputs, output), 0, level)

            with self._tapped(tap):
                return self._objective(*record)

        with self._isolation.fresh({}), _without_shortcuts():
            alone = (part[:, None] for part in batch)
            return torch.vmap(losses, randomness="different")(list(views.values()), *alone), views

    @contextmanager
    def _tapped(self, tap: Callable[[nn.Module, Tensor, Tensor], Tensor]) -> Iterator[None]:
        def hook(layer: nn.Module, args: Any, named: Any, output: Tensor) -> Tensor:
            return tap(layer, (args or tuple(named.values()))[0], output)

        with ExitStack() as hooks:
            for layer in self._rules:
                hooks.enter_context(
                    layer.register_forward_hook(hook, prepend=True, with_kwargs=True)
                )
            yield

    def _note(self, layer: nn.Module, inputs: Tensor, output: Tensor) -> Tensor:
        """Keep a layer's inputs, and the place in the graph where its outputs' gradient arrives."""
        if not output.requires_grad:
            return output
        if self._cut is not None:
            return output.detach() + self._cut + (inputs.sum() if inputs.requires_grad else 0)
        if output._base is not None:
            # If a view were changed in place, its gradient would go round the edge.
            output = output.clone()
        self._calls.append((layer, inputs.detach(), get_gradient_edge(output)))
        return output

    def _by_rule(
        self, layer: Any, inputs: Tensor, errors: Tensor
    ) -> Iterator[tuple[nn.Parameter, RecordGradients]]:
        kind = layer.weight.dtype if layer.weight.requires_grad else layer.bias.dtype
        inputs = inputs.to(kind) if inputs.is_floating_point() else inputs
        weight, bias = self._rules[layer](layer, inputs, errors.to(kind))
        for name, parameter in layer._parameters.items():
            if parameter in self._ghosts:
                yield parameter, weight if name == "weight" else Explicit(parameter.shape, bias)


class BatchedPass(VectorisedPass):
    """Runs a batch the ordinary way, which is faster still.

    It is only for fedaudit's own networks and tasks, which the tests hold to `UnitLoop`.
    """

    def _losses(self, batch: Batch) -> tuple[Tensor, Sums]:
        with self._tapped(self._note):
            return self._objective(*batch), {}

    def _by_rule(
        self, layer: Any, inputs: Tensor, errors: Tensor
    ) -> Iterator[tuple[nn.Parameter, RecordGradients]]:
        return super()._by_rule(layer, inputs[:, None], errors[:, None])


def _whole_batch(seen: Tensor, level: int, count: int) -> Tensor:
    """Return the batch behind the tensor that `torch.vmap` shows of one record."""
    if _functorch.current_level() != level:
        raise NotImplementedError("The model calls a layer under a transform of its own.")
    whole, axis = _functorch._unwrap_batched(seen, level)
    if axis is None:  # A position is looked up once, and each record has its own gradient for it.
        return whole.expand(count, *whole.shape)
    return whole.movedim(axis, 0) if axis else whole


@contextmanager
def _without_shortcuts() -> Iterator[None]:
    """Turn off fused attention and branches on a mask's values, which vmap cannot follow."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop")
        if hasattr(masking := sys.modules.get("transformers.masking_utils"), "is_tracing"):
            stack.enter_context(patch.object(masking, "is_tracing", lambda *_: True))
        yield


def records_of(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield each record as a batch of one."""
    for batch in batches:
        for row in range(len(batch[0])):
            yield tuple(part[row : row + 1].clone() for part in batch)


def is_same(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return first.equal(second) or torch.allclose(first, second, 0, 0, equal_nan=True)
