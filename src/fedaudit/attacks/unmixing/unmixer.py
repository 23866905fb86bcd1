"""An update is close to a sum of its members' gradients, so regress it on all suspects'."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.unmixing.equations import Equation, equation_of
from fedaudit.attacks.unmixing.gradients import Gradients
from fedaudit.attacks.unmixing.reader import GradientReader
from fedaudit.attacks.unmixing.regression import Regression, separation
from fedaudit.attacks.unmixing.suspects import Suspects
from fedaudit.federation.network import Network
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.privacy.simulated import SimulatedTrainer
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import derive_seed

_POINT = 0.25
"""How far along an update the gradients are taken."""
_SLAB_VALUES, _SLAB_RECORDS = 2**25, 2**14
"""The most gradients that are held at once."""
_ROUNDING = 1e-6
"""An update below this share of the weights' size may be the rounding of a mean."""
_REPLAYED_VALUES = 2**24
_SHORT_RUN = 16
_SHORTEST_CLIP = 0.1
_CLEAR_GAIN = 0.3
"""The gain that counts as clear, in AUC times the root of the number of records."""

Replays = dict[int, list[Tensor]]
"""For each client, the patches of its two replayed updates from one starting model."""


@dataclass(eq=False)
class _Window:
    """The updates that have been seen since the gradients were last taken."""

    total: list[Tensor]
    shares: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Optimiser:
    """How the records' gradients become a step."""

    is_adaptive: bool = False
    clip_norm: float | None = None
    clips_units: bool = False


def _possible_optimisers(training: LocalTraining) -> list[_Optimiser]:
    """Return the likeliest first. If there are several, the first replays decide among them."""
    is_adaptive, private = training.optimizer != "sgd", training.procedure
    if isinstance(private, SimulatedTrainer):
        # The noise drowns the gradients in Adam's divisor, unless it is slight.
        clipping = private.plans[-1].clip_norm, private.unit == "group"
        return [_Optimiser(choice, *clipping) for choice in sorted({False, is_adaptive})]
    if training.own_loop or training.procedure:
        return [_Optimiser(), _Optimiser(is_adaptive=True), _Optimiser(clip_norm=_SHORTEST_CLIP)]
    return [_Optimiser(is_adaptive)]


def readings_for(settings: FederationSettings, count: int, *, of_one_client: bool) -> set[int]:
    """Return about `count` numbers of updates, ever further apart, as the model settles.

    A long run gets one more for each doubling, so the cost grows with the logarithm of the rounds.
    """
    updates = max(1, round(settings.rounds * (settings.client_fraction if of_one_client else 1)))
    count = min(updates, count + max(0, int(math.log2(updates / _SHORT_RUN))))
    return {max(n, round(at)) for n, at in enumerate(np.geomspace(1, updates, count).tolist(), 1)}


class Unmixer:
    """Scores how surely each of some records is in a series of updates. Call `add`, then `scores`.

    It needs no reference federation: it tunes itself on two replays of the clients' training.

    Args:
        network: The model.
        training: How the clients train, as far as the attacker knows.
        suspects: The records in question.
        readings: After which updates the gradients are taken, as `readings_for` gives them. Those
            in between are summed. By default, after each.
    """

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
        self._window: _Window | None = None
        self._readings, self._seen = readings, 0
        self._is_heard = np.zeros(len(order), np.bool_)
        self._noise = torch.Generator().manual_seed(derive_seed(0, "replay noise"))
        self._has_gradients: bool | None = None
        self._optimisers = _possible_optimisers(training)

    @property
    def _reader(self) -> GradientReader:
        return GradientReader.of(self._network, self._suspects.records)

    def _regression(self, slab: Ints) -> Regression:
        ranks = self._suspects.ranks[slab]
        order = np.argsort(ranks, kind="stable")[np.count_nonzero(ranks < 0) :]
        return Regression(order, self._suspects.units[slab], self._network.device)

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
        self._is_heard |= np.isin(self._suspects.holders, list(shares))
        step = self._reader.cut(self._network, start - trained)
        if not all(patch.sum().isfinite() for patch in step):
            return
        window = self._window = self._window or _Window([0 * patch for patch in step])
        window.total = [total + patch for total, patch in zip(window.total, step, strict=True)]
        window.shares |= {h: window.shares.get(h, 0) + share for h, share in shares.items()}
        self._seen += 1
        if is_last or self._readings is None or self._seen in self._readings:
            point = start.lerp(trained, _POINT)
            self.read(start, number, {} if replays is None else replays, point)

    def read(
        self, start: Tensor, number: int, replays: Replays, point: Tensor | None = None
    ) -> None:
        """Regress any updates that are still waiting, on the gradients at `point` or the start."""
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
        self._replay(start, number, [h for h in heard if h not in replays], replays)
        updates = {
            index: torch.cat(
                [
                    window.total[index][None],
                    reduce(torch.add, (window.shares[h] * replays[h][index] for h in heard)),
                ]
            )
            for index in moved
        }
        point = self._network.layout.made_valid(start if point is None else point)
        for slab, regression in self._slabs:
            if len(present := np.flatnonzero(shares[slab])):
                own = slab[present]
                if equations := self._equations(point, own, shares[own] / shares.max(), updates):
                    regression.add(equations, present)

    def _replay(self, start: Tensor, number: int, holders: Sequence[int], replays: Replays) -> None:
        network, suspects = self._network, self._suspects
        # A site has a plan for itself alone, whatever its number in the recording.
        private = self._training.procedure
        last_planned = len(private.plans) - 1 if isinstance(private, SimulatedTrainer) else 2**31
        size = max(1, _REPLAYED_VALUES // (2 * len(start)))
        for some in (holders[at : at + size] for at in range(0, len(holders), size)):
            fits = [
                ClientFit(
                    min(holder, last_planned),
                    start,
                    suspects.records.take(coins & (suspects.holders == holder)),
                    derive_seed(0, "replay", number, holder, side),
                    number,
                )
                for holder in some
                for side, coins in enumerate(suspects.coins)
            ]
            trained: dict[ClientFit, Tensor] = {}
            # A user's loop may refuse so few records. The attack then does without its replays.
            with suppress(InputError):
                if held := [fit for fit in fits if len(fit.records)]:
                    models = train_clients(network, self._training, held)
                    trained = dict(zip(held, models, strict=True))
            for holder, *pair in zip(some, fits[::2], fits[1::2], strict=True):
                steps = start - torch.stack([trained.get(fit, start) for fit in pair])
                replays[holder] = self._reader.cut(network, steps.nan_to_num_(0, 0, 0))

    def _equations(
        self, point: Tensor, records: Ints, shares: Floats, updates: Mapping[int, Tensor]
    ) -> list[Equation]:
        network, suspects = self._network, self._suspects
        own = suspects.records.take(records)
        gradients = self._reader.gradients(
            network, point, own, self._training.task_of(network, own)
        )
        coins = torch.from_numpy(suspects.coins[:, records]).to(point)
        self._has_gradients = self._has_gradients or any(
            bool((gradients[index].squared_norms() > 0).any()) for index in updates
        )

        def equations(optimiser: _Optimiser) -> list[Equation]:
            factors = torch.from_numpy(shares).to(point)
            factors = factors * self._clipping(gradients, suspects.units[records], optimiser)
            batch = min(self._training.batch_size, len(records)) if optimiser.is_adaptive else None
            is_plain, found = bool((factors == 1).all()), []
            for index, update in updates.items():
                scaled = gradients[index] if is_plain else gradients[index].scaled(factors)
                found.append(equation_of(scaled, update, coins, batch, self._noise))
            return [equation for equation in found if equation]

        best = equations(self._optimisers[0])
        for other in self._optimisers[1:]:
            members, rival = suspects.coins[0, records], equations(other)
            if _merit(rival, members) > _merit(best, members) + _CLEAR_GAIN / len(records) ** 0.5:
                best, self._optimisers[0] = rival, other
        del self._optimisers[1:]
        return best

    def _clipping(
        self, gradients: Sequence[Gradients], units: Ints, optimiser: _Optimiser
    ) -> Tensor | float:
        """Return the factors by which DP-SGD cuts the gradients, judged from the patches."""
        if optimiser.clip_norm is None:
            return 1.0
        read = sum(math.prod(patch.shape) for patch in self._reader.patches)
        squares = torch.stack([own.squared_norms() for own in gradients]).sum(0)
        norms = (squares * (self._network.layout.parameters / read)).sqrt().numpy(force=True)
        if optimiser.clips_units:
            # A unit's gradients are neither parallel nor orthogonal, so take the mean of the two.
            numbers = np.unique(units, return_inverse=True)[1]
            lengths = np.bincount(numbers, norms), np.sqrt(np.bincount(numbers, norms**2))
            norms = np.mean(lengths, axis=0)[numbers]
        return (optimiser.clip_norm / torch.from_numpy(norms).to(squares)).clamp(max=1)

    def scores(self) -> Floats:
        """Return each record's score, on a common scale.

        It is NaN if the record's holder never sent, or if the weights moved and yet no gradient
        could be taken, since that is no sign of safety.
        """
        if self._has_gradients is False:
            return np.full(len(self._is_heard), np.nan)
        scores = np.zeros(len(self._is_heard))
        for slab, regression in self._slabs:
            scores[slab] = regression.scores(self._suspects.coins[0, slab])
        solved = self._is_heard & (self._suspects.ranks >= 0)
        size = np.quantile(np.abs(scores[solved]), 0.75) if solved.any() else 0
        return np.where(self._is_heard, scores / (size or 1), np.nan)


def _merit(equations: Sequence[Equation], members: Bools) -> float:
    """Return how well the gradients' plain products with the replays find their members."""
    products = [equation.gradients.dot(equation.updates[1:2]) for equation in equations]
    return separation(torch.stack(products).sum(0).numpy(force=True), members) if products else 0.5
