"""A finished model as a source: its weights, its members and its non-members, and no rounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.attack import Attack, QueryAttack
from fedaudit.attacks.membership.quantile import Quantile
from fedaudit.attacks.membership.update_reading import UpdateReading
from fedaudit.federation.guarantee import NoGuarantee, Observer
from fedaudit.federation.network import Network
from fedaudit.federation.round import Round
from fedaudit.federation.topology import Topology
from fedaudit.federation.view import FederationProtocol
from fedaudit.models.fitted_estimator import FittedEstimator
from fedaudit.models.transformer import TransformerNetwork
from fedaudit.sources.candidates import CandidateSet
from fedaudit.sources.federations import Federations, Role
from fedaudit.sources.jobs import FederationJob
from fedaudit.sources.real_run import (
    LocalFederations,
    RealRun,
    held_by,
    local_candidates,
    sized_for,
)
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.settings import SiteSettings
from fedaudit.sources.source import Ensemble
from fedaudit.support.arrays import Array, Bools, Ints


@dataclass(frozen=True, eq=False)
class FinishedModel(RealRun):
    """A finished model as a source. Whoever has the model counts as an outsider."""

    kind = "model"
    observers = ("outsider",)

    recipe: Recipe
    """Its model starts where the finished one did, if that is known."""
    seed: int
    settings: SiteSettings
    weights: Array

    def federations(
        self, attacks: tuple[Attack, ...] = (), candidates: int | None = None, references: int = 0
    ) -> Ensemble:
        clients = self.recipe.federation.clients or 1
        shared = local_candidates(self.recipe.dataset, clients, candidates, self.seed)
        asking = tuple(attack for attack in attacks if isinstance(attack, QueryAttack))
        return Ensemble(
            self.target(shared, attacks), self.local_references(shared, asking, references)
        )

    def target(self, candidates: CandidateSet, attacks: tuple[Attack, ...] = ()) -> Federations:
        held = held_by(candidates, 0)
        recipe = sized_for(self.recipe, held)
        return FinishedFederations(recipe, held, self.seed, 1, 0, attacks, weights=self.weights)

    @property
    def guarantees(self) -> NoGuarantee:
        return NoGuarantee("A model's weights do not show how it was trained.")

    @property
    def has_known_start(self) -> bool:
        """Whether some of the weights from which the training began are known.

        Of an adapter, the matrix that starts at zero is.
        """
        model = self.recipe.model
        is_pretrained = isinstance(model.network, TransformerNetwork)
        return is_pretrained or bool(Network(model, 0).layout.by_name.keys() & model.start.keys())

    @property
    def has_exact_references(self) -> bool:
        """Whether the references are clones of an estimator, with all of its settings."""
        network = self.recipe.model.network
        return isinstance(network, FittedEstimator) and not network.refitting_note

    def offered(self, attacks: Sequence[Attack]) -> tuple[Attack, ...]:
        return (*filter(self._can_run, attacks), Quantile())

    def credited(self, observer: Observer) -> Observer:
        return "outsider"

    def _can_run(self, attack: Attack) -> bool:
        reads_step = isinstance(attack, UpdateReading) and attack.needs != "updates"
        return isinstance(attack, QueryAttack) or (reads_step and self.has_known_start)


@dataclass(frozen=True, eq=False, kw_only=True)
class FinishedJob(FederationJob):
    """The whole training as one round, of which only the two ends are known."""

    weights: Array

    def play(self, network: Network, show: Callable[[Round], None]) -> Tensor:
        final = torch.tensor(self.weights, device=network.device)[None]
        start = network.initial[None].clone()
        if self.assignments:
            # An array that depends on the seed has an unknown start, so it shows no step.
            other = Network(network.factory, 0, str(network.device)).initial
            for span in (slot.span for slot in network.layout.slots):
                if not torch.equal(other[span], network.initial[span]):
                    start[:, span] = final[:, span]
        show(Round(1, Topology("server", 1), start, final, (), final[:0], (), 1))
        return final

    @property
    def trained_share(self) -> float:
        return 0.0

    def protocol(self, query_defenses: tuple[object, ...] = ()) -> FederationProtocol:
        as_one_round = {"rounds": 1, "aggregator": "fedavg"}
        return FederationProtocol(self.recipe.federation.model_copy(update=as_one_round), 1)

    def judged(self, heard: Ints) -> Bools:
        return np.ones(len(self.mask), dtype=np.bool_)


@dataclass(frozen=True, eq=False)
class FinishedFederations(LocalFederations):
    weights: Array = field(kw_only=True)

    def job(self, role: Role, index: int) -> FederationJob:
        given = self.recipe, self.candidate_set, self.members, self.seed, self.watching
        return FinishedJob(*given, weights=self.weights)
