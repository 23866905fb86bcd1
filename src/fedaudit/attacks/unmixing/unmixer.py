"""An update is close to a sum of its members' gradients, so regress it on all suspects'."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.unmixing.equations import Equation, equation_of
from fedaudit.attacks.unmixing.regression import ReplayedRegression, separation
from fedaudit.attacks.unmixing.solver import (
    EquationsOf,
    Optimiser,
    Reading,
    Replays,
    Solver,
    clipping_of,
)
from fedaudit.attacks.unmixing.suspects import Suspects
from fedaudit.federation.network import Network
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import train_clients
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.privacy.simulated import SimulatedTrainer
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import derive_seed

POINT = 0.25
"""How far along an update the gradients are taken."""
_REPLAYED_VALUES = 2**24
_SHORT_RUN = 16
_CLEAR_GAIN = 0.3
"""The gain that counts as clear, in AUC times the root of the number of records."""


def _possible_optimisers(training: LocalTraining) -> list[Optimiser]:
    """Return the likeliest first. If there are several, the first replays decide among them."""
    is_adaptive, clipping = training.optimizer != "sgd", clipping_of(training)
    if isinstance(training.procedure, SimulatedTrainer):
        # The noise drowns the gradients in Adam's divisor, unless it is slight.
        return [replace(clipping, is_adaptive=choice) for choice in sorted({False, is_adaptive})]
    if training.own_loop or training.procedure:
        return [Optimiser(), Optimiser(is_adaptive=True), clipping]
    return [Optimiser(is_adaptive)]


def updates_of(settings: FederationSettings, *, of_one_client: bool) -> int:
    """Return how many updates an observer can expect, of one client or of all together."""
    return max(1, round(settings.rounds * (settings.client_fraction if of_one_client else 1)))


def readings_for(settings: FederationSettings, count: int, *, of_one_client: bool) -> set[int]:
    """Return about `count` numbers of updates, ever further apart, as the model settles.

    A long run gets one more for each doubling, so the cost grows with the logarithm of the rounds.
    """
    updates = updates_of(settings, of_one_client=of_one_client)
    count = min(updates, count + max(0, int(math.log2(updates / _SHORT_RUN))))
    return {max(n, round(at)) for n, at in enumerate(np.geomspace(1, updates, count).tolist(), 1)}


class Unmixer(Solver):
    """A solver that whitens the gradients, and tunes itself on two replays of the training."""

    regression = ReplayedRegression

    def __init__(
        self,
        network: Network,
        training: LocalTraining,
        suspects: Suspects,
        readings: Collection[int] | None = None,
    ) -> None:
        super().__init__(network, training, suspects, readings)
        self._noise = torch.Generator().manual_seed(derive_seed(0, "replay noise"))
        self._optimisers = _possible_optimisers(training)

    def _equations_of(self, reading: Reading) -> EquationsOf:
        window, heard, replays = reading.window, reading.holders, reading.replays
        self._replay(reading.start, reading.number, [h for h in heard if h not in replays], replays)
        updates = {
            index: torch.cat(
                [
                    window.total[index][None],
                    reduce(torch.add, (window.shares[h] * replays[h][index] for h in heard)),
                ]
            )
            for index in reading.moved
        }
        point = reading.start.lerp(reading.trained, POINT)
        most = np.float32(max(window.shares[holder] for holder in heard))
        return lambda records, shares: self._equations(point, records, shares / most, updates)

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
        suspects, gradients = self._suspects, self._gradients(point, records, list(updates))
        coins = torch.from_numpy(suspects.coins[:, records]).to(point)

        def equations(optimiser: Optimiser) -> list[Equation]:
            factors = torch.from_numpy(shares).to(point)
            factors = factors * self._clipping(gradients, records, optimiser)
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


def _merit(equations: Sequence[Equation], members: Bools) -> float:
    """Return how well the gradients' plain products with the replays find their members."""
    products = [equation.gradients.dot(equation.updates[1:2]) for equation in equations]
    return separation(torch.stack(products).sum(0).numpy(force=True), members) if products else 0.5
