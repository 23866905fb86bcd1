"""A test of the game itself: it must name the label of a request that plainly gives it away."""

from dataclasses import replace

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import partition
from fedaudit.data.store import digest_of
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.settings import FederationSettings
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.controls import memorising_model, positive_control
from fedaudit.questions.results import Control
from fedaudit.questions.unlearning.outcomes import Outcomes
from fedaudit.questions.unlearning.plan import TrialPlan
from fedaudit.sources.recipe import Recipe
from fedaudit.stats.rates import bounded_mean
from fedaudit.support.seeding import stream
from fedaudit.unlearning.settings import UnlearningSettings

_CLASSES, _RECORDS_A_CLASS = 4, 30
_REQUESTS = UnlearningSettings(
    fraction=0.01, trials=20, trials_per_federation=40, epochs=1, learning_rate=0.01
)


class PositiveControl:
    """One step of gradient ascent, in a small undefended federation of its own."""

    def __init__(self, source: Dataset, seed: int) -> None:
        rng = stream(seed, "unlearning control")
        train = rng.permutation(source.train)
        commonest = np.argsort(-np.bincount(source.labels[train]), kind="stable")[:_CLASSES]
        pool = np.concatenate(
            [train[source.labels[train] == label][:_RECORDS_A_CLASS] for label in commonest]
        )
        dataset = replace(source, groups=None, fingerprint=digest_of(source.fingerprint, "singly"))
        federation = FederationSettings(
            clients=2,
            records_per_client=max(1, len(pool) // 3),
            rounds=1,
            optimizer="sgd",
            learning_rate=0.01,
        )
        shares = partition(dataset, federation, rng, pool)
        sizes = tuple(map(len, shares.records))
        recipe = Recipe(dataset, memorising_model(dataset, pool), federation, sizes)
        self._plan = TrialPlan(recipe, shares, _REQUESTS, seed)

    def jobs(self) -> list[Job]:
        return [*self._plan.judged, self._plan.calibration]

    def judge(self, outputs: Outputs) -> Control:
        judged = [outputs[job] for job in self._plan.judged]
        trials = Outcomes.of("trial", judged, outputs[self._plan.calibration])
        found: dict[Observer, bool] = {"participant": False, "server": False}
        for attempt in self._plan.attempts:
            if attempt.column in trials and not attempt.attack.is_baseline:
                lead = trials.known_count(attempt.column) - trials.prior
                low = bounded_mean(lead, (-trials.prior.max(), 1)).low
                found[attempt.observer] |= (low or 0) > 0
        plant = "the labels of gradient ascent in a small undefended federation"
        return positive_control("unlearning", found, plant)
