"""The gradients of given records under any differentiable model, on the patches that are read."""

import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fedaudit.attacks.layer_inputs import layers_of, unread_matrices
from fedaudit.attacks.unmixing.gradients import (
    FullRank,
    Gradients,
    RankOne,
    concatenated,
)
from fedaudit.attacks.unmixing.patches import Matrix, Patch, patches_of
from fedaudit.attacks.unmixing.tape import layer_matrices, taped_gradients
from fedaudit.federation.layout import Slot
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.models.factory import ModelFactory
from fedaudit.support.seeding import stream
from fedaudit.tasks.task import Inputs, Task

_TRIAL_RECORDS = 5
_MOST_MATRICES = 12
_MOST_AUTOGRAD_WEIGHTS, _MOST_TABLE_WEIGHTS = 2**21, 2**14
_AUTOGRAD_VALUES = 2**24
"""The most that one pass of `vmap` writes out."""
_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class GradientReader:
    """Knows which patches of a model to read, and the quickest way that is right for each."""

    patches: tuple[Patch, ...]
    can_vectorise: bool = False

    @classmethod
    def of(cls, network: Network, records: Records) -> "GradientReader":
        """Return the reader of a model, after a trial on a few records of the kind it takes."""
        if network.factory not in _readers:
            _readers[network.factory] = _tried(network, records)
        return _readers[network.factory]

    @property
    def values(self) -> int:
        """The numbers that one record's gradients take."""
        return sum(patch.values for patch in self.patches)

    def reads_layer_of(self, name: str) -> bool:
        """Tell whether a patch lies in the layer that this array belongs to."""
        return any(_layer_of(patch.matrix.name) == _layer_of(name) for patch in self.patches)

    def cut(self, network: Network, weights: Tensor) -> list[Tensor]:
        """Return each patch of a model, of an update, or of a stack of them."""
        arrays = network.layout.views(weights)
        return [patch.cut(arrays, tuple(weights.shape[:-1])) for patch in self.patches]

    def gradients(
        self, network: Network, weights: Tensor, records: Records, task: Task
    ) -> list[Gradients]:
        """Return the records' gradients of the task's loss at these weights, for each patch."""
        taped = [patch for patch in self.patches if patch.matrix.layer is not None]
        others = [patch for patch in self.patches if patch.matrix.layer is None]
        parts: dict[Patch, list[Gradients]] = {patch: [] for patch in self.patches}
        module = network.load(weights)
        if taped:
            _use_batch_statistics(module, network)
        for chunk in network.chunks(len(records)) if taped else ():
            own = records.take(chunk)
            found = taped_gradients(module, taped, partial(_loss, network, task, own), len(own))
            for patch in taped:
                parts[patch].append(found.get(patch) or _zeros(patch, len(own), weights))
        module.eval()
        size = max(1, _AUTOGRAD_VALUES // max(1, sum(patch.matrix.size for patch in others)))
        size = min(size, network.chunks(len(records))[0].stop)
        differentiate = _vectorised if self.can_vectorise else _one_by_one
        for start in range(0, len(records), size) if others else ():
            own = records.take(slice(start, start + size))
            arrays = differentiate(network, module, task, own, [p.matrix.name for p in others])
            for patch in others:
                parts[patch].append(FullRank(patch.cut(arrays, (len(own),))))
        return [concatenated(parts.pop(patch)) for patch in self.patches]


_readers: WeakKeyDictionary[ModelFactory, GradientReader] = WeakKeyDictionary()


def _summed_loss(task: Task, outputs: Tensor, targets: Tensor) -> Tensor:
    if task.has_record_losses:
        return (task.record_losses(outputs, targets) * task.record_weights(targets)).sum()
    return task.loss(outputs, targets) * len(targets)


def _loss(network: Network, task: Task, records: Records, factors: Tensor | None = None) -> Tensor:
    """Return the records' summed loss. `factors` scale each one's gradient."""
    # cuDNN cannot differentiate a recurrent layer in eval mode.
    with (
        torch.backends.cudnn.flags(enabled=False)
        if network.device.type == "cuda"
        else nullcontext()
    ):
        outputs = network.forward(network.prepared(records, slice(None)))
    if factors is not None and outputs.requires_grad:
        outputs.register_hook(lambda slope: (slope.movedim(0, -1) * factors).movedim(-1, 0))
    return _summed_loss(task, outputs, task.targets(records.targets(), network.device))


def _use_batch_statistics(module: nn.Module, network: Network) -> None:
    """Let BatchNorm work as in training. Its running statistics lag far behind early on."""
    for path, layer in module.named_modules():
        if f"{path}.running_mean".lstrip(".") in network.layout.by_name:
            layer.train()


def _zeros(patch: Patch, count: int, like: Tensor) -> Gradients:
    return RankOne(*(like.new_zeros((count, side)) for side in patch.shape))


def _slopes(loss: Tensor, module: nn.Module, names: Sequence[str]) -> dict[str, Tensor]:
    arrays = [module.get_parameter(name) for name in names]
    if not loss.requires_grad:
        return dict(zip(names, map(torch.zeros_like, arrays), strict=True))
    return dict(zip(names, torch.autograd.grad(loss, arrays, materialize_grads=True), strict=True))


def _one_by_one(
    network: Network, module: nn.Module, task: Task, records: Records, names: Sequence[str]
) -> dict[str, Tensor]:
    with torch.enable_grad():
        each = [
            _slopes(_loss(network, task, records.take(slice(at, at + 1))), module, names)
            for at in range(len(records))
        ]
    return {name: torch.stack([own[name] for own in each]) for name in names}


def _vectorised(
    network: Network, module: nn.Module, task: Task, records: Records, names: Sequence[str]
) -> dict[str, Tensor]:
    def loss(arrays: dict[str, Tensor], inputs: Inputs, target: Tensor) -> Tensor:
        batch = inputs[None] if isinstance(inputs, Tensor) else tuple(x[None] for x in inputs)
        outputs = network.factory.forward(lambda *x: functional_call(module, arrays, x), batch)
        return _summed_loss(task, outputs, target[None])

    arrays = {name: module.get_parameter(name).detach() for name in names}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "There is a performance drop")
        found: dict[str, Tensor] = vmap(grad(loss), (None, 0, 0))(
            arrays, *network.batch(records, slice(None))
        )
    return found


def _tried(like: Network, records: Records) -> GradientReader:
    """Choose the patches, and take each shortcut only where it agrees with autograd."""
    # A copy, since a failed `vmap` can leave its own tensors in a module.
    network = Network(like.factory, 0, str(like.device))
    records = records.take(np.arange(_TRIAL_RECORDS) % len(records))
    layout, weights = network.layout, network.initial.clone()
    # A matrix that starts at zero, as in LoRA, would hide the gradients of those before it.
    nudge = stream(0, "trial").standard_normal(layout.parameters, np.float32)
    weights[: layout.parameters] += 1e-3 * torch.from_numpy(nudge).to(weights)
    module = network.load(weights)
    # An expert that takes some of the records may happen to take all of these few.
    unread = unread_matrices(like.factory)
    layers = [matrix for matrix in layer_matrices(module, layout) if matrix.name not in unread]
    taped = _agreeing(network, module, records, layers)
    covered = {name for matrix in taped for name in (matrix.name, matrix.bias)}
    slots = [s for s in layout.slots if s.span.stop <= layout.parameters and s.name not in covered]
    others = _worth_autograd(network, slots, sum(matrix.size for matrix in taped))
    patches = patches_of([*_spread(taped), *others], layout.parameters)
    if names := [matrix.name for matrix in others]:
        trial = network, module, network.task, records.take(slice(2)), names
        expected = _one_by_one(*trial)
        with suppress(Exception):  # Control flow that depends on the data cannot be vectorised.
            found = _vectorised(*trial)
            return GradientReader(patches, all(_is_close(found[n], expected[n]) for n in names))
    return GradientReader(patches)


def _agreeing(
    network: Network, module: nn.Module, records: Records, layers: Sequence[Matrix]
) -> list[Matrix]:
    """Return the matrices whose taped gradients are right, record by record."""
    if not layers:
        return []
    patches, count = [Patch.of(matrix, 8, 16) for matrix in layers], len(records)
    factors = torch.linspace(-1, 2, count, device=network.device)
    found = taped_gradients(module, patches, partial(_loss, network, network.task, records), count)
    names = [name for matrix in layers for name in (matrix.name, matrix.bias) if name]
    with torch.enable_grad():
        expected = _slopes(_loss(network, network.task, records, factors), module, names)
    return [
        replace(patch.matrix, is_rank_one=isinstance(own, RankOne))
        for patch, own in found.items()
        if _is_close(own.weighted_sums(factors[None])[0], patch.cut(expected))
    ]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())


def _spread(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Return a few matrices from all depths, with the first and the last."""
    if len(matrices) <= _MOST_MATRICES:
        return list(matrices)
    return [matrices[round(at)] for at in np.linspace(0, len(matrices) - 1, _MOST_MATRICES)]


def _worth_autograd(network: Network, slots: Sequence[Slot], taped_weights: int) -> list[Matrix]:
    """Return the other arrays that are worth a slower pass.

    Those are the matrices that meet a record's own inputs in a way that no other attack reads,
    and any arrays that hold a good part of the weights.
    """
    matrices = [_as_matrix(slot) for slot in slots if slot.span.stop > slot.span.start]
    layers = set(map(_layer_of, unread_matrices(network.factory)))
    first = [m for m in matrices if _layer_of(m.name) in layers and min(m.rows, m.channels) > 1]
    rest = sorted((m for m in matrices if m not in first), key=lambda matrix: -matrix.size)
    if taped_weights:
        # A record touches few rows of a large table, and `touched-inputs` reads those.
        tables = {layer.name for layer in layers_of(network.factory) if layer.kind == "lookup"}
        most = {True: _MOST_TABLE_WEIGHTS, False: _MOST_AUTOGRAD_WEIGHTS}
        rest = [matrix for matrix in rest if matrix.size <= most[matrix.name in tables]]
    if 3 * sum(matrix.size for matrix in rest) < taped_weights:
        rest = []
    totals = np.cumsum([0, *(matrix.size for matrix in rest)])
    affordable = [
        m for m, total in zip(rest, totals, strict=False) if total < _MOST_AUTOGRAD_WEIGHTS
    ]
    return [*first, *affordable][:_MOST_MATRICES]


def _layer_of(name: str) -> str:
    """Return the layer of an array. One may be made of several, as under `weight_norm`."""
    return name.rpartition(".")[0]


def _as_matrix(slot: Slot) -> Matrix:
    rows = slot.shape[0] if len(slot.shape) > 1 else 1
    return Matrix(slot.name, rows, math.prod(slot.shape) // rows)
