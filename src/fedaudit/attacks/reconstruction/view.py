"""What an attack on reconstruction is handed. It holds no candidate, and leads to none."""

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
    """Those of `ReconstructionAttack.choices` that did best on the attacker's own updates."""

    @cached_property
    def descent(self) -> dict[str, Tensor]:
        """The start less the result, by layer: under SGD, a multiple of the gradient."""
        return self.network.layout.views(self.before - self.after)

    @cached_property
    def own_inputs(self) -> tuple[Tensor, ...]:
        """The population as the model takes it, a tensor for each input."""
        inputs, _ = self.network.batch(self.population, slice(None))
        return inputs if isinstance(inputs, tuple) else (inputs,)

    @property
    def is_one_step(self) -> bool:
        training = self.training
        is_one_batch = self.count <= training.batch_size * self.senders and training.epochs == 1
        return is_one_batch and not training.runs_own_loop

    def within_range(self, guesses: Tensor) -> Tensor:
        """Guesses at the first input, with no value beyond those of the attacker's own records."""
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

    def choices(self, model: ModelFactory, training: LocalTraining) -> Sequence[Options]:
        """Settings to choose among, on updates that the attacker makes from its own records."""
        return [{}]

    def model_to_send(self, view: ReconstructionView) -> Tensor:
        """For a malicious server: what its target gets in place of `view.before`."""
        return view.before

    def cost(self, model: ModelFactory, steps: int, guesses: int) -> tuple[float, float]:
        """Roughly what one update costs: records passed forward, and other seconds."""
        return 0.0, 0.05

    def score(self, evidence: Evidence) -> Floats:
        """Guesses are judged by their distance to the candidates, and not by scores."""
        raise NotImplementedError


def guessed(records: Tensor) -> Signals:
    return {"guesses": records.numpy(force=True)}
