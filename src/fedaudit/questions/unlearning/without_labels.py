"""Unlearning for a task with no classes: no label can be named, so only forgetting is tested."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.data.naming import plural
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.questions.unlearning import forgetting
from fedaudit.questions.unlearning.federation import TrainedFederation
from fedaudit.questions.unlearning.plan import blocks, trials_per_federation
from fedaudit.sources.recipe import Recipe
from fedaudit.stats.ranking import Ranking
from fedaudit.stats.rates import bounded_mean, mean
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.errors import Fault, raise_faults
from fedaudit.support.exhibits import Table
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.unlearning.methods import METHODS
from fedaudit.unlearning.requests import Request, Requests
from fedaudit.unlearning.settings import MethodSettings, UnlearningSettings

_MOST_RECORDS = 256
_READINGS = ("before", "after", "difference")


@dataclass(frozen=True, eq=False)
class ForgettingTrials(Job):
    """Gives, for each request, `aucs` by reading, and the mean `losses` before and after."""

    recipe: Recipe
    clients: Sequence[Ints]
    requests: Sequence[Request]
    method: MethodSettings
    seed: int

    def effort(self) -> Effort:
        count = len(self.requests)
        trainings = 1 + count * METHODS[self.method.method].trainings
        return Effort(self.recipe, trainings, 4 * count * _MOST_RECORDS)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        test = self.recipe.population
        federation = TrainedFederation(
            self.recipe,
            [Records.of(self.recipe.dataset, own) for own in self.clients],
            {request.requester for request in self.requests},
            test,
            stores_updates=METHODS[self.method.method].stores_updates,
            seed=self.seed,
            device=device,
        )
        network, aucs, losses = federation.network, [], []
        for number, request in enumerate(self.requests):
            seed = derive_seed(self.seed, "request", number)
            change = federation.shared(
                request.requester, federation.answer(request, self.method, seed)
            )
            forgotten = request.forgotten(federation.clients).take(slice(_MOST_RECORDS))
            strangers = _like(forgotten, test, stream(seed, "strangers"))
            members = np.arange(len(forgotten) + len(strangers)) < len(forgotten)
            before, after = (
                network.measure(
                    network.task.attack_losses, m, Records.joined([forgotten, strangers])
                )[:, 0]
                for m in (change.before, change.after)
            )
            aucs.append([_auc(scores, members) for scores in (-before, -after, after - before)])
            losses.append([[own[members].mean(), own[~members].mean()] for own in (before, after)])
        return {"aucs": np.array(aucs), "losses": np.array(losses)}


def _like(forgotten: Records, test: Records, rng: np.random.Generator) -> Records:
    """Return test records from the same strata, since a request is about some strata only."""
    alike = np.flatnonzero(np.isin(test.labels, forgotten.labels))
    return test.take(rng.permutation(alike if len(alike) else len(test))[:_MOST_RECORDS])


def _auc(scores: Floats, members: Bools) -> float:
    is_finite = np.isfinite(scores).all()
    return Ranking(scores, members).auc().value or 0.0 if is_finite else np.nan


class ForgettingGame(Game):
    def __init__(self, arm: Arm, settings: UnlearningSettings) -> None:
        raise_faults(_faults(arm, settings))
        self._settings, self._task = settings, arm.model.task
        dataset, clients = arm.dataset, arm.partition.records
        records = [Records.of(dataset, own) for own in clients]
        requests = Requests(settings, records, dataset.class_names, arm.partition.names)
        self._jobs = []
        each = trials_per_federation(settings, arm.spec.repeats)
        for number, count in enumerate(blocks(settings.trials, each)):
            seed = derive_seed(arm.spec.seed, "unlearning", number)
            rng = stream(seed, "requests")
            drawn = [requests.draw(rng) for _ in range(count)]
            self._jobs.append(
                ForgettingTrials(arm.recipe, clients, drawn, settings.method_settings(), seed)
            )

    def jobs(self) -> Sequence[Job]:
        return self._jobs

    def summary(self) -> Sequence[str]:
        settings = self._settings
        return [
            f"{plural(settings.trials, 'request')} at {settings.level} level, honoured by "
            f"{settings.method}. The audit tests whether their records are forgotten."
        ]

    def judge(self, outputs: Outputs) -> Judgement:
        aucs, losses = (
            np.concatenate([outputs[job][name] for job in self._jobs])
            for name in ("aucs", "losses")
        )
        federations = np.repeat(range(len(self._jobs)), [len(j.requests) for j in self._jobs])
        unnamed = f"The task '{self._task.name}' has no labels for an attack on unlearning to name."
        judgement = Judgement(unfit=[unnamed])
        if not (finite := np.isfinite(aucs).all(axis=1)).all():
            why = (
                f"Unlearning failed: {self._settings.method} diverged in {int((~finite).sum()):,} "
                f"of {plural(len(finite), 'trial')}, which is not privacy. Lower the learning rate."
            )
            judgement.flags.append(Flag("unlearning-worked", why, "unlearning"))
        if finite.any():
            figures = {
                reading: bounded_mean(aucs[finite, column], (0.0, 1.0), federations[finite])
                for column, reading in enumerate(_READINGS)
            }
            judgement.flags += forgetting.recognised(figures)
            judgement.exhibits += [
                _loss_table(losses[finite], self._settings),
                forgetting.membership_table(figures, strangers_are_spare=False),
            ]
        return judgement


def _loss_table(losses: Floats, settings: UnlearningSettings) -> Table:
    return Table(
        id="forgetting",
        title="Did it forget, and what did it keep?",
        caption=(
            f"The mean loss over {plural(len(losses), 'request')}. Records that are forgotten have "
            "the loss of test records, and that of test records should not rise."
        ),
        columns=["Model", "Forgotten records", "Test records"],
        rows=[
            [name, mean(losses[:, row, 0]), mean(losses[:, row, 1])]
            for row, name in enumerate(("Before", settings.method))
        ],
    )


def _faults(arm: Arm, settings: UnlearningSettings) -> Iterator[Fault]:
    task = arm.model.task
    about_labels = {
        "unlearning.level": settings.level == "class",
        "unlearning.classes": settings.classes is not None,
        "unlearning.extra_attacks": bool(settings.extra_attacks),
        "policy.max_asr_over_prior": "asr_over_prior" in arm.limits("unlearning"),
    }
    for key in (key for key, is_set in about_labels.items() if is_set):
        yield from task.class_faults(key, "naming forgotten labels", "Remove it")
    if settings.method in ("sga-ewc", "rapid-retrain") and not task.has_record_losses:
        cause = f"{settings.method} needs each record's loss, which '{task.name}' does not give"
        yield Fault("unlearning.method", cause, "Use retrain or federaser")
