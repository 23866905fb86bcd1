"""Letting the attacks follow a federation's rounds, and query the models that it serves."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.attacks.attack import AttackRun, QueryAttack, RoundAttack, place_of
from fedaudit.attacks.views import QueryView, RoundView
from fedaudit.federation.defense import Query
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.unstepping import Unstepper
from fedaudit.federation.view import FederationProtocol, RoundViews
from fedaudit.models.factory import ModelFactory
from fedaudit.questions.membership.positions import AttackAssignment, AttackerPosition
from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import stream


@dataclass(frozen=True, eq=False)
class AttackerKnowledge:
    """What the attacker knows before it sees any model."""

    protocol: FederationProtocol
    candidates: Records
    holders: Ints
    population: Records


class RoundObserver:
    """Call `observe` with each round in turn, and then `signals`. It keeps no round."""

    def __init__(
        self, network: Network, known: AttackerKnowledge, assignments: Sequence[AttackAssignment]
    ) -> None:
        self._network, self._known = network, known
        self._unstepper = Unstepper(known.protocol.settings, network.layout.parameters)
        self._places = {h: np.flatnonzero(known.holders == h) for h in np.unique(known.holders)}
        self._candidates = {h: known.candidates.take(at) for h, at in self._places.items()}
        self._runs = [
            (assignment, index, {holder: AttackRun(attack) for holder in position.holders})
            for assignment in assignments
            if isinstance(attack := assignment.attack, RoundAttack)
            for index, position in enumerate(assignment.positions)
        ]

    def observe(self, round_: Round) -> None:
        if not self._runs:
            return
        known, network = self._known, self._network
        views = RoundViews(round_, known.protocol, network.layout, self._unstepper.of(round_))
        measured: dict[int, dict[tuple[str, int], Floats]] = defaultdict(dict)
        for assignment, index, runs in self._runs:
            seen = views.shown_to(assignment.observer, assignment.positions[index].node)
            for holder, run in runs.items():
                given = self._candidates[holder], known.population, known.protocol, network
                run.observe(RoundView(seen, holder, *given, run.state, measured[holder]))

    def signals(self) -> dict[str, Array]:
        """Each has a row for each candidate of its position, in the candidates' order."""
        signals: dict[str, Array] = {}
        for assignment, index, runs in self._runs:
            judged = assignment.positions[index].select(self._known.holders)
            for holder, run in runs.items():
                rows = np.searchsorted(judged, self._places[holder])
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
    """The signals of the query attacks. `served` gives the model that a node answers with."""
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
