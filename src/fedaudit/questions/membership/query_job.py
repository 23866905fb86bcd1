"""The outsider's queries to one trained federation, through its query-time defences."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedaudit.attacks.membership.views import Situation
from fedaudit.federation.defense import Defense
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.membership.asking import ask
from fedaudit.questions.membership.positions import AttackAssignment
from fedaudit.questions.membership.signals import prefix
from fedaudit.questions.membership.training_job import Served, TrainingJob
from fedaudit.support.seeding import stream

_POPULATION = 1000
_SECONDS_A_DEFENDED_QUERY = 1e-4


@dataclass(frozen=True, eq=False)
class QueryJob(Job):
    """Gives the query attacks' signals, and which clients were `heard` in training."""

    training: TrainingJob
    defenses: tuple[Defense, ...]
    watches: tuple[AttackAssignment, ...]

    def needs(self) -> Sequence[Job]:
        return (self.training,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        recipe, candidate_set = self.training.recipe, self.training.candidate_set
        population = stream(0, "population").permutation(recipe.dataset.test)[:_POPULATION]
        signals = ask(
            Served(self.training, inputs[0], self.defenses, device),
            candidate_set.candidates(recipe.dataset),
            candidate_set.holders,
            Records.of(recipe.dataset, population),
            self.watches,
            Situation(recipe.federation.has_server, self.defenses),
        )
        return {**signals, "heard": inputs[0]["heard"], "left_out": inputs[0]["left_out"]}

    def effort(self) -> Effort:
        asked = {
            prefix(watch.attack, index): len(vantage.positions(self.training.candidate_set.holders))
            for watch in self.watches
            for index, vantage in enumerate(watch.vantages)
        }
        queries = sum(asked.values())
        seconds = queries * _SECONDS_A_DEFENDED_QUERY if self.defenses else 0.0
        return Effort(self.training.recipe, queries=queries, seconds=seconds)
