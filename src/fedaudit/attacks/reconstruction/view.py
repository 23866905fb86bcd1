"""What an attack on reconstruction is handed. It holds no candidate, and leads to none."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
from torch import Tensor

from fedaudit.attacks.attack import Attack, Evidence, Signals
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.training import LocalTraining
from fedaudit.federation.view import Access
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Floats

Options = Mapping[str, float]
_MOST_RATES = 2**20


@dataclass(frozen=True, eq=False)
class ReconstructionView:
    """One update: that of a client, or the mean of several."""

    network: Network
    before: Tensor
    after: Tensor
    count: int
    """The records behind the update, as their holders report it."""
    training: LocalTraining
    population: Records
    """The attacker's own records, in arrays of their own."""
    rng: np.random.Generator
    steps: int
    """How many steps an optimisation may take."""
    most_guesses: int
    """How many records an optimisation may hold at once."""
    senders: int = 1
    options: Options = field(default_factory=dict)
    """The attack's choice of settings that did best on the attacker's own updates."""
    is_released: bool = False
    """Whether `after` is the finished model, and `before` what is known of its start."""

    @cached_property
    def descent(self) -> dict[str, Tensor]:
        """The start less the result, by layer: under SGD, a multiple of the gradient."""
        return self.network.layout.views(self.before - self.after)

    @cached_property
    def own_inputs(self) -> tuple[Tensor, ...]:
        """The population as the model takes it, a tensor for each input."""
        inputs, _ = self.network.batch(self.population, slice(None))
        return inputs if isinstance(inputs, tuple) else (inputs,)

    @cached_property
    def moves(self) -> Tensor:
        """The start less the result as one vector in float64, without what weight decay did."""
        start, training = self.before.double(), self.training
        moves = (start - self.after.double()).nan_to_num()
        if training.runs_own_loop or (training.weight_decay and training.optimizer != "adam"):
            end = self.network.layout.parameters
            return moves - _decay_rate(start[:end], moves[:end], self.may_be_adam) * start
        return moves

    @property
    def local_steps(self) -> int | None:
        """The steps that each sender took, or None unless they make one ordinary round."""
        training = self.training
        if training.runs_own_loop or self.is_released:
            return None
        return training.epochs * math.ceil(self.count / self.senders / training.batch_size)

    @property
    def working_point(self) -> Tensor:
        """The weights under which the model makes the features that the update holds."""
        return self.after if self.is_released else self.before

    @property
    def may_be_adam(self) -> bool:
        return self.training.optimizer != "sgd" or self.training.runs_own_loop

    def within_range(self, guesses: Tensor) -> Tensor:
        """Return guesses at the first input, cut to the range of the attacker's records."""
        own = self.own_inputs[0]
        low, high = (own.min(), own.max()) if own.ndim > 2 else (own.amin(0), own.amax(0))
        margin = 0 if own.ndim > 2 else (high - low) / 2
        return guesses.nan_to_num().clamp(low - margin, high + margin)


class ReconstructionAttack(Attack):
    """An attack that guesses records. `observe` gets a `ReconstructionView` of each update.

    It returns `guesses`: any number of records, in the shape and scale of the model's first input.
    For token ids, each guess is a row of ids in any order, padded with -1.
    """

    needs: ClassVar[Access] = "updates"
    observer: ClassVar[Observer] = "participant"
    reads_released: ClassVar[bool] = False
    """Whether an outsider runs it on the released model too."""
    is_costly: ClassVar[bool] = False
    """Whether it is run on a round's smallest updates only, up to some hundreds of records."""

    def choices(self, model: ModelFactory, training: LocalTraining) -> Sequence[Options]:
        """List settings to choose among, on updates from the attacker's own records."""
        return [{}]

    def model_to_send(self, view: ReconstructionView) -> Tensor:
        """Return what a cheating server sends to its target in place of `view.before`."""
        return view.before

    def cost(self, model: ModelFactory, steps: int, guesses: int) -> tuple[float, float]:
        """Estimate what one update costs: records passed forward, and other seconds."""
        return 0.0, 0.05

    def score(self, evidence: Evidence) -> Floats:
        """Refuse to score: guesses are judged by their distance to the candidates."""
        raise NotImplementedError


def guessed(records: Tensor) -> Signals:
    """Return records as the `guesses` of an attack."""
    return {"guesses": records.numpy(force=True)}


def _decay_rate(start: Tensor, moves: Tensor, must_be_sharp: bool) -> float:
    """Return the commonest ratio of a move to its weight: that of weights with no gradient."""
    rates = (moves / start)[start != 0][:: len(start) // _MOST_RATES + 1].sort().values
    width = len(rates) // 50 + 1
    if len(rates) <= width:
        return 0.0
    spans = rates[width:] - rates[:-width]
    if must_be_sharp and spans.min() > 1e-4 * rates.abs().quantile(0.9):
        return 0.0
    return float(rates[spans.argmin() + width // 2])
