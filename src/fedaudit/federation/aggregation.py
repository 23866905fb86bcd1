"""Combining the clients' models and taking the server's step, with hooks around both.

The steps, from the model x towards the clients' aggregate a, follow Flower 1.42. Each is a pure
function of explicit state, which is empty before the first round.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Self

import torch
from torch import Tensor

from fedaudit.federation.layout import Layout
from fedaudit.federation.settings import AggregatorName, FederationSettings

State = Mapping[str, Tensor]
ServerStep = Callable[[FederationSettings, State, int, Tensor, Tensor], tuple[Tensor, State]]


@dataclass(frozen=True, eq=False)
class Updates:
    """What an aggregator has in hand in one round. It may hold no model at all."""

    number: int
    layout: Layout
    start: Tensor
    clients: tuple[int, ...]
    models: Tensor
    """A row for each client, all finite. Never changed in place."""
    weights: Tensor
    """Each model's share in the mean. What they lack of 1 goes to `start`."""
    notes: dict[str, float] = field(default_factory=dict)
    """For hooks to fill. It ends up in the round and in the report."""

    @classmethod
    def by_count(
        cls,
        number: int,
        layout: Layout,
        start: Tensor,
        clients: Sequence[int],
        models: Tensor,
        counts: Sequence[float],
    ) -> Self:
        """Return the updates, each weighted by its client's share of the `counts`."""
        shares = torch.tensor(counts, dtype=torch.float64) / max(sum(counts), 1e-300)
        return cls(number, layout, start, tuple(clients), models, shares.to(start))

    @property
    def deltas(self) -> Tensor:
        return self.models - self.start

    def with_deltas(self, deltas: Tensor) -> Self:
        """Return a copy whose models differ from `start` by these rows."""
        return replace(self, models=self.start + deltas)

    def mean(self) -> Tensor:
        """Return the weighted mean of the models."""
        return self.weights @ self.models + (1 - self.weights.sum()) * self.start

    def median(self) -> Tensor:
        """Return the median of the models in each coordinate, or `start` if there are none."""
        count = len(self.models)
        if not count:
            return self.start
        return self.models.sort(dim=0).values[(count - 1) // 2 : count // 2 + 1].mean(dim=0)


class AggregationHook:
    """A defence's part in aggregation. One lives for one federation, so it may keep state."""

    def before(self, updates: Updates) -> Updates:
        """Change the models or their weights, as clipping does."""
        return updates

    def between(self, aggregate: Tensor, updates: Updates) -> Tensor:
        """Change their mean or median, before the server's step reads it."""
        return aggregate

    def after(self, model: Tensor, updates: Updates) -> Tensor:
        """Change the model that is about to be released."""
        return model


class Aggregator:
    def __init__(self, settings: FederationSettings, hooks: Sequence[AggregationHook] = ()) -> None:
        self._settings = settings
        self._hooks = hooks
        self._state: State = {}
        self.summed: Tensor | None = None
        """Under secure aggregation, the last round's mean before any noise."""

    def __call__(self, updates: Updates) -> Tensor:
        """Return the next model. Hooks run even with no update, or the silence would show."""
        if not updates.clients and not self._hooks:
            return updates.start
        for hook in self._hooks:
            updates = hook.before(updates)
        model = updates.median() if self._settings.aggregator == "fedmedian" else updates.mean()
        self.summed = model if self._settings.secure_aggregation else None
        for hook in self._hooks:
            model = hook.between(model, updates)
        model = self._step(model, updates)
        for hook in self._hooks:
            model = hook.after(model, updates)
        return updates.layout.made_valid(model)

    def _step(self, aggregate: Tensor, updates: Updates) -> Tensor:
        """Step the parameters only: an optimiser could drive a running variance below zero."""
        end = updates.layout.parameters
        stepped, self._state = SERVER_STEPS[self._settings.aggregator](
            self._settings, self._state, updates.number, updates.start[:end], aggregate[:end]
        )
        return torch.cat([stepped, aggregate[end:]])


def finite_rows(models: Tensor) -> list[bool]:
    """Tell for each model whether it holds no NaN and no infinity."""
    # A sum is quick and cannot hide either, but it can overflow, so a suspect is looked at in full.
    plausible: list[bool] = models.sum(dim=1).isfinite().tolist()
    return [ok or bool(models[row].isfinite().all()) for row, ok in enumerate(plausible)]


def adopt(
    settings: FederationSettings, state: State, number: int, x: Tensor, a: Tensor
) -> tuple[Tensor, State]:
    return a, state


def scale(
    settings: FederationSettings, state: State, number: int, x: Tensor, a: Tensor
) -> tuple[Tensor, State]:
    return x + (settings.server_learning_rate or 1.0) * (a - x), state


def momentum(
    settings: FederationSettings, state: State, number: int, x: Tensor, a: Tensor
) -> tuple[Tensor, State]:
    # As in Flower, it steps from its own last result, and so not from noise added afterwards.
    own = state.get("own", x)
    velocity = settings.server_momentum * state.get("velocity", torch.zeros_like(x)) + (own - a)
    own = own - (settings.server_learning_rate or 0.1) * velocity
    return own, {"own": own, "velocity": velocity}


def adam(
    settings: FederationSettings, state: State, number: int, x: Tensor, a: Tensor
) -> tuple[Tensor, State]:
    m, v = _first_moment(settings, state, a - x), state.get("v", torch.zeros_like(x))
    v = settings.beta_2 * v + (1 - settings.beta_2) * (a - x) ** 2
    correction = sqrt(1 - settings.beta_2 ** (number + 1)) / (1 - settings.beta_1 ** (number + 1))
    rate = (settings.server_learning_rate or 0.1) * correction
    return x + rate * m / (v.sqrt() + settings.tau), {"m": m, "v": v}


def yogi(
    settings: FederationSettings, state: State, number: int, x: Tensor, a: Tensor
) -> tuple[Tensor, State]:
    m, v = _first_moment(settings, state, a - x), state.get("v", torch.zeros_like(x))
    square = (a - x) ** 2
    v = v - (1 - settings.beta_2) * square * torch.sign(v - square)
    rate = settings.server_learning_rate or 0.01
    return x + rate * m / (v.sqrt() + settings.tau), {"m": m, "v": v}


def _first_moment(settings: FederationSettings, state: State, delta: Tensor) -> Tensor:
    return settings.beta_1 * state.get("m", torch.zeros_like(delta)) + (1 - settings.beta_1) * delta


SERVER_STEPS: Mapping[AggregatorName, ServerStep] = {
    "fedavg": adopt,
    "fedavgm": momentum,
    "fedmedian": adopt,
    "fedprox": adopt,
    "fedopt": scale,
    "fedadam": adam,
    "fedyogi": yogi,
}
