"""One federation, trained on the candidates that its coins choose, and watched as it trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from fedaudit.federation.defense import Defense, Host, Query
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.questions.learning import LearningLog
from fedaudit.questions.membership.candidates import CandidateSet
from fedaudit.questions.membership.positions import AttackAssignment
from fedaudit.questions.membership.watching import Watcher
from fedaudit.questions.recipe import Recipe
from fedaudit.support.arrays import Array, Bools


@dataclass(frozen=True, eq=False)
class TrainingJob(Job):
    """Gives the final `models`, which clients were `heard` and `left_out`, and round signals."""

    recipe: Recipe
    candidate_set: CandidateSet
    coins: Bools
    seed: int
    watches: tuple[AttackAssignment, ...] = ()
    keeps_log: bool = False
    """Whether to record learning curves and the defences' notes too."""
    sampling_seed: int | None = None
    """Decides which clients train in which round, in place of `seed`."""

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        dataset, candidate_set = self.recipe.dataset, self.candidate_set
        simulator = self.simulator(device)
        network, candidates = simulator.network, candidate_set.candidates(dataset)
        watcher = Watcher(
            network, candidates, candidate_set.holders, self.watches, simulator.settings
        )
        log = LearningLog(network, dataset, self.clients) if self.keeps_log else None
        heard, left_out = np.zeros((2, len(self.clients)), dtype=np.int64)
        for round_ in simulator:
            heard[list(round_.senders)] += 1
            left_out[list(round_.left_out)] += 1
            watcher.observe(round_)
            if log:
                log.observe(round_)
            del round_  # Or the clients' models of two rounds would be held at once.
        return {
            "models": simulator.models.cpu().numpy(),
            "heard": heard,
            "left_out": left_out,
            **watcher.signals(),
            **(log.arrays() if log else {}),
        }

    def simulator(self, device: str) -> Simulator:
        return self.recipe.simulator(self.clients, self.seed, device, self.sampling_seed)

    def effort(self) -> Effort:
        planned, rounds = sum(self.recipe.client_sizes), self.recipe.federation.rounds
        trained = planned - int(np.count_nonzero(~self.coins))
        watched = sum(
            len(vantage.positions(self.candidate_set.holders))
            for watch in self.watches
            for vantage in watch.vantages
        )
        logged = LearningLog.queries(self.recipe.dataset) if self.keeps_log else 0
        return Effort(self.recipe, trained / planned, rounds * (watched + logged))

    @property
    def clients(self) -> list[Records]:
        return self.candidate_set.clients(self.recipe.dataset, self.coins)


class Served:
    """The models of a finished `TrainingJob`, as outsiders meet them."""

    def __init__(
        self, job: TrainingJob, output: Output, defenses: Sequence[Defense], device: str
    ) -> None:
        self._job, self._defenses = job, defenses
        self._network = job.recipe.network(job.seed, device)
        self._models: Array = output["models"]

    def __call__(self, node: int | None) -> Query:
        """What this node answers with; None stands for the server."""
        row = 0 if node is None else self._job.recipe.topology.model_of[node]
        weights = torch.tensor(self._models[row], device=self._network.device)
        query: Query = partial(self._network.logits, weights)
        for defense in self._defenses:
            query = defense.at_query(query, self.host(node))
        return query

    def host(self, node: int | None) -> Host:
        classes = self._job.recipe.dataset.num_classes
        if node is None:
            return Host(Records.joined(self._clients), self._clients, classes)
        circle = [self._clients[client] for client in self._job.recipe.topology.circle(node)]
        return Host(self._clients[node], circle, classes)

    @cached_property
    def _clients(self) -> list[Records]:
        return self._job.clients
