"""What every planted worst case gives: scores whose truth is known."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np

from fedaudit.federation.defense import Setup
from fedaudit.federation.guarantee import Guarantee, Observer
from fedaudit.federation.settings import FederationSettings
from fedaudit.jobs.job import Job, Outputs
from fedaudit.models.factory import ModelFactory
from fedaudit.questions.epsilon.claims import SHARES
from fedaudit.sources.recipe import Recipe
from fedaudit.stats.epsilon import EpsilonBound, epsilon_from_one_run, epsilon_from_trials
from fedaudit.stats.tradeoff import CurveCheck, check_curve
from fedaudit.support.arrays import Bools, Floats

Sample = tuple[Floats, Bools]
"""Scores, and whether each is from a run with the planted unit."""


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
        samples = self._samples(outputs)
        return self._bound(*samples) if samples else EpsilonBound(0.0, 0.0)

    def ceiling(self) -> float:
        coins = np.arange(max(self.count, 2)) % 2 == 0
        return self._bound((coins * 1.0, coins), (coins * 1.0, coins)).ceiling

    @property
    def tests_curve(self) -> bool:
        return self.has_independent_scores and self.claim.has_curve

    def curve_check(self, outputs: Outputs) -> CurveCheck | None:
        if not self.tests_curve or not (samples := self._samples(outputs)):
            return None
        calibration, judged = samples
        return check_curve(*calibration, *judged, self.claim.highest_tpr)

    def _bound(self, calibration: Sample, judged: Sample) -> EpsilonBound:
        estimate = epsilon_from_trials if self.unit == "trial" else epsilon_from_one_run
        return estimate(*calibration, *judged, self.claim.delta, SHARES)

    def _samples(self, outputs: Outputs) -> tuple[Sample, Sample] | None:
        """The calibration's and the judged one, unless either has only one side."""

        def sample(jobs: Sequence[Job]) -> Sample:
            scores, coins = (
                np.concatenate([outputs[j][k] for j in jobs]) for k in ("score", "coin")
            )
            return scores, coins

        samples = sample(self.calibration), sample(self.judged)
        return samples if all(coins.any() and not coins.all() for _, coins in samples) else None


def stand_in_setup(recipe: Recipe, model: ModelFactory) -> Setup:
    """The arm's federation around another model, less the keys that fit only the user's own."""
    keys = "class_weights", "augment", "local_layers", "label_smoothing"
    unfit = {key: FederationSettings.model_fields[key].default for key in keys}
    federation = recipe.federation.model_copy(update=unfit)
    return replace(recipe.setup, model=model, federation=federation, own_loop=None, population=None)
