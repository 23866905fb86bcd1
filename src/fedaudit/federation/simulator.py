"""A federation, trained round by round as its rounds are asked for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.aggregation import AggregationHook, Aggregator, Updates, finite_rows
from fedaudit.federation.defense import Defense, Setup
from fedaudit.federation.local_layers import OBSERVER, LocalLayers
from fedaudit.federation.network import Network
from fedaudit.federation.own_loop import OwnLoopTrainer
from fedaudit.federation.plain import PlainTrainer
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.stacked.trainer import StackedTrainer
from fedaudit.federation.topology import Topology
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.support.seeding import derive_seed, stream


def choose_trainer(network: Network, training: LocalTraining) -> Trainer:
    """Choose the trainer: a defence's, the user's, or the fastest."""
    if training.procedure:
        return training.procedure
    if training.own_loop:
        return OwnLoopTrainer()
    return StackedTrainer() if StackedTrainer.accepts(network, training) else PlainTrainer()


def train_clients(network: Network, training: LocalTraining, fits: Sequence[ClientFit]) -> Tensor:
    """Train the clients, and return their models as they send them, a row for each."""
    return training.as_sent(network.layout, fits, _trained(network, training, fits))


def _trained(network: Network, training: LocalTraining, fits: Sequence[ClientFit]) -> Tensor:
    training = training.in_round(fits[0].number) if fits else training
    return choose_trainer(network, training).train(network, training, fits)


def drawn_clients(settings: FederationSettings, clients: int, seed: int, number: int) -> list[int]:
    """Return the clients that are asked to train in a round."""
    rng = stream(seed, "sampling", number)
    if settings.client_sampling == "poisson":
        return np.flatnonzero(rng.random(clients) < settings.client_fraction).tolist()
    return sorted(rng.permutation(clients)[: int(settings.clients_per_round(clients))].tolist())


class Simulator:
    """A federation that yields its rounds. `train` and `aggregate` are a round's two halves."""

    def __init__(
        self,
        network: Network,
        setup: Setup,
        clients: Sequence[Records],
        seed: int,
        defenses: Sequence[Defense] = (),
        sampling_seed: int | None = None,
    ) -> None:
        self.network = network
        self.settings = setup.federation
        self.clients = clients
        self.topology = Topology(self.settings.topology, len(clients))
        self.training = setup.training(defenses)
        self.models = network.initial.expand(len(self.topology.aggregation_groups), -1)
        """The current models, a row for each aggregation group."""
        self._averaged: Tensor | None = None
        self._states: dict[int, dict[str, Any]] = defaultdict(dict)
        patterns = self.settings.local_layers
        self._local = LocalLayers(network, patterns) if patterns else None
        self._population = setup.population
        self._seed = seed
        self._sampling_seed = seed if sampling_seed is None else sampling_seed
        self._planned_sizes = setup.client_sizes
        self._aggregators = [
            Aggregator(self.settings, _hooks(defenses, setup, derive_seed(seed, "circle", group)))
            for group in range(len(self.topology.aggregation_groups))
        ]

    def __iter__(self) -> Iterator[Round]:
        for number in range(1, self.settings.rounds + 1):
            clients = self.sampled(number)
            yield self.aggregate(number, clients, self.train(number, clients))

    @property
    def served(self) -> Tensor:
        """The models that answer queries. With local layers there is one for each client."""
        models = self.models if self._averaged is None else self._averaged
        if self._local is None:
            return models
        rows = enumerate(self.topology.model_of)
        return torch.stack([self._local.fill(models[row], client) for client, row in rows])

    def sampled(self, number: int) -> list[int]:
        """Return the round's clients. One with no records is among them only if it owes noise."""
        drawn = drawn_clients(self.settings, len(self.clients), self._sampling_seed, number)
        shares_noise = self.training.fewest_senders > 1
        return [client for client in drawn if shares_noise or len(self.clients[client])]

    def fit_of(self, number: int, client: int) -> ClientFit:
        """Return this client's part in the round, starting from its current model."""
        start = self.models[self.topology.model_of[client]]
        start = self._local.fill(start, client) if self._local else start
        seed = derive_seed(self._seed, "local", number, client)
        return ClientFit(client, start, self.clients[client], seed, number, self._states[client])

    def train(self, number: int, clients: Sequence[int]) -> Tensor:
        fits = [self.fit_of(number, client) for client in clients]
        if self._local is None:
            return train_clients(self.network, self.training, fits)
        trained = _trained(self.network, self.training, fits)
        for client, model in zip(clients, trained, strict=True):
            self._local.keep(client, model)
        shared = [replace(fit, start=self._local.fill(fit.start)) for fit in fits]
        return self.training.as_sent(self.network.layout, shared, self._local.fill(trained))

    def aggregate(self, number: int, clients: Sequence[int], sent: Tensor) -> Round:
        """Finish a round with the models that these clients sent, and move on to its result."""
        finite = dict(zip(clients, finite_rows(sent), strict=True))
        senders = tuple(client for client in clients if finite[client])
        if len(senders) < self.training.fewest_senders:
            senders = ()
        sent = _rows(
            sent, [row for row, client in enumerate(clients) if senders and finite[client]]
        )
        counts = tuple(map(self._count, senders))
        after, notes = [], {}
        for start, group, aggregator in zip(
            self.models, map(set, self.topology.aggregation_groups), self._aggregators, strict=True
        ):
            rows = [row for row, client in enumerate(senders) if client in group]
            updates = Updates.by_count(
                number,
                self.network.layout,
                start,
                [senders[row] for row in rows],
                _rows(sent, rows),
                [counts[row] for row in rows],
            )
            after.append(aggregator(updates))
            notes.update(updates.notes)
        before, self.models = self.models, torch.stack(after)
        self._average(number)
        round_ = Round(
            number=number,
            topology=self.topology,
            before=before,
            after=self.models,
            senders=senders,
            sent=sent,
            counts=counts,
            total_count=sum(counts),
            left_out=tuple(client for client in clients if not finite[client]),
            notes=notes,
            summed=self._aggregators[0].summed if senders else None,
        )
        return self._with_observers_layers(round_, self._local) if self._local else round_

    def _average(self, number: int) -> None:
        """Keep the running mean of the models of the last `average_last` rounds."""
        last = min(self.settings.average_last, self.settings.rounds)
        if last > 1 and (count := number - self.settings.rounds + last) > 0:
            earlier = self.models if self._averaged is None else self._averaged
            self._averaged = earlier.lerp(self.models, 1 / count)

    def _with_observers_layers(self, round_: Round, local: LocalLayers) -> Round:
        """Fill in local layers that an observer trains itself, as it gets no client's."""
        self.models = local.fill(self.models)  # A server's noise falls on them too.
        if self._population is not None:
            start, seed = local.fill(self.models[0], OBSERVER), derive_seed(self._seed, "observer")
            own = self._population.take(slice(max(self._planned_sizes)))
            fit = ClientFit(0, start, own, seed, round_.number, self._states[OBSERVER])
            training = replace(self.training, procedure=None)
            local.keep(OBSERVER, _trained(self.network, training, [fit])[0])
        return replace(
            round_,
            before=local.fill(round_.before, OBSERVER),
            after=local.fill(round_.after, OBSERVER),
            sent=local.fill(round_.sent, OBSERVER),
            summed=None if round_.summed is None else local.fill(round_.summed, OBSERVER),
        )

    def _count(self, client: int) -> int:
        planned = self.training.planned_counts
        return planned[client] if planned else len(self.clients[client])


def _hooks(defenses: Sequence[Defense], setup: Setup, seed: int) -> list[AggregationHook]:
    hooks = (
        defense.in_aggregation(setup, stream(seed, "defense", place))
        for place, defense in enumerate(defenses)
    )
    return [hook for hook in hooks if hook is not None]


def _rows(models: Tensor, rows: list[int]) -> Tensor:
    """Return these rows, in order, without a copy when they are all of them."""
    return models if len(rows) == len(models) else models[rows]
