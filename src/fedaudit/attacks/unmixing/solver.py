"""What the ways of unmixing share: summing the updates between readings, and scoring in slabs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.unmixing.equations import Equation
from fedaudit.attacks.unmixing.gradients import Gradients
from fedaudit.attacks.unmixing.reader import GradientReader
from fedaudit.attacks.unmixing.regression import Regression
from fedaudit.attacks.unmixing.suspects import Suspects
from fedaudit.federation.network import Network
from fedaudit.federation.training import LocalTraining
from fedaudit.privacy.simulated import SimulatedTrainer
from fedaudit.support.arrays import Floats, Ints

_SLAB_VALUES, _SLAB_RECORDS = 2**25, 2**14
"""The most gradients that are held at once."""
_ROUNDING = 1e-6
"""An update below this share of the weights' size may be the rounding of a mean."""
_SHORTEST_CLIP = 0.1

Replays = dict[int, list[Tensor]]
"""For each client, the patches of its two replayed updates from one starting model."""
EquationsOf = Callable[[Ints, Floats], list[Equation]]
"""Takes some of the suspects and their holders' shares, and gives an equation for each patch."""


@dataclass(eq=False)
class Window:
    """The updates that have been seen since the gradients were last taken."""

    first_start: Tensor
    total: list[Tensor]
    shares: dict[int, float] = field(default_factory=dict)
    squared_shares: float = 0.0
    """The variance of the noise in the total, if that of one client in one round is 1."""


@dataclass(frozen=True, eq=False)
class Reading:
    """A window that is due, with its last round."""

    window: Window
    moved: list[int]
    """The patches in which the weights moved."""
    holders: list[int]
    """The clients that sent an update in the window, and that may hold a suspect."""
    number: int
    start: Tensor
    trained: Tensor
    replays: Replays


@dataclass(frozen=True)
class Optimiser:
    """How the records' gradients become a step."""

    is_adaptive: bool = False
    clip_norm: float | None = None
    clips_units: bool = False


def clipping_of(training: LocalTraining) -> Optimiser:
    """Return how the training clips. If that is unknown, every gradient is taken to be cut."""
    if isinstance(private := training.procedure, SimulatedTrainer):
        return Optimiser(False, private.plans[-1].clip_norm, private.unit == "group")
    return Optimiser(clip_norm=_SHORTEST_CLIP)


class Solver(ABC):
    """Scores how surely each of some records is in a series of updates. Call `add`, then `scores`.

    Args:
        network: The model.
        training: How the clients train, as far as the attacker knows.
        suspects: The records in question.
        readings: After which updates the gradients are taken. Those in between are summed. By
            default, after each.
    """

    regression: ClassVar[type[Regression]]

    def __init__(
        self,
        network: Network,
        training: LocalTraining,
        suspects: Suspects,
        readings: Collection[int] | None = None,
    ) -> None:
        self._network, self._suspects = network, suspects
        self._training = replace(training, before_sending=())
        size = max(1, min(_SLAB_RECORDS, _SLAB_VALUES // max(self._reader.values, 1)))
        # Whole units stay together, in the records' own order, which mixes the classes.
        _, first, units = np.unique(suspects.units, return_index=True, return_inverse=True)
        order = np.lexsort((first[units], suspects.holders))
        self._slabs = [
            (slab, self._regression(slab)) for slab in np.array_split(order, -(-len(order) // size))
        ]
        self._window: Window | None = None
        self._readings, self._seen = readings, 0
        self._is_heard = np.zeros(len(order), np.bool_)
        self._has_gradients: bool | None = None

    @abstractmethod
    def _equations_of(self, reading: Reading) -> EquationsOf:
        """Do what all the slabs share, and return the function that makes one slab's equations."""

    @property
    def _reader(self) -> GradientReader:
        return GradientReader.of(self._network, self._suspects.records)

    def _regression(self, slab: Ints) -> Regression:
        ranks = self._suspects.ranks[slab]
        order = np.argsort(ranks, kind="stable")[np.count_nonzero(ranks < 0) :]
        return self.regression(order, self._suspects.units[slab], self._network.device)

    def add(
        self,
        start: Tensor,
        trained: Tensor,
        shares: Mapping[int, float],
        number: int = 1,
        replays: Replays | None = None,
        *,
        is_last: bool = False,
    ) -> None:
        """Add one update.

        Args:
            start: The model that the clients received.
            trained: One client's model after training, or the weighted mean of several.
            shares: Each of those clients' weight in it.
            number: The round.
            replays: Kept among unmixers that have the same start and the same coins for a holder.
            is_last: Whether no update follows.
        """
        step = self._reader.cut(self._network, start - trained)
        if not all(patch.sum().isfinite() for patch in step):
            return
        self._is_heard |= np.isin(self._suspects.holders, list(shares))
        window = self._window = self._window or Window(start, [0 * patch for patch in step])
        window.total = [total + patch for total, patch in zip(window.total, step, strict=True)]
        window.shares |= {h: window.shares.get(h, 0) + share for h, share in shares.items()}
        window.squared_shares += sum(share**2 for share in shares.values())
        self._seen += 1
        if is_last or self._readings is None or self._seen in self._readings:
            self.read(start, number, {} if replays is None else replays, trained)

    def read(
        self, start: Tensor, number: int, replays: Replays, trained: Tensor | None = None
    ) -> None:
        """Regress any updates that are still waiting, on the gradients in this round."""
        window, self._window = self._window, None
        if window is None:
            return
        holders = self._suspects.holders
        sizes = [float(patch.norm()) for patch in self._reader.cut(self._network, start)]
        moved = [
            index
            for index, (total, size) in enumerate(zip(window.total, sizes, strict=True))
            if float(total.norm()) > _ROUNDING * size
        ]
        shares = np.zeros(len(holders), np.float32)
        for holder, share in window.shares.items():
            shares[holders == holder] = share
        if not self._reader.patches:
            self._has_gradients = False
        if not moved or not shares.any():
            return
        heard = np.unique(holders[shares > 0]).tolist()
        end = start if trained is None else trained
        equations_of = self._equations_of(
            Reading(window, moved, heard, number, start, end, replays)
        )
        for slab, regression in self._slabs:
            if len(present := np.flatnonzero(shares[slab])):
                own = slab[present]
                if equations := equations_of(own, shares[own]):
                    regression.add(equations, present)

    def _gradients(self, point: Tensor, records: Ints, moved: Sequence[int]) -> list[Gradients]:
        """Return these suspects' gradients for every patch, and note whether there are any."""
        network, own = self._network, self._suspects.records.take(records)
        task = self._training.task_of(network, own)
        gradients = self._reader.gradients(network, network.layout.made_valid(point), own, task)
        # One record's NaN spoils a patch's whole equation.
        sizes = (float(gradients[index].squared_norms().sum()) for index in moved)
        self._has_gradients = self._has_gradients or any(0 < size < math.inf for size in sizes)
        return gradients

    def _clipping(
        self, gradients: Sequence[Gradients], records: Ints, optimiser: Optimiser
    ) -> Tensor | float:
        """Return the factors by which DP-SGD cuts the gradients, judged from the patches."""
        if optimiser.clip_norm is None:
            return 1.0
        read = sum(math.prod(patch.shape) for patch in self._reader.patches)
        squares = torch.stack([own.squared_norms() for own in gradients]).sum(0)
        norms = (squares * (self._network.layout.parameters / read)).sqrt().numpy(force=True)
        if optimiser.clips_units:
            # A unit's gradients are neither parallel nor orthogonal, so take the mean of the two.
            numbers = np.unique(self._suspects.units[records], return_inverse=True)[1]
            lengths = np.bincount(numbers, norms), np.sqrt(np.bincount(numbers, norms**2))
            norms = np.mean(lengths, axis=0)[numbers]
        return (optimiser.clip_norm / torch.from_numpy(norms).to(squares)).clamp(max=1)

    def scores(self) -> Floats:
        """Return each record's score, on a common scale.

        It is NaN if the record's holder sent nothing finite, or if the weights moved and yet no
        gradient could be taken, since that is no sign of safety.
        """
        if self._has_gradients is False:
            return np.full(len(self._is_heard), np.nan)
        scores = np.zeros(len(self._is_heard))
        for slab, regression in self._slabs:
            scores[slab] = regression.scores(self._suspects.coins[0, slab])
        solved = self._is_heard & (self._suspects.ranks >= 0)
        size = np.quantile(np.abs(scores[solved]), 0.75) if solved.any() else 0
        return np.where(self._is_heard, scores / (size or 1), np.nan)
