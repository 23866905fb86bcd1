"""Rough time and memory from a model's shape alone, to order jobs and to count workers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fedaudit.jobs.job import Effort
from fedaudit.jobs.machine import usable_cores, usable_memory
from fedaudit.models.factory import ModelFactory
from fedaudit.questions.recipe import Recipe
from fedaudit.support.randomness import seeded_globals

PROCESS_BYTES = 350 * 2**20
"""A worker with PyTorch and SciPy loaded."""
_PRODUCTS_A_SECOND = 20e9
_STEP_SECONDS = 1e-4
_JOB_SECONDS = 0.01


@dataclass(frozen=True)
class Shape:
    weights: int
    trained: int
    products: int
    """Multiplications in one record's forward pass."""
    activations: int
    """Numbers that the layers put out for one record."""


_shapes: WeakKeyDictionary[ModelFactory, Shape] = WeakKeyDictionary()


def shape_of(model: ModelFactory) -> Shape:
    if model not in _shapes:
        _shapes[model] = _measured(model)
    return _shapes[model]


def rough_seconds(effort: Effort) -> float:
    recipe, settings = effort.recipe, effort.recipe.federation
    forward = shape_of(recipe.model).products / _PRODUCTS_A_SECOND
    sizes = recipe.client_sizes
    share = settings.clients_per_round(len(sizes)) / len(sizes)
    visits = settings.rounds * settings.local_epochs * share * sum(sizes)
    federation = visits * (3 * forward + _STEP_SECONDS / settings.batch_size)
    work = effort.federations * federation + effort.queries * forward + effort.seconds
    return _JOB_SECONDS + work


def bytes_for(recipe: Recipe) -> int:
    """One worker's peak, without the data, which the workers of a machine share."""
    shape, settings, clients = shape_of(recipe.model), recipe.federation, len(recipe.client_sizes)
    # Two rounds are alive at once. Clipping makes copies, and so does sorting for a median.
    copies = 2 + 2 * bool(recipe.defenses) + 3 * (settings.aggregator == "fedmedian")
    circles = 1 if settings.topology in ("server", "full") else clients
    models = copies * math.ceil(settings.clients_per_round(clients)) + 3 * circles + 6
    batch = min(settings.batch_size, max(recipe.client_sizes))
    numbers = models * shape.trained + 2 * shape.weights + 2 * batch * shape.activations
    return PROCESS_BYTES + 4 * numbers


def default_workers(efforts: Iterable[Effort], devices: list[str]) -> int:
    """One for each GPU or each core, but no more than fit in memory."""
    most = usable_cores() if devices == ["cpu"] else len(devices)
    each = max(map(bytes_for, {effort.recipe for effort in efforts}), default=PROCESS_BYTES)
    return max(1, min(most, usable_memory() // each))


def _measured(model: ModelFactory) -> Shape:
    module = model.build(0).eval()
    products, activations = 0, 0
    records = 2

    def count(layer: nn.Module, _: object, output: object) -> None:
        nonlocal products, activations
        if isinstance(output, Tensor):
            activations += output.numel()
            weight = getattr(layer, "weight", None)
            has_matrix = isinstance(weight, Tensor) and weight.ndim > 1
            products += output.numel() * (weight[0].numel() if has_matrix else 1)  # type: ignore[index]

    for layer in module.modules():
        if next(layer.children(), None) is None and not isinstance(layer, torch.jit.ScriptModule):
            layer.register_forward_hook(count)
    with torch.no_grad(), seeded_globals(0):
        module(torch.zeros(records, *model.input_shape))
    weights = sum(parameter.numel() for parameter in module.parameters())
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
    inputs = math.prod(model.input_shape)
    return Shape(
        weights, trained, max(weights, products // records), inputs + activations // records
    )
