"""Showing each round to the attacks, simulated or recorded, and averaging what they observe."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from fedaudit.attacks.membership.attack import RoundAttack
from fedaudit.attacks.membership.views import ObservedRound, RoundView
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.federation.round import Round
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.unstepping import Unstepper
from fedaudit.questions.membership.positions import AttackAssignment
from fedaudit.questions.membership.signals import prefix
from fedaudit.support.arrays import Array, Floats, Ints
from fedaudit.support.errors import InputError


class Watcher:
    """Call `observe` with each round in turn, and then `signals`. It keeps no round."""

    def __init__(
        self,
        network: Network,
        candidates: Records,
        holders: Ints,
        watches: Sequence[AttackAssignment],
        settings: FederationSettings,
    ) -> None:
        self._network = network
        self._watches = watches
        self._rounds = settings.rounds
        self._unstep = Unstepper(settings, network.layout.parameters)
        self._holders = holders
        self._positions = {int(h): np.flatnonzero(holders == h) for h in np.unique(holders)}
        self._candidates = {h: candidates.take(at) for h, at in self._positions.items()}
        self._totals: dict[str, Floats] = {}
        """For each signal, its sums and its counts."""
        self._judged: dict[str, Ints] = {}

    def observe(self, round_: Round) -> None:
        aggregate = None
        if self._watches and self._unstep.is_needed and round_.topology.has_server:
            aggregate = self._unstep(round_.number, round_.before[0], round_.after[0])
        sight = _Sight(round_, self._rounds, self._network, aggregate)
        for watch in self._watches:
            assert isinstance(watch.attack, RoundAttack)
            for index, vantage in enumerate(watch.vantages):
                seen, start = sight.of(watch.observer, vantage.node), prefix(watch.attack, index)
                for holder in vantage.holders:
                    candidates = self._candidates[holder]
                    logits = partial(sight.logits, holder, candidates)
                    signals = watch.attack.observe(RoundView(seen, holder, candidates, logits))
                    for name, values in signals.items():
                        if start + name not in self._judged:
                            self._judged[start + name] = vantage.positions(self._holders)
                        self._add(start + name, self._positions[holder], np.asarray(values))

    def signals(self) -> dict[str, Array]:
        return {
            name: np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)[self._judged[name]]
            for name, (sums, counts) in self._totals.items()
        }

    def _add(self, name: str, positions: Ints, values: Array) -> None:
        if values.shape != positions.shape:
            raise InputError.at(
                "membership.extra_attacks",
                f"the signal {name} has shape {values.shape}, for {len(positions)} candidates",
                "Make `observe` give one number for each candidate",
            )
        if name not in self._totals:
            self._totals[name] = np.zeros((2, len(self._holders)))
        known = np.isfinite(values)
        self._totals[name][0, positions] += np.where(known, values, 0.0)
        self._totals[name][1, positions] += known


class _Sight:
    """Who sees what of one round. A model that several attacks look at is run once."""

    def __init__(
        self, round_: Round, rounds: int, network: Network, aggregate: Tensor | None
    ) -> None:
        self._aggregate = aggregate
        self._round, self._rounds, self._network = round_, rounds, network
        self._seen: dict[tuple[Observer, int | None], ObservedRound] = {}
        self._models: dict[tuple[str, int], Tensor] = {}
        self._shared: set[int] = set()
        self._logits: dict[tuple[int, int], Floats] = {}

    def of(self, observer: Observer, node: int | None) -> ObservedRound:
        if (observer, node) not in self._seen:
            self._seen[observer, node] = self._look(observer, node)
        return self._seen[observer, node]

    def logits(self, holder: int, candidates: Records, weights: Tensor) -> Floats:
        key = (id(weights), holder)
        if key in self._logits:
            return self._logits[key].copy()
        logits = self._network.logits(self._network.layout.made_valid(weights), candidates)
        if id(weights) in self._shared:
            self._logits[key] = logits.copy()
        return logits

    def _look(self, observer: Observer, node: int | None) -> ObservedRound:
        round_, topology = self._round, self._round.topology
        if observer == "server":
            visible = set(round_.senders)
        else:
            visible = set() if node is None else {node}
            if node is not None and not topology.has_server:
                visible.update(topology.circle(node))
        rows = {client: row for row, client in enumerate(round_.senders) if client in visible}
        counts = {client: round_.counts[row] for client, row in rows.items()}
        own = 0 if node is None else topology.model_of[node]
        return ObservedRound(
            number=round_.number,
            rounds=self._rounds,
            topology=topology,
            node=node,
            before=self._model("before", own),
            after=self._model("after", own),
            sent={client: self._model("sent", row) for client, row in rows.items()},
            counts=counts,
            total_count=round_.total_count if topology.has_server else sum(counts.values()),
            parameters=self._network.layout.parameters,
            aggregate=self._aggregate,
            clip_norm=round_.notes.get("clip_norm"),
            weight=round_.notes.get("weight"),
        )

    def _model(self, kind: str, row: int) -> Tensor:
        # A copy, since a row's storage would lead to the rows of the others.
        if (kind, row) not in self._models:
            self._models[kind, row] = getattr(self._round, kind)[row].clone()
            self._shared.add(id(self._models[kind, row]))
        return self._models[kind, row]
