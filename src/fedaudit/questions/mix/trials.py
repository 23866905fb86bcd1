"""One federation in which every site has a mix drawn at random, and what each observer reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fedaudit.attacks.mix import MixReader
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.records import Records
from fedaudit.federation.simulator import Simulator, train_clients
from fedaudit.federation.training import ClientFit
from fedaudit.federation.unstepping import Unstepper
from fedaudit.federation.view import RoundViews
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Floats
from fedaudit.support.seeding import derive_seed, stream

CONTROL = "control"
"""The signals of each target's first update, seen by itself and with no defence."""
_OWN_RECORDS = 400


@dataclass(frozen=True, eq=False)
class MixTrial(Job):
    """Gives the targets' true `mixes`, and signals for each observer and for the control.

    Signals have the shape (targets, classes, columns).
    """

    recipe: Recipe
    targets: tuple[int, ...]
    concentration: float
    seed: int
    number: int

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        recipe, seed = self.recipe, derive_seed(self.seed, "mix", self.number)
        # All trials start from one model, as an attacker's own would start from the real one.
        network, clients = recipe.network(self.seed, device), self._clients(stream(seed, "mixes"))
        simulator = Simulator(network, recipe.setup, clients, seed, recipe.defenses)
        classes = len(np.bincount(recipe.dataset.labels))
        reader = MixReader(network, recipe.population.take(slice(_OWN_RECORDS)), classes)
        protocol, shifts = recipe.protocol(), defaultdict[tuple[str, int], list[Floats]](list)
        unstepper = Unstepper(protocol.settings, network.layout.parameters)
        for round_ in simulator:
            views = RoundViews(round_, protocol, network.layout, unstepper.of(round_))
            for target in set(self.targets) & set(round_.senders):
                for observer, before, after in self._seen(views, target):
                    shifts[observer, target].append(reader.shift(before, after))
            reader.forget()
        fits = [ClientFit(own, network.initial, clients[own], seed) for own in self.targets]
        alone = train_clients(network, recipe.setup.training(), fits)
        models = simulator.served
        for target, update in zip(self.targets, alone, strict=True):
            row = target if len(models) == len(clients) else recipe.topology.model_of[target]
            shifts["outsider", target].append(reader.shift(network.initial, models[row]))
            shifts[CONTROL, target].append(reader.shift(network.initial, update))
        signals = {
            who: np.stack([reader.over_rounds(shifts[who, own]) for own in self.targets])
            for who in ("outsider", "participant", "server", CONTROL)
        }
        counts = np.stack([np.bincount(clients[t].labels, minlength=classes) for t in self.targets])
        return {"mixes": counts / counts.sum(axis=1, keepdims=True), **signals}

    def effort(self) -> Effort:
        rounds = self.recipe.federation.rounds
        return Effort(self.recipe, 1 + 1 / rounds, rounds * (len(self.targets) + 3) * _OWN_RECORDS)

    def _clients(self, rng: np.random.Generator) -> list[Records]:
        """Draw each client's records from the whole training set, in a mix of its own."""
        dataset = self.recipe.dataset
        _, labels, counts = np.unique(
            dataset.labels[dataset.train], return_inverse=True, return_counts=True
        )
        clients = []
        for size in self.recipe.client_sizes:
            chances = (rng.dirichlet(self.concentration * counts / counts.sum()) / counts)[labels]
            rows = rng.choice(dataset.train, size, p=chances / chances.sum())
            clients.append(Records.of(dataset, rows))
        return clients

    def _seen(self, views: RoundViews, target: int) -> Iterator[tuple[Observer, Tensor, Tensor]]:
        """Yield each observer with the two models nearest to the target's start and result."""
        sizes, topology = self.recipe.client_sizes, self.recipe.topology
        others = [client for client in range(len(sizes)) if client != target]
        node = min(others, key=lambda c: (topology.distance(c, target), -sizes[c]), default=None)
        seen = views.shown_to("participant", node, [target])
        yield "participant", seen.before, seen.sent.get(target, seen.peers)
        if topology.has_server:
            seen = views.shown_to("server", None, [target])
            yield "server", seen.before, seen.sent[target]
