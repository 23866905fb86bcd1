"""The jobs that put one federation in front of the attacks, wherever its rounds come from."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.attack import RoundAttack
from fedaudit.attacks.views import Roster
from fedaudit.data.dataset import Dataset
from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.layout import Layout
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.simulator import Simulator
from fedaudit.federation.view import FederationProtocol
from fedaudit.jobs.checkpoint import resumed
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.models.factory import ModelFactory
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.cost import size_of
from fedaudit.sources.learning import LearningLog
from fedaudit.sources.observing import AttackerKnowledge, RoundObserver, query_signals
from fedaudit.sources.positions import AttackAssignment
from fedaudit.sources.recipe import Recipe, Served
from fedaudit.support.arrays import Bools, Ints
from fedaudit.support.settings import Settings
from fedaudit.support.usercode import Pluggable, UserCode

_Step = TypeVar("_Step")

_CONSTANTS = (Dataset, Layout, ModelFactory, Network, Pluggable, Settings, Setup, UserCode)
"""What stays the same while a federation trains, and so is no part of a checkpoint."""
_POPULATION = 1000
_SECONDS_A_DEFENDED_QUERY = 1e-4
_QUERIES_A_GRADIENT, _SECONDS_A_SOLVE = 3, 1e-4
_SECONDS_A_VIEW, _SECONDS_A_WEIGHT, _SECONDS_A_CANDIDATE = 1.5e-3, 8e-9, 2e-5


def resumable(rounds: Iterable[_Step], simulator: Simulator, show: object) -> Iterator[_Step]:
    """Yield the rounds that a killed try did not finish, with the state in which it left off."""
    return resumed(rounds, (simulator, show), _CONSTANTS, [simulator.network.layout])


class _Audience:
    """All who follow a federation's rounds. Call it with each round in turn."""

    def __init__(
        self,
        network: Network,
        known: AttackerKnowledge,
        assignments: Sequence[AttackAssignment],
        log: LearningLog | None,
    ) -> None:
        self._observer, self._log = RoundObserver(network, known, assignments), log
        self._heard = np.zeros(known.protocol.clients, dtype=np.int64)
        self._left_out = np.zeros_like(self._heard)

    def __call__(self, round_: Round) -> None:
        self._heard[list(round_.senders)] += 1
        self._left_out[list(round_.left_out)] += 1
        self._observer.observe(round_)
        if self._log:
            self._log.observe(round_)

    def arrays(self) -> Output:
        counts = {"heard": self._heard, "left_out": self._left_out}
        return counts | self._observer.signals() | (self._log.arrays() if self._log else {})


@dataclass(frozen=True, eq=False)
class FederationJob(Job):
    """Gives the final `models`, which clients were `heard` and `left_out`, and round signals."""

    recipe: Recipe
    candidate_set: CandidateSet
    mask: Bools
    """Which of the candidates are trained on."""
    seed: int
    assignments: tuple[AttackAssignment, ...] = ()
    keeps_log: bool = False
    """Whether to record learning curves and the defences' notes too."""
    trained_as: Recipe | None = field(default=None, kw_only=True)
    """How a client trains, where the rounds are read and `recipe` therefore has no defences."""

    @abstractmethod
    def play(self, network: Network, show: Callable[[Round], None]) -> Tensor:
        """Show each round in turn, and give the final models."""

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        network = self.recipe.network(self.seed, device)
        log = LearningLog(network, self.recipe.dataset, self.clients) if self.keeps_log else None
        audience = _Audience(network, self.attacker_knowledge(), self.assignments, log)
        return {"models": self.play(network, audience).cpu().numpy(), **audience.arrays()}

    def effort(self) -> Effort:
        protocol, holders = self.protocol(), self.candidate_set.holders
        rounds = self.recipe.federation.rounds
        observed = views = unmixed = 0
        replays: dict[str, int] = {}
        for assignment in self.assignments:
            attack = assignment.attack
            assert isinstance(attack, RoundAttack)
            readings, is_by_holder = min(attack.readings, rounds), attack.reads_holder(protocol)
            replays[attack.question] = max(replays.get(attack.question, 0), readings)
            for position in assignment.positions:
                own = len(position.select(holders))
                unmixed += readings * (own if is_by_holder else len(holders))
                observed += 0 if readings else own
                views += len(position.holders) if is_by_holder else 1
        logged = LearningLog.queries(self.recipe.dataset) if self.keeps_log else 0
        each = _SECONDS_A_VIEW + _SECONDS_A_WEIGHT * size_of(self.recipe.model).trained
        return Effort(
            self.recipe,
            self.trained_share + sum(replays.values()) / rounds,
            rounds * (observed + logged) + _QUERIES_A_GRADIENT * unmixed,
            rounds * views * each + observed * _SECONDS_A_CANDIDATE + unmixed * _SECONDS_A_SOLVE,
            _unmixing_bytes(len(holders), size_of(self.recipe.model).trained) if unmixed else 0,
        )

    @property
    def trained_share(self) -> float:
        """How much of the recipe's training it carries out."""
        return 1 - int(np.count_nonzero(~self.mask)) / sum(self.recipe.client_sizes)

    @property
    def clients(self) -> list[Records]:
        return self.candidate_set.clients(self.recipe.dataset, self.mask)

    def protocol(self, query_defenses: tuple[Defense, ...] = ()) -> FederationProtocol:
        return self.recipe.protocol(query_defenses)

    def attacker_knowledge(self, query_defenses: tuple[Defense, ...] = ()) -> AttackerKnowledge:
        recipe, drawn = self.recipe, self.candidate_set
        trained = self.trained_as or recipe
        counts = np.bincount(drawn.holders, minlength=len(drawn.always))
        roster = Roster(
            drawn.candidates(recipe.dataset),
            drawn.holders,
            tuple(int(n) + len(rows) for n, rows in zip(counts, drawn.always, strict=True)),
            trained.training,
        )
        population = recipe.population.take(slice(_POPULATION))
        return AttackerKnowledge(self.protocol(query_defenses), roster, population)

    def served(self, output: Output, defenses: Sequence[Defense], device: str) -> Served:
        network = self.recipe.network(self.seed, device)
        models = torch.tensor(output["models"], device=network.device)
        return Served(self.recipe, network, models, self.clients, defenses)

    def judged(self, heard: Ints) -> Bools:
        """Return which candidates had a chance to be trained on, given the output `heard`."""
        # A client with every candidate left out is silent too, and that is a leak to judge.
        is_emptied = np.array([not len(own) for own in self.clients])
        judged: Bools = ((heard > 0) | is_emptied)[self.candidate_set.holders]
        return judged


@dataclass(frozen=True, eq=False)
class SimulatedJob(FederationJob):
    sampling_seed: int | None = None
    """Decides which clients train in which round, in place of `seed`."""

    def play(self, network: Network, show: Callable[[Round], None]) -> Tensor:
        simulator = self.simulator(network)
        for number in resumable(range(1, simulator.settings.rounds + 1), simulator, show):
            clients = simulator.sampled(number)
            show(simulator.aggregate(number, clients, simulator.train(number, clients)))
        return simulator.served

    def simulator(self, network: Network) -> Simulator:
        setup, defenses = self.recipe.setup, self.recipe.defenses
        return Simulator(network, setup, self.clients, self.seed, defenses, self.sampling_seed)


@dataclass(frozen=True, eq=False)
class QueryJob(Job):
    """Gives the signals of the outsider's queries to one federation, through these defences."""

    training: FederationJob
    defenses: tuple[Defense, ...]
    assignments: tuple[AttackAssignment, ...]

    def needs(self) -> Sequence[Job]:
        return (self.training,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        served = self.training.served(inputs[0], self.defenses, device)
        known = self.training.attacker_knowledge(self.defenses)
        signals = query_signals(served, self.training.recipe.model, known, self.assignments)
        return {**signals, "heard": inputs[0]["heard"], "left_out": inputs[0]["left_out"]}

    def effort(self) -> Effort:
        asked = {
            assignment.prefix(index): len(position.select(self.training.candidate_set.holders))
            for assignment in self.assignments
            for index, position in enumerate(assignment.positions)
        }
        queries = sum(asked.values())
        seconds = queries * _SECONDS_A_DEFENDED_QUERY if self.defenses else 0.0
        return Effort(self.training.recipe, queries=queries, seconds=seconds)


def _unmixing_bytes(candidates: int, weights: int) -> int:
    """Estimate the memory of the gradients that are held at once, and of the Gram matrices."""
    return min(24 * candidates * min(weights, 2**15), 2**30) + 2**14 * candidates
