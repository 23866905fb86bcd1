"""The server's step from its model x towards the clients' aggregate a, by Flower 1.42's rules.

Each is a pure function of explicit state, which is empty before the first round.
"""

from collections.abc import Callable, Mapping
from math import sqrt

import torch
from torch import Tensor

from fedaudit.federation.settings import AggregatorName, FederationSettings

State = Mapping[str, Tensor]
ServerStep = Callable[[FederationSettings, State, int, Tensor, Tensor], tuple[Tensor, State]]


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
