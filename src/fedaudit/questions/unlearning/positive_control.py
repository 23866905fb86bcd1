"""A test of the game itself: it must name the label of a request that plainly gives it away."""

from dataclasses import replace

import numpy as np

from fedaudit.data.partition import partition
from fedaudit.data.store import digest_of
from fedaudit.federation.settings import FederationSettings
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.membership.controls import memorising_model
from fedaudit.questions.results import Control
from fedaudit.questions.unlearning.outcomes import Outcomes, attacks
from fedaudit.questions.unlearning.plan import Plan
from fedaudit.stats.rates import bounded_mean
from fedaudit.support.seeding import stream
from fedaudit.unlearning.settings import UnlearningSettings

_CLASSES, _RECORDS_A_CLASS = 4, 30
_REQUESTS = UnlearningSettings(
    fraction=0.01, trials=20, trials_per_federation=40, epochs=1, learning_rate=0.01
)


class PositiveControl:
    """One step of gradient ascent, in a small undefended federation of its own.

    It is not the user's federation, since one that hides its requests is no fault of the audit.
    """

    def __init__(self, arm: Arm) -> None:
        rng, source = stream(arm.spec.seed, "unlearning control"), arm.dataset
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
        own = replace(
            arm,
            spec=arm.spec.model_copy(update={"federation": federation, "repeats": 1}),
            defenses=(),
            dataset=dataset,
            model=memorising_model(dataset, pool),
            partition=partition(dataset, federation, rng, pool),
        )
        self._plan = Plan(own, _REQUESTS)

    def jobs(self) -> list[Job]:
        return [*self._plan.judged, self._plan.calibration]

    def judge(self, outputs: Outputs) -> Control:
        calibration = self._plan.calibration
        judged = [outputs[job] for job in self._plan.judged]
        trials = Outcomes.of("trial", judged, outputs[calibration], calibration.odds)
        missed = dict.fromkeys(("participant", "server"))
        for attack in attacks(has_server=True):
            if attack.column in trials and not attack.is_baseline:
                lead = trials.known_count(attack.column) - trials.prior
                if (bounded_mean(lead, (-trials.prior.max(), 1)).low or 0) > 0:
                    missed.pop(attack.observer, None)
        outcome = f"The {' and the '.join(missed)} missed" if missed else "Both observers named"
        detail = f"{outcome} the labels of gradient ascent in a small undefended federation."
        return Control(question="unlearning", kind="positive", held=not missed, detail=detail)
