"""The worst client for a claim about clients: its update is huge, and known to the attacker.

Such a claim holds whatever the clients send, so nothing needs training. The federation's own
sampling, clipping, noise and aggregator run on a model of a few numbers, where the other clients
stand still.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from fedaudit.federation.guarantee import Guarantee, Relation
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.questions.epsilon.plant import Plant, stand_in_setup
from fedaudit.sources.recipe import Recipe
from fedaudit.support.seeding import derive_seed

_PUSH = 1e15
"""Each coordinate of the planted update, far beyond any clip norm."""
_TRIALS_IN_A_JOB = 250
_ROUND_SECONDS = 2e-4


@dataclass(frozen=True, eq=False)
class PlantedClientTrials(Job):
    """Gives each run's `coin`, true with the client, and `score`: how far a model went its way."""

    recipe: Recipe
    relation: Relation
    """Whether, on the other side, it pushes the opposite way, stands still, or stays away."""
    is_local: bool
    """Whether the client adds the noise, and the observer reads what it sends."""
    seed: int
    numbers: tuple[int, ...]

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        # Several arrays, so that clipping each on its own would show.
        model = ModelFactory.create(ModelSettings(hidden=[2]), Path(), (2,), 2)
        network = Network(model, self.seed)
        blank = np.zeros(max(self.recipe.client_sizes), dtype=np.int64)
        clients = [Records(blank, blank[:size], blank[:size]) for size in self.recipe.client_sizes]
        setup = stand_in_setup(self.recipe, model)

        def moved(side: str, number: int) -> float:
            seed = derive_seed(self.seed, "planted client", side, number)
            push = _PUSH if side == "with" else _OTHER_PUSH[self.relation]
            simulator = Simulator(network, setup, clients, seed, self.recipe.defenses)
            observe = _sent_updates if self.is_local else _global_step
            step = observe(simulator, int(np.argmax(setup.client_sizes)), push)
            return float(step.double().sum().nan_to_num())

        scores = [moved(side, number) for side in ("with", "without") for number in self.numbers]
        return {"coin": np.repeat([True, False], len(self.numbers)), "score": np.array(scores)}

    def effort(self) -> Effort:
        rounds = 2 * len(self.numbers) * (self.recipe.federation.rounds + 1)
        crowd = 1 + len(self.recipe.client_sizes) / 100
        return Effort(self.recipe, seconds=rounds * crowd * _ROUND_SECONDS)


_OTHER_PUSH: dict[Relation, float | None] = {
    "replace": -_PUSH,
    "zero-out": 0.0,
    "add-or-remove": None,
}


def _global_step(simulator: Simulator, planted: int, push: float | None) -> Tensor:
    for number in range(1, simulator.settings.rounds + 1):
        senders = [c for c in simulator.sampled(number) if push is not None or c != planted]
        sent = simulator.models[0].repeat(len(senders), 1)
        if push and planted in senders:
            sent[senders.index(planted)] += push
        simulator.aggregate(number, senders, sent)
    return simulator.models[0] - simulator.network.initial


def _sent_updates(simulator: Simulator, planted: int, push: float | None) -> Tensor:
    """Return the sum of the planted client's updates, each from the first model, as any will do."""
    numbers = range(1, simulator.settings.rounds + 1)
    fits = [simulator.fit_of(n, planted) for n in numbers if planted in simulator.sampled(n)]
    start, layout = simulator.network.initial, simulator.network.layout
    trained = (start + (push or 0)).repeat(len(fits), 1)
    return (simulator.training.as_sent(layout, fits, trained) - start).sum(dim=0)


class PlantedClient(Plant):
    attack = "planted-client"
    unit = "trial"

    def __init__(
        self, recipe: Recipe, claim: Guarantee, trials: int, seed: int, is_local: bool = False
    ) -> None:
        self.claim, self.count = claim, 2 * trials
        self.observer = recipe.protocol().recipient("updates" if is_local else "global-models")
        self.description = f"a planted worst-case client, in {trials:,} trials a side"
        calibration = range(-1, -1 - math.ceil(trials / 2), -1)
        self.calibration, self.judged = (
            [
                PlantedClientTrials(
                    recipe,
                    claim.relation,
                    is_local,
                    seed,
                    tuple(numbers[at : at + _TRIALS_IN_A_JOB]),
                )
                for at in range(0, len(numbers), _TRIALS_IN_A_JOB)
            ]
            for numbers in (calibration, range(trials))
        )
