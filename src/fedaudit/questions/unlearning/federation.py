"""A trained federation that answers requests, and shows each answer as its observers see it."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedaudit.attacks.unlearning.ulia import estimate_rate, step_ratio
from fedaudit.attacks.unlearning.view import ModelChange, OutputLayer, RequesterView
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.sources.recipe import Recipe
from fedaudit.unlearning.methods import METHODS
from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.settings import MethodSettings
from fedaudit.unlearning.trained import Models, Run, StoredUpdates, Trained, Unlearned, sight_in


@dataclass(frozen=True, eq=False)
class Answer:
    unlearned: Unlearned
    seconds: float


class TrainedFederation:
    """A federation that answers requests to forget.

    Without a server, a neighbour of the requester observes, and its model is the global one.
    """

    def __init__(
        self,
        recipe: Recipe,
        clients: Sequence[Records],
        requesters: Collection[int],
        probe: Records,
        *,
        stores_updates: bool,
        seed: int,
        device: str,
    ) -> None:
        simulator = recipe.simulator(clients, seed, device)
        self.clients, self.network, self._probe = clients, simulator.network, probe
        self._topology, self._seen = simulator.topology, sight_in(recipe.setup, self.network.layout)
        self._observers = {client: self._observer_of(client) for client in requesters}
        self._ratios: dict[int, list[float | None]] = defaultdict(list)
        stored = StoredUpdates(self.network.layout)
        rounds = self._watching(stored.keeping(simulator) if stores_updates else simulator)
        run = Run.of(rounds, requesters, self._seen)
        self._trained = Trained(
            self.network, recipe.setup, recipe.defenses, clients, run, stored, requesters
        )

    def answer(self, request: Request, settings: MethodSettings, seed: int) -> Answer:
        start = time.perf_counter()
        unlearned = METHODS[settings.method].unlearn(self._trained, request, settings, seed)
        return Answer(unlearned, time.perf_counter() - start)

    def shared(self, requester: int, answer: Answer) -> ModelChange:
        """Return the global model before and after."""
        row, runs = self._topology.model_of[self._observers[requester]], answer.unlearned
        return ModelChange(runs.before.last.shared[row], runs.after.last.shared[row])

    @cached_property
    def _output(self) -> OutputLayer:
        return OutputLayer.of(self.network, max(self.clients, key=len))

    def view(self, requester: int, answer: Answer, rng: np.random.Generator) -> RequesterView:
        row = self._topology.model_of[self._observers[requester]]
        before, after = answer.unlearned.before, answer.unlearned.after
        shared, local = _changes(before.last, after.last, row, requester)
        first_shared, first_local = _changes(before.first, after.first, row, requester)
        total = sum(len(self.clients[client]) for client in self._topology.aggregation_groups[row])
        return RequesterView(
            self.network,
            self._output,
            self._probe,
            rng,
            shared,
            first_shared,
            local,
            first_local,
            weight=len(self.clients[requester]) / total,
            rate=estimate_rate(self._ratios[requester]),
        )

    def _observer_of(self, requester: int) -> int:
        neighbours = (
            client for client in self._topology.aggregation_group(requester) if client != requester
        )
        return next(neighbours, requester)

    def _watching(self, rounds: Iterable[Round]) -> Iterator[Round]:
        end = self.network.layout.parameters
        for each in rounds:
            for requester, observer in self._observers.items():
                if (sent := self._seen(each, requester)) is not None:
                    aggregated = each.after[self._topology.model_of[observer]]
                    models = each.received_by(observer), sent, aggregated
                    self._ratios[requester].append(step_ratio(*(m[:end] for m in models)))
            yield each


def _changes(
    before: Models, after: Models, row: int, requester: int
) -> tuple[ModelChange, ModelChange]:
    """Return the changes of the global model and of the requester's.

    A requester that has left, or was not drawn, stands still.
    """
    sent = before.sent.get(requester, before.shared[row])
    return ModelChange(before.shared[row], after.shared[row]), ModelChange(
        sent, after.sent.get(requester, sent)
    )
