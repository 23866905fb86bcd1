"""The places from which an observer can attack, and whose candidates it is judged on there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedaudit.attacks.attack import Attack
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.view import FederationProtocol
from fedaudit.support.arrays import Ints

Holders = tuple[int, ...]
_FEW_CLIENTS = 6
"""Up to this many, every client is attacked from every place."""


@dataclass(frozen=True)
class AttackerPosition:
    node: int | None
    """The participant who attacks, or whose model the outsider asks. None is the server's place."""
    holders: tuple[int, ...]

    def select(self, holders: Ints) -> Ints:
        """Return which candidates, given their holders, are judged from this position."""
        return np.flatnonzero(np.isin(holders, self.holders))


@dataclass(frozen=True)
class AttackAssignment:
    """An attack, and every place from which its observer runs it."""

    attack: Attack
    observer: Observer
    positions: tuple[AttackerPosition, ...]

    def prefix(self, position: int) -> str:
        """Return the prefix of the attack's signals in a job's output."""
        return f"{self.attack.signal_set}/{position}/"


def assign(
    attacks: Sequence[Attack], protocol: FederationProtocol, holders: Ints
) -> tuple[AttackAssignment, ...]:
    """Return the attacks that somebody can run on candidates with these holders, and from where."""
    sizes = np.bincount(holders, minlength=protocol.clients)
    found = []
    for attack in attacks:
        if (observer := attack.observer_in(protocol)) is None:
            continue
        positions = _positions(observer, protocol, sizes)
        if attack.needs == "updates":
            positions = [_on_senders(position, observer, protocol) for position in positions]
        if judged := tuple(position for position in positions if position.holders):
            found.append(AttackAssignment(attack, observer, judged))
    return tuple(found)


def _positions(
    observer: Observer, protocol: FederationProtocol, sizes: Ints
) -> list[AttackerPosition]:
    everybody = tuple(map(int, np.flatnonzero(sizes)))
    is_shared = len(protocol.topology.aggregation_groups) == 1
    colluders = min(protocol.settings.colluders, protocol.clients - 1) if protocol.has_server else 0
    if observer == "server" and not (colluders and protocol.shows_sums_only):
        return [AttackerPosition(None, everybody)]
    if observer == "outsider":
        return [
            AttackerPosition(node, _served_by(node, protocol, everybody))
            for node in protocol.serving_nodes
        ]
    if not is_shared:
        return [
            AttackerPosition(node, tuple(h for h in _near(node, protocol, everybody) if h != node))
            for node in range(protocol.clients)
        ]
    # All receive the same models, and the largest can take the most out of them. Each of those is
    # attacked in turn by the largest of the others.
    by_size = list(map(int, np.argsort(-sizes, kind="stable")))
    largest = by_size[: max(colluders, 1)]
    attacked = [tuple(holder for holder in everybody if holder not in largest)]
    attacked += [(client,) for client in largest if protocol.clients > 1 and client in everybody]
    return [
        AttackerPosition(
            None if observer == "server" else next(c for c in by_size if c not in own), own
        )
        for own in attacked
    ]


def _served_by(node: int | None, protocol: FederationProtocol, holders: Holders) -> Holders:
    if node is None:
        return holders
    # Where all serve the same weights, a holder's own answers stand for the others'.
    if len(protocol.topology.aggregation_groups) == 1:
        return tuple(holder for holder in holders if holder == node)
    return _near(node, protocol, holders)


def _near(node: int, protocol: FederationProtocol, holders: Holders) -> Holders:
    """Return a node's neighbours. Whoever is further off learns less of a holder than they do."""
    if protocol.clients <= _FEW_CLIENTS:
        return holders
    return tuple(holder for holder in holders if protocol.topology.distance(node, holder) <= 1)


def _on_senders(
    position: AttackerPosition, observer: Observer, protocol: FederationProtocol
) -> AttackerPosition:
    shown = set(protocol.updates_shown(observer, position.node))
    return replace(position, holders=tuple(h for h in position.holders if h in shown))
