"""The stage before the games that finds the ε of a `federation.train` which uses Opacus."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedaudit.federation.guarantee import BEYOND_SERVER, OBSERVERS, Guarantee
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.privacy.opacus_rehearsal import WatchedLoop, loop_guarantee
from fedaudit.questions.arm import Arm
from fedaudit.questions.federations import federations_of
from fedaudit.questions.game import Judgement
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Ints


@dataclass(frozen=True, eq=False)
class WatchedFederation(Job):
    """Gives what `WatchedLoop` saw of a federation in which every client trains in every round."""

    recipe: Recipe
    clients: tuple[Ints, ...]
    seed: int

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        recipe, loop = self.recipe, WatchedLoop()
        # A server may ask any client in every round.
        federation = recipe.federation.model_copy(update={"client_fraction": 1.0})
        setup = replace(recipe.setup, federation=federation)
        clients = [Records.of(recipe.dataset, rows) for rows in self.clients]
        simulator = Simulator(recipe.network(self.seed, device), setup, clients, self.seed)
        simulator.training = replace(simulator.training, procedure=loop)
        for _ in simulator:
            if loop.breaches:
                break
        return loop.arrays()

    def effort(self) -> Effort:
        return Effort(self.recipe, sum(map(len, self.clients)) / sum(self.recipe.client_sizes))


class LoopWatching:
    """Watches the run on all the records, and on those of the federations that are attacked.

    Opacus takes its sampling rate from the number of records, so the two have different ε.
    """

    def __init__(self, arm: Arm) -> None:
        self._arm, recipe = arm, replace(arm.recipe, defenses=())
        attacked = (tuple(own.rows for own in job.clients) for job in federations_of(arm).targets)
        runs = [tuple(map(np.asarray, arm.partition.records)), *attacked]
        by_sizes = {tuple(map(len, clients)): clients for clients in reversed(runs)}
        self._jobs = [WatchedFederation(recipe, own, arm.spec.seed) for own in by_sizes.values()]

    @staticmethod
    def is_needed(arm: Arm) -> bool:
        # The loop has had its trial, so any use of Opacus has imported it.
        is_own = arm.own_loop and arm.recipe.setup.training(arm.defenses).runs_own_loop
        return bool(is_own) and "opacus" in sys.modules

    def jobs(self) -> Sequence[Job]:
        return self._jobs

    def settle(self, outputs: Outputs) -> tuple[Arm, Judgement]:
        observers = OBSERVERS if self._arm.spec.federation.has_server else BEYOND_SERVER
        found = loop_guarantee([outputs[job] for job in self._jobs], observers)
        name = "opacus" if isinstance(found, Guarantee) and not self._arm.defenses else None
        return replace(self._arm, name=name or self._arm.name, loop_guarantee=found), Judgement()
