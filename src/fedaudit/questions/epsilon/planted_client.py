"""The worst client for a claim about clients: its update is huge, and known to the attacker.

Such a claim holds whatever the clients send, so nothing needs training. The federation's own
sampling, aggregator and hooks run on a model of a few numbers, where the other clients stand still.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedaudit.federation.guarantee import Guarantee, Relation
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.questions.epsilon.claims import SHARES
from fedaudit.questions.recipe import Recipe
from fedaudit.stats.epsilon import EpsilonBound, epsilon_from_trials
from fedaudit.support.arrays import Floats
from fedaudit.support.seeding import derive_seed

_PUSH = 1e15
"""Each coordinate of the planted update, far beyond any clip norm."""
_TRIALS_IN_A_JOB = 250
_ROUND_SECONDS = 2e-4


@dataclass(frozen=True, eq=False)
class PlantedClientTrials(Job):
    """Gives how far the final model moved the planted way: `with` the client, and `without`."""

    recipe: Recipe
    relation: Relation
    """Whether, on the other side, it pushes the opposite way, stands still, or stays away."""
    seed: int
    numbers: tuple[int, ...]

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        # Several arrays, so that clipping each on its own would show.
        model = ModelFactory.create(ModelSettings(hidden=[2]), Path(), (2,), 2)
        network = Network(model, self.seed)
        blank = np.zeros(max(self.recipe.client_sizes), dtype=np.int64)
        clients = [Records(blank, blank[:size], blank[:size]) for size in self.recipe.client_sizes]
        setup = replace(self.recipe.setup, model=model)

        def moved(side: str, number: int) -> float:
            seed = derive_seed(self.seed, "planted client", side, number)
            push = _PUSH if side == "with" else _OTHER_PUSH[self.relation]
            simulator = Simulator(network, setup, clients, seed, self.recipe.defenses)
            _push_through(simulator, int(np.argmax(setup.client_sizes)), push)
            return float((simulator.models[0] - network.initial).double().sum().nan_to_num())

        sides = ("with", "without")
        return {side: np.array([moved(side, number) for number in self.numbers]) for side in sides}

    def effort(self) -> Effort:
        rounds = 2 * len(self.numbers) * (self.recipe.federation.rounds + 1)
        crowd = 1 + len(self.recipe.client_sizes) / 100
        return Effort(self.recipe, seconds=rounds * crowd * _ROUND_SECONDS)


_OTHER_PUSH: dict[Relation, float | None] = {
    "replace": -_PUSH,
    "zero-out": 0.0,
    "add-or-remove": None,
}


def _push_through(simulator: Simulator, planted: int, push: float | None) -> None:
    for number in range(1, simulator.settings.rounds + 1):
        senders = [c for c in simulator.sampled(number) if push is not None or c != planted]
        sent = simulator.models[0].repeat(len(senders), 1)
        if push and planted in senders:
            sent[senders.index(planted)] += push
        simulator.aggregate(number, senders, sent)


class PlantedClient:
    attack = "planted-client"

    def __init__(self, recipe: Recipe, claim: Guarantee, trials: int, seed: int) -> None:
        self.claim, self.count = claim, trials
        self.description = f"a planted worst-case client, in {trials:,} trials a side"
        calibration = range(-1, -1 - math.ceil(trials / 2), -1)
        self._calibration, self._judged = (
            [
                PlantedClientTrials(
                    recipe, claim.relation, seed, tuple(numbers[start : start + _TRIALS_IN_A_JOB])
                )
                for start in range(0, len(numbers), _TRIALS_IN_A_JOB)
            ]
            for numbers in (calibration, range(trials))
        )

    def jobs(self) -> list[Job]:
        return [*self._calibration, *self._judged]

    def bound(self, outputs: Outputs) -> EpsilonBound:
        calibration, judged = (
            np.concatenate([outputs[job][side] for side in ("with", "without") for job in jobs])
            for jobs in (self._calibration, self._judged)
        )
        return self._bound(calibration, judged)

    def ceiling(self) -> float:
        perfect = -np.arange(2.0 * self.count)
        return self._bound(perfect, perfect).ceiling

    def _bound(self, calibration: Floats, judged: Floats) -> EpsilonBound:
        truths = [np.arange(len(scores)) < len(scores) // 2 for scores in (calibration, judged)]
        delta = self.claim.delta
        return epsilon_from_trials(calibration, truths[0], judged, truths[1], delta, SHARES)
