"""The time and memory that a recipe takes: roughly from its model's size, or by a short trial."""

import math
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.federation import frozen
from fedaudit.federation.records import ALL, Positions, Records, chunks
from fedaudit.federation.simulator import Simulator
from fedaudit.jobs.job import Rates
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals

if TYPE_CHECKING:
    from fedaudit.sources.recipe import Recipe

_PRODUCTS_A_SECOND = 20e9
_STEP_SECONDS = 1e-4
_MOST_CLIENTS = 32
_READ_WEIGHTS, _MOST_GRADIENT_VALUES = 2**15, 2**26
"""About how much of a record's gradient the attacks read, and how much they hold at once."""
_MOST_MAPPED_BYTES = 2**28
"""Workers share the data, and the system can drop its pages, so only this much is counted."""


@dataclass(frozen=True, eq=False)
class RecipeCost:
    """The `Cost` by which a recipe's jobs are scheduled."""

    recipe: "Recipe"

    @cached_property
    def kind(self) -> Hashable:
        recipe = self.recipe
        return size_of(recipe.model), recipe.federation.precision, *map(type, recipe.defenses)

    @cached_property
    def peak_bytes(self) -> int:
        size, settings = size_of(self.recipe.model), self.recipe.federation
        clients = len(self.recipe.client_sizes)
        # Two rounds are alive at once. Clipping makes copies, and so does sorting for a median.
        copies = 2 + 2 * bool(self.recipe.defenses) + 3 * (settings.aggregator == "fedmedian")
        groups = 1 if settings.topology in ("server", "full") else clients
        models = copies * math.ceil(settings.clients_per_round(clients)) + 3 * groups + 6
        batch = min(settings.batch_size, max(self.recipe.client_sizes))
        training = models * size.trained + 2 * size.weights + 2 * batch * size.activations
        mapped = min(self.recipe.dataset.features.nbytes, _MOST_MAPPED_BYTES)
        return 4 * (training + self._attack_values()) + mapped

    def _attack_values(self) -> int:
        """Count the numbers that the attacks, and the kept outputs of frozen layers, may hold."""
        model, records = self.recipe.model, len(self.recipe.dataset.features)
        size = size_of(model)
        gradients = min(records * min(size.trained, _READ_WEIGHTS), _MOST_GRADIENT_VALUES)
        # Attacks take whole chunks of records forward and backward, and not just one batch.
        chunk = min(records, chunks(1, model.input_shape, math.prod(model.output_shape))[0].stop)
        kept = min(records * size.activations, frozen.MOST_BYTES // 4) if model.frozen else 0
        return 2 * gradients + 3 * chunk * size.activations + kept

    @cached_property
    def rough_rates(self) -> Rates:
        settings, sizes = self.recipe.federation, self.recipe.client_sizes
        forward = size_of(self.recipe.model).products / _PRODUCTS_A_SECOND
        share = settings.clients_per_round(len(sizes)) / len(sizes)
        visits = settings.rounds * settings.local_epochs * share * sum(sizes)
        return Rates(visits * (3 * forward + _STEP_SECONDS / settings.batch_size), forward)

    def timed_rates(self, device: str, budget: float) -> Rates:
        trial = _Trial(self.recipe, device, budget)
        training = trial.setting_up() + self.recipe.federation.rounds * trial.round()
        return Rates(training, trial.query())


@dataclass(frozen=True)
class ModelSize:
    weights: int
    trained: int
    products: int
    """Multiplications in one record's forward pass."""
    activations: int
    """Numbers that the layers put out for one record."""


_sizes: WeakKeyDictionary[ModelFactory, ModelSize] = WeakKeyDictionary()


def size_of(model: ModelFactory) -> ModelSize:
    if model not in _sizes:
        _sizes[model] = _measured(model)
    return _sizes[model]


def _measured(model: ModelFactory) -> ModelSize:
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
        model.forward(module, model.example(records)[0])
    weights = sum(parameter.numel() for parameter in module.parameters())
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
    inputs = math.prod(model.input_shape)
    return ModelSize(
        weights, trained, max(weights, products // records), inputs + activations // records
    )


class _TimeIsUpError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _Stopwatch(Records):
    """Records that note when they are read. The first batch, which warms up, does not count."""

    budget: float = 0.0
    reads: list[tuple[float, int]] = field(default_factory=list)

    def features(self, positions: Positions = ALL) -> Array:
        features = super().features(positions)
        self.reads.append((time.perf_counter(), len(features)))
        if len(self.reads) > 3 and self.reads[-1][0] - self.reads[1][0] > self.budget:
            raise _TimeIsUpError
        return features

    def seconds_each(self) -> float:
        records = sum(count for _, count in self.reads[1:-1])
        return (self.reads[-1][0] - self.reads[1][0]) / max(records, 1)


class _Trial:
    def __init__(self, recipe: "Recipe", device: str, budget: float) -> None:
        self._recipe, self._device, self._budget = recipe, device, budget
        self._sizes = np.array([size for size in recipe.client_sizes if size])
        self._batch = min(recipe.federation.batch_size, int(self._sizes.max()))
        self._simulator = self._new_simulator()

    def setting_up(self) -> float:
        return self._seconds(self._new_simulator)

    def round(self) -> float:
        """Estimate a round's seconds from two short ones, as a cost per client and per step."""
        settings, everyone = self._recipe.federation, len(self._recipe.client_sizes)
        per_round = settings.clients_per_round(everyone) * len(self._sizes) / everyone
        if self._simulator.training.runs_own_loop:
            return per_round * self._own_loop(float(self._sizes.mean()))
        if self._simulator.training.procedure:
            return per_round * settings.local_epochs * float(self._sizes.mean()) * self._visit()
        steps = settings.local_epochs * float(np.ceil(self._sizes / self._batch).mean())
        self._train(1, 1)  # The first step loads libraries and compiles kernels.
        single = self._seconds(partial(self._train, 1, 1))
        affordable = self._budget / 4 / single
        clients = int(np.clip(affordable, 1, min(math.ceil(per_round), _MOST_CLIENTS)))
        short = self._seconds(partial(self._train, clients, 1)) if clients > 1 else single
        taken = min(math.ceil(steps), max(2, int(4 * self._budget / short)))
        long = self._seconds(partial(self._train, clients, taken)) if taken > 1 else short
        each_step = max((long - short) / max(taken - 1, 1), long / taken / 4)
        return (long + (steps - taken) * each_step) * per_round / clients

    def query(self) -> float:
        dataset, network = self._recipe.dataset, self._simulator.network
        count = network.chunks(1)[0].stop
        records = Records.of(dataset, np.resize(dataset.train, count))
        return self._seconds(
            partial(network.measure, network.task.signal, network.initial, records)
        ) / len(records)

    def _own_loop(self, records: float) -> float:
        """Time the user's loop on more and more records, since it cannot be broken off."""
        count, simulator = 16, self._simulator
        while True:
            count = min(4 * count, math.ceil(records))
            simulator.clients = [self._records(count)] * len(simulator.clients)
            with suppress(InputError):  # It may need a whole client.
                seconds = self._seconds(partial(simulator.train, 1, [0]))
                if count >= records or seconds > self._budget / 4:
                    return seconds * records / count
            if count >= records:
                return 0.0

    def _visit(self) -> float:
        """Time one record in a defence's own loop, which cannot be shortened, only broken off."""
        client = int(np.argmax(self._recipe.client_sizes))
        whole = self._records(self._recipe.client_sizes[client])
        records = _Stopwatch(**vars(whole), budget=2 * self._budget)
        self._simulator.clients = [records] * len(self._simulator.clients)
        with suppress(_TimeIsUpError):
            while True:
                self._simulator.train(1, [client])
        return records.seconds_each()

    def _new_simulator(self) -> Simulator:
        clients = [self._records(1)] * len(self._recipe.client_sizes)
        return self._recipe.simulator(clients, 0, self._device)

    def _train(self, clients: int, steps: int) -> None:
        simulator = self._simulator
        simulator.training = replace(simulator.training, epochs=1)
        simulator.clients = [self._records(steps * self._batch)] * len(simulator.clients)
        simulator.aggregate(1, range(clients), simulator.train(1, range(clients)))

    def _records(self, count: int) -> Records:
        return Records.of(self._recipe.dataset, np.resize(self._recipe.dataset.train, count))

    def _seconds(self, work: Callable[[], object]) -> float:
        """Return the best time of a few tries, or of one that is long enough to trust."""
        tries: list[float] = []
        while len(tries) < 3 and sum(tries) < self._budget / 2:
            started = time.perf_counter()
            work()
            if self._device != "cpu":
                torch.cuda.synchronize(self._device)
            tries.append(time.perf_counter() - started)
        return min(tries)
