"""What every planted worst case gives: scores whose truth is known."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
from torch import Tensor

from fedaudit.federation.defense import Setup
from fedaudit.federation.guarantee import Guarantee, Observer
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import Simulator
from fedaudit.jobs.job import Job, Outputs
from fedaudit.models.factory import ModelFactory
from fedaudit.questions.epsilon.claims import SHARES
from fedaudit.sources.recipe import Recipe
from fedaudit.stats.epsilon import EpsilonBound, epsilon_from_one_run, epsilon_from_trials
from fedaudit.stats.tradeoff import CurveCheck, check_curve
from fedaudit.support.arrays import Bools, Floats

Sample = tuple[Floats, Bools]
"""Scores, and whether each is from a run with the planted unit."""

_MOST_RECORDS = 2
"""The most records in a planted group. Two tell whether a group is clipped as a whole."""


@dataclass(frozen=True)
class Vantage:
    """What the strongest observer of a claim sees of the client that holds the planted units."""

    observer: Observer
    sees_updates: bool
    """Whether it gets the holder's own models, or only what is made of them."""
    own_clients: int = 0
    """Under shared noise, the clients whose noise it knows and takes out of each sum."""

    @classmethod
    def of(cls, recipe: Recipe, claim: Guarantee) -> Self:
        protocol = recipe.protocol()
        is_shared = any(getattr(defense, "shared_noise", False) for defense in recipe.defenses)
        if is_shared and "malicious-server" not in claim.observers:
            return cls("participant", False, max(1, recipe.federation.colluders))
        sees_updates = protocol.recipient("updates") in claim.observers
        return cls(protocol.recipient("updates" if sees_updates else "global-models"), sees_updates)

    def changes(self, simulator: Simulator, holder: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Play the rounds, and yield the model that the holder got with the one that is seen."""
        for number in range(1, simulator.settings.rounds + 1):
            clients = simulator.sampled(number)
            if self.own_clients:
                # As many clients drop out as may, since each takes its noise with it.
                clients.sort(key=lambda client: client != holder)
                clients = clients[: simulator.training.fewest_senders]
            sent = simulator.train(number, clients)
            sent[1 : 1 + self.own_clients] = simulator.models[0]
            round_ = simulator.aggregate(number, clients, sent)
            after = round_.after[round_.topology.model_of[holder]]
            if (seen := round_.sent_by(holder) if self.sees_updates else after) is not None:
                yield round_.received_by(holder), seen


def records_in_unit(recipe: Recipe, claim: Guarantee) -> int:
    """Return how many records a planted unit of this claim has."""
    largest = recipe.setup.largest_group if claim.unit == "group" else None
    return min(largest or 1, _MOST_RECORDS)


class Plant:
    """An attack on one claim. Its jobs each give a `score` and a `coin` for every unit."""

    attack: ClassVar[str]
    unit: ClassVar[Literal["record", "trial"]]
    has_independent_scores: ClassVar[bool] = True
    """Under the mechanism as it is stated, which the test of a trade-off curve relies on."""

    claim: Guarantee
    observer: Observer
    count: int
    """The judged units, on both sides together."""
    description: str
    calibration: Sequence[Job]
    judged: Sequence[Job]

    def jobs(self) -> list[Job]:
        return [*self.calibration, *self.judged]

    def bound(self, outputs: Outputs) -> EpsilonBound:
        samples = samples_of(outputs, self.calibration, self.judged)
        return self._bound(*samples) if samples else EpsilonBound(0.0, 0.0)

    def ceiling(self) -> float:
        coins = np.arange(max(self.count, 2)) % 2 == 0
        return self._bound((coins * 1.0, coins), (coins * 1.0, coins)).ceiling

    @property
    def tests_curve(self) -> bool:
        return self.has_independent_scores and self.claim.has_curve

    def curve_check(self, outputs: Outputs) -> CurveCheck | None:
        if not self.tests_curve or not (
            samples := samples_of(outputs, self.calibration, self.judged)
        ):
            return None
        calibration, judged = samples
        return check_curve(*calibration, *judged, self.claim.highest_tpr)

    def _bound(self, calibration: Sample, judged: Sample) -> EpsilonBound:
        estimate = epsilon_from_trials if self.unit == "trial" else epsilon_from_one_run
        return estimate(*calibration, *judged, self.claim.delta, SHARES)


def samples_of(
    outputs: Outputs, calibration: Sequence[Job], judged: Sequence[Job]
) -> tuple[Sample, Sample] | None:
    """Return the calibration's sample and the judged one, or None if either has only one side."""

    def sample(jobs: Sequence[Job]) -> Sample:
        scores, coins = (np.concatenate([outputs[j][k] for j in jobs]) for k in ("score", "coin"))
        return scores, coins

    samples = sample(calibration), sample(judged)
    return samples if all(coins.any() and not coins.all() for _, coins in samples) else None


def stand_in_setup(recipe: Recipe, model: ModelFactory) -> Setup:
    """Return the arm's federation around another model, less the keys that would not fit it."""
    keys = "class_weights", "augment", "local_layers", "label_smoothing"
    unfit = {key: FederationSettings.model_fields[key].default for key in keys}
    federation = recipe.federation.model_copy(update=unfit)
    return replace(recipe.setup, model=model, federation=federation, own_loop=None, population=None)
