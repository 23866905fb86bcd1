"""Letting the attacks follow a federation's rounds, and query the models that it serves."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedaudit.attacks.attack import AttackRun, QueryAttack, RoundAttack, place_of
from fedaudit.attacks.views import QueryView, Roster, RosterView
from fedaudit.federation.defense import Query
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.unstepping import Unstepper
from fedaudit.federation.view import FederationProtocol, RoundViews
from fedaudit.models.factory import ModelFactory
from fedaudit.sources.positions import AttackAssignment, AttackerPosition
from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import stream


@dataclass(frozen=True, eq=False)
class AttackerKnowledge:
    """What the attacker knows before it sees any model."""

    protocol: FederationProtocol
    roster: Roster
    population: Records

    @property
    def candidates(self) -> Records:
        return self.roster.candidates

    @property
    def holders(self) -> Ints:
        return self.roster.holders

    @cached_property
    def acquaintances(self) -> Records:
        """The candidates and the population, each record once, in an order that tells nothing."""
        everybody = Records.joined([self.candidates, self.population])
        distinct = np.unique(everybody.rows, return_index=True)[1]
        return everybody.take(stream(0, "acquaintances").permutation(distinct))


class RoundObserver:
    """Lets attacks follow a federation. Call `observe` with each round, and then `signals`."""

    def __init__(
        self, network: Network, known: AttackerKnowledge, assignments: Sequence[AttackAssignment]
    ) -> None:
        self._network, self._known = network, known
        self._unstepper = Unstepper(known.protocol.settings, network.layout.parameters)
        self._runs = [
            (assignment, index, {own: AttackRun(attack) for own in self._viewed(attack, position)})
            for assignment in assignments
            if isinstance(attack := assignment.attack, RoundAttack)
            for index, position in enumerate(assignment.positions)
        ]
        self._places = {
            holders: np.flatnonzero(np.isin(known.holders, holders))
            for holders in {holders for _, _, runs in self._runs for holders in runs}
        }
        self._candidates = {own: known.candidates.take(at) for own, at in self._places.items()}

    def _viewed(self, attack: RoundAttack, position: AttackerPosition) -> list[tuple[int, ...]]:
        """Return the holders of each view."""
        if attack.reads_holder(self._known.protocol):
            return [(holder,) for holder in position.holders]
        return [position.holders]

    def observe(self, round_: Round) -> None:
        if not self._runs:
            return
        known, network = self._known, self._network
        views = RoundViews(round_, known.protocol, network.layout, self._unstepper.of(round_))
        measured: dict[tuple[int, ...], dict[tuple[str, int], Floats]] = defaultdict(dict)
        common: dict[int, dict[Hashable, Any]] = defaultdict(dict)
        for assignment, index, runs in self._runs:
            position = assignment.positions[index]
            seen = views.shown_to(assignment.observer, position.node, position.holders)
            for holders, run in runs.items():
                given = self._candidates[holders], known.population, known.protocol, network
                kept = run.state, measured[holders], known.acquaintances, common[id(seen.before)]
                places = self._places[holders]
                among = (known.candidates, places) if len(round_.after) == 1 else None
                view = RosterView(
                    seen,
                    holders[0],
                    *given,
                    *kept,
                    among,
                    roster=known.roster,
                    places=places,
                    senders=round_.senders,
                )
                run.observe(view)

    def signals(self) -> dict[str, Array]:
        """Return the signals, each with a row for each candidate of its position, in order."""
        signals: dict[str, Array] = {}
        for assignment, index, runs in self._runs:
            judged = assignment.positions[index].select(self._known.holders)
            for holders, run in runs.items():
                rows = np.searchsorted(judged, self._places[holders])
                for name, values in run.signals().items():
                    if values.shape[:1] != rows.shape:
                        raise InputError.at(
                            place_of(assignment.attack),
                            f"its signal {name} has shape {values.shape}, not ({len(rows)}, ...)",
                            "Make `observe` give one number for each candidate",
                        )
                    if (key := assignment.prefix(index) + name) not in signals:
                        signals[key] = np.full((len(judged), *values.shape[1:]), np.nan)
                    signals[key][rows] = values
        return signals


def query_signals(
    served: Callable[[int | None], Query],
    model: ModelFactory,
    known: AttackerKnowledge,
    assignments: Sequence[AttackAssignment],
) -> dict[str, Array]:
    """Return the query attacks' signals. `served` gives the model that a node answers with."""
    views: dict[AttackerPosition, QueryView] = {}
    observed: dict[str, dict[str, Array]] = {}
    for assignment in assignments:
        assert isinstance(assignment.attack, QueryAttack)
        for index, position in enumerate(assignment.positions):
            if (prefix := assignment.prefix(index)) in observed:
                continue
            if position not in views:
                own, rng = known.candidates.take(position.select(known.holders)), stream(0, prefix)
                views[position] = QueryView(
                    served(position.node),
                    own,
                    known.population,
                    known.protocol,
                    rng,
                    known.candidates,
                    model,
                )
            view = views[position]
            # An attack's draws must not depend on which attacks ran before it.
            view.rng.bit_generator.state = stream(0, prefix).bit_generator.state
            signals = assignment.attack.observe(view)
            observed[prefix] = {prefix + name: np.asarray(signals[name]) for name in signals}
    return {name: array for signals in observed.values() for name, array in signals.items()}
