"""Undoing the server's step, as anyone can who receives every global model and knows its rule."""

import torch
from torch import Tensor

from fedaudit.federation.aggregation import SERVER_STEPS, State, adopt
from fedaudit.federation.round import Round
from fedaudit.federation.settings import FederationSettings

_MOST_ITERATIONS = 16
_NUDGE = 1e-8
_ROUNDING = 2e-7
"""Released models are 32-bit floats, so no solution fits more closely than this."""


class Unstepper:
    """Recovers the aggregate of each round in turn, unless noise is added after the step."""

    def __init__(self, settings: FederationSettings, parameters: int) -> None:
        self._settings, self._end = settings, parameters
        self._rule = SERVER_STEPS[settings.aggregator]
        self._state: State = {}

    def of(self, round_: Round) -> Tensor | None:
        """Return the round's aggregate, or None if it is the global model or there is none."""
        if self._rule is adopt or not round_.topology.has_server:
            return None
        return self(round_.number, round_.before[0], round_.after[0])

    def __call__(self, number: int, before: Tensor, after: Tensor) -> Tensor:
        """Return the aggregate that leads from `before` to `after`.

        Every rule acts on each coordinate alone. Newton's method, started from no change, finds the
        smaller solution where an adaptive rule has two.
        """
        start, goal = before[: self._end].double(), after[: self._end].double()

        def step(aggregate: Tensor) -> tuple[Tensor, State]:
            return self._rule(self._settings, self._state, number, start, aggregate)

        best, guess = start, start
        least = torch.full_like(start, torch.inf)
        for _ in range(_MOST_ITERATIONS):
            reached = step(guess)[0]
            miss = (goal - reached).abs()
            best, least = torch.where(miss < least, guess, best), torch.fmin(miss, least)
            if (least <= _ROUNDING * goal.abs()).all():
                break
            slope = (step(guess + _NUDGE)[0] - reached) / _NUDGE
            guess = torch.where(slope > _NUDGE, guess + (goal - reached) / slope, guess)
        self._state = step(best)[1]
        return torch.cat([best.to(after), after[self._end :]])
