"""What an attack is handed. No view holds a federation's seed, or the answer to the question."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.defense import Query
from fedaudit.federation.network import Network, Undefended, answers_to, measure_answers
from fedaudit.federation.records import Records
from fedaudit.federation.training import LocalTraining
from fedaudit.federation.view import FederationProtocol, ObservedRound
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Floats, Ints
from fedaudit.tasks.task import Measure, Task

_Value = TypeVar("_Value")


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
    model: ModelFactory
    """What is public of the model: its task, its layers and any pretrained weights."""

    @cached_property
    def answers(self) -> Floats:
        """The served logits, or log-probabilities, of the candidates."""
        return self.answers_to(self.candidates)

    def answers_to(self, records: Records) -> Floats:
        """Return the served logits, or log-probabilities, of any records."""
        return answers_to(self.query, records)

    @cached_property
    def signal(self) -> Floats:
        """The task's membership signal for the candidates: (records, columns)."""
        task = self.model.task
        if not task.has_classes:
            return self.measure(task.signal, self.candidates)
        # Other attacks read the logits of classes too, so they are asked for once.
        signal = task.signal(torch.tensor(self.answers), task.targets(self.candidates.targets()))
        return signal.reshape(len(signal), -1).double().numpy()

    def measure(self, measure: Measure, records: Records) -> Floats:
        """Apply a function to the served outputs and the targets, and return a row a record."""
        return measure_answers(self.model, measure, self.query, records)

    @property
    def device(self) -> str:
        """Where an attack's own models should run."""
        return self.query.device if isinstance(self.query, Undefended) else "cpu"


@dataclass(frozen=True, eq=False)
class Roster:
    """What an attacker knows of the clients: whom each may hold, and how they train."""

    candidates: Records
    """The candidates of all holders."""
    holders: Ints
    sizes: tuple[int, ...]
    """The records that each client would train on if all its candidates were in."""
    training: LocalTraining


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
    state: dict[Any, Any] = field(default_factory=dict)
    """The attack's own, kept from round to round for this holder in this federation."""
    known: dict[tuple[str, int], Floats] = field(default_factory=dict, repr=False)
    """Shared among attacks, so that each of the round's models is run once."""
    others: Records | None = field(default=None, repr=False)
    """See `acquaintances`."""
    common: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    """See `once`."""
    among: tuple[Records, Ints] | None = field(default=None, repr=False)
    """Where all holders share the global models: all their candidates, and these ones' places."""

    @property
    def acquaintances(self) -> Records:
        """All holders' candidates and the population, shuffled.

        Use these to learn what records are like. At a site the population is the non-members, so
        whatever is fitted to it alone would tell them apart with no leak.
        """
        return self.candidates if self.others is None else self.others

    def once(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Compute once what is the same for all holders in this round, for this observer."""
        if key not in self.common:
            self.common[key] = make()
        made: _Value = self.common[key]
        return made

    def logits(self, weights: Tensor) -> Floats:
        """Return the candidates' outputs under any weights. `signal` needs far less memory."""
        return self._once("logits", weights, self.network.logits)

    def signal(self, weights: Tensor) -> Floats:
        """Return the candidates' membership signal under any weights, as (records, columns)."""
        return self._once("signal", weights, partial(self.network.measure, self.task.signal))

    def losses(self, weights: Tensor) -> Floats:
        """Return each candidate's loss under any weights."""
        read = partial(self.network.measure, self.task.attack_losses)
        return self._once("losses", weights, read)[:, 0]

    @property
    def task(self) -> Task:
        return self.network.task

    def _once(
        self, name: str, weights: Tensor, read: Callable[[Tensor, Records], Floats]
    ) -> Floats:
        key, valid = (name, id(weights)), self.seen.layout.made_valid
        if self.among and (weights is self.seen.before or weights is self.seen.after):
            everybody, places = self.among
            return self.once(key, lambda: read(valid(weights), everybody))[places]
        if key in self.known:
            return self.known[key].copy()
        values = read(valid(weights), self.candidates)
        if self.seen.holds(weights):
            self.known[key] = values.copy()
        return values


@dataclass(frozen=True, eq=False, kw_only=True)
class RosterView(RoundView):
    """The view for the questions about records, in which it is no secret who takes part."""

    roster: Roster = field(repr=False)
    places: Ints = field(repr=False)
    """Where the candidates stand among the roster's."""
    senders: tuple[int, ...]
    """The clients that trained in this round."""
