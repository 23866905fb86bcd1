"""What each observer sees. No view holds a federation's seed or its coins."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from fedaudit.federation.defense import Defense, Query
from fedaudit.federation.records import Records
from fedaudit.federation.topology import Topology
from fedaudit.support.arrays import Floats

PERIODS = 5


@dataclass(frozen=True)
class Situation:
    """The public facts that decide whether an attack can be run."""

    has_server: bool
    defenses: tuple[Defense, ...] = ()
    """Those at query time, which hold settings and no secret. Attackers know the defence."""


@dataclass(frozen=True, eq=False)
class OutsiderView:
    """A served model, and records to ask it about."""

    query: Query
    candidates: Records
    population: Records
    """Records of the same kind that no federation trains on."""
    situation: Situation
    rng: np.random.Generator
    """The attacker's own. It draws the same numbers against every federation."""
    suspects: Records
    """All the candidates, also those that this model is not judged on."""

    @cached_property
    def answers(self) -> Floats:
        """The served logits, or log-probabilities, of the candidates."""
        return self.answers_to(self.candidates)

    def answers_to(self, records: Records) -> Floats:
        return np.concatenate([self.query(records.features(part)) for part in records.blocks()])


@dataclass(frozen=True, eq=False)
class ObservedRound:
    """One round, as far as one observer saw it. Models are flat vectors, to be left unchanged."""

    number: int
    rounds: int
    topology: Topology
    node: int | None
    """The observer, if it is a known client."""
    before: Tensor
    """The model that the observer held at the start."""
    after: Tensor
    sent: Mapping[int, Tensor]
    """The clients' models that reached it, its own included."""
    counts: Mapping[int, int]
    total_count: int
    """The records behind `after`."""
    parameters: int
    """The length of a vector's trainable part."""
    aggregate: Tensor | None = None
    """What a server optimiser stepped towards, as far as the global models give it away."""
    clip_norm: float | None = None
    """To which the server cuts each update, which it publishes."""
    weight: float | None = None
    """Each model's share in the mean, where the server weighs all alike."""

    @property
    def period(self) -> int:
        """Which fifth of the training this is, so that signals do not grow with the rounds."""
        return (self.number - 1) * PERIODS // self.rounds

    def mean_without(self, client: int) -> Tensor:
        """The mean of the other clients' models. If none was seen, it comes from the step."""
        if client not in self.sent:
            return self.mean
        if len(self.sent) > 1:
            return (self._sum - self.sent[client]) / (len(self.sent) - 1)
        share = self.weight or self.counts[client] / self.total_count
        if share >= 1:
            return self.before
        own = self.sent[client]
        if self.clip_norm and (length := float((own - self.before).norm())) > self.clip_norm:
            own = self.before + (own - self.before) * (self.clip_norm / length)
        return (self.mean - share * own) / (1 - share)

    @property
    def mean(self) -> Tensor:
        """The clients' mean, with any noise."""
        return self.after if self.aggregate is None else self.aggregate

    @cached_property
    def _sum(self) -> Tensor:
        total = self.before.new_zeros(self.before.shape)
        for model in self.sent.values():
            total += model
        return total


@dataclass(frozen=True, eq=False)
class RoundView:
    """One round, and the candidates that one client would hold."""

    seen: ObservedRound
    holder: int
    candidates: Records
    logits: Callable[[Tensor], Floats]
    """The candidates' logits under any weights."""
