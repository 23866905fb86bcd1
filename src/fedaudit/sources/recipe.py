"""How an arm's federations are trained and served, whoever their clients are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from fedaudit.data.dataset import Dataset
from fedaudit.federation.defense import Defense, Host, Query, Setup
from fedaudit.federation.network import Network, Undefended
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.simulator import Simulator
from fedaudit.federation.topology import Topology
from fedaudit.federation.training import LocalTraining
from fedaudit.federation.view import FederationProtocol
from fedaudit.models.factory import ModelFactory
from fedaudit.sources.cost import RecipeCost
from fedaudit.support.seeding import derive_seed, stream
from fedaudit.support.usercode import UserCode


@dataclass(frozen=True, eq=False)
class Recipe:
    dataset: Dataset
    model: ModelFactory
    federation: FederationSettings
    client_sizes: tuple[int, ...]
    """The records that each client plans to train on, which is public."""
    defenses: tuple[Defense, ...] = ()
    """The defences that change training. Arms that differ at query time share their federations."""
    own_loop: UserCode | None = None
    client_groups: tuple[int, ...] = ()
    """The groups that each client plans to train on, where that is known."""

    @cached_property
    def setup(self) -> Setup:
        groups = self.dataset.groups
        largest = None if groups is None else int(np.bincount(groups[self.dataset.train]).max())
        feature_type = self.dataset.features.dtype.name
        public = self.federation, self.model, self.client_sizes, feature_type, largest
        return Setup(*public, self.own_loop, self.population, self.client_groups)

    @property
    def training(self) -> LocalTraining:
        """How the clients train under the defences."""
        return self.setup.training(self.defenses)

    @cached_property
    def population(self) -> Records:
        """The test records, shuffled: those that an attacker may hold."""
        return Records.of(self.dataset, stream(0, "population").permutation(self.dataset.test))

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.federation.topology, len(self.client_sizes))

    @cached_property
    def cost(self) -> RecipeCost:
        return RecipeCost(self)

    def protocol(self, query_defenses: tuple[Defense, ...] = ()) -> FederationProtocol:
        clients = len(self.client_sizes)
        return FederationProtocol(
            self.federation,
            clients,
            query_defenses,
            is_exact=not any(defense.changes_aggregation for defense in self.defenses),
            has_lone_senders=self.federation.clients_per_round(clients) <= 1,
            sizes=self.client_sizes,
        )

    def network(self, seed: int, device: str) -> Network:
        """Return the network whose initial weights start the federation with this seed."""
        return Network(self.model, derive_seed(seed, "initial model"), device)

    def simulator(
        self, clients: Sequence[Records], seed: int, device: str, sampling_seed: int | None = None
    ) -> Simulator:
        network = self.network(seed, device)
        return Simulator(network, self.setup, clients, seed, self.defenses, sampling_seed)


@dataclass(frozen=True, eq=False)
class Served:
    """A trained federation's models, as outsiders meet them. A node of None is the server."""

    recipe: Recipe
    network: Network
    models: Tensor
    clients: Sequence[Records]
    defenses: Sequence[Defense] = ()

    def __call__(self, node: int | None) -> Query:
        is_by_client = len(self.models) == len(self.clients)
        row = 0 if node is None else node if is_by_client else self.recipe.topology.model_of[node]
        query: Query = Undefended(self.network, self.models[row])
        for defense in self.defenses:
            query = defense.at_query(query, self.host(node))
        return query

    def host(self, node: int | None) -> Host:
        classes = self.recipe.dataset.num_classes
        if node is None:
            return Host(Records.joined(self.clients), self.clients, classes)
        group = [self.clients[client] for client in self.recipe.topology.aggregation_group(node)]
        return Host(self.clients[node], group, classes)
