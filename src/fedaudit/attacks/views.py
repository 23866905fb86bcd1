"""What an attack is handed. No view holds a federation's seed, or the answer to the question."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fedaudit.federation.defense import Query
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.view import FederationProtocol, ObservedRound
from fedaudit.support.arrays import Floats


@dataclass(frozen=True, eq=False)
class QueryView:
    """A served model, and records to ask it about."""

    query: Query
    candidates: Records
    """The records in question. For participation, those that the attacker holds of the target."""
    population: Records
    """Records of the same kind that no federation trains on."""
    protocol: FederationProtocol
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

    @property
    def situation(self) -> FederationProtocol:
        """Another name for `protocol`."""
        return self.protocol


@dataclass(frozen=True, eq=False)
class RoundView:
    """One round as the attacker saw it, and the candidates that one client would hold."""

    seen: ObservedRound
    holder: int
    """The client that is attacked."""
    candidates: Records
    population: Records
    """Records of the same kind that no federation trains on."""
    protocol: FederationProtocol
    network: Network
    """`network.load(weights)` gives the differentiable module with any weights."""
    state: dict[str, Any] = field(default_factory=dict)
    """The attack's own, kept from round to round for this holder in this federation."""
    known_logits: dict[int, Floats] = field(default_factory=dict, repr=False)
    """Shared among attacks, so that each of the round's models is run once."""

    def logits(self, weights: Tensor) -> Floats:
        """The candidates' logits under any weights."""
        if id(weights) in self.known_logits:
            return self.known_logits[id(weights)].copy()
        logits = self.network.logits(self.seen.layout.made_valid(weights), self.candidates)
        if self.seen.holds(weights):
            self.known_logits[id(weights)] = logits.copy()
        return logits
