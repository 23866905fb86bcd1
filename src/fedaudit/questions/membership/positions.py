"""The places from which an observer can attack, and whose candidates it is judged on there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedaudit.attacks.membership.attack import MembershipAttack, RoundAttack
from fedaudit.attacks.membership.views import Situation
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.topology import Topology
from fedaudit.support.arrays import Ints


@dataclass(frozen=True)
class AttackerPosition:
    node: int | None
    """The participant who attacks, or whose model the outsider asks. None is the server's place."""
    holders: tuple[int, ...]

    def positions(self, holders: Ints) -> Ints:
        """Which of the candidates with these holders it is judged on."""
        return np.flatnonzero(np.isin(holders, self.holders))


@dataclass(frozen=True)
class AttackAssignment:
    """An attack, and every place from which its observer runs it."""

    attack: MembershipAttack
    observer: Observer
    vantages: tuple[AttackerPosition, ...]


def watches(
    attacks: Sequence[MembershipAttack], situation: Situation, topology: Topology, holders: Ints
) -> tuple[AttackAssignment, ...]:
    """Those attacks that somebody can run against some of the candidates with these holders."""
    sizes = np.bincount(holders, minlength=topology.size)
    found = []
    for attack in attacks:
        if (observer := attack.observer_in(situation)) is None:
            continue
        vantages = _vantages(observer, situation, topology, sizes)
        if isinstance(attack, RoundAttack) and attack.needs_holders_model:
            vantages = [_in_sight(vantage, observer, topology) for vantage in vantages]
        if judged := tuple(vantage for vantage in vantages if vantage.holders):
            found.append(AttackAssignment(attack, observer, judged))
    return tuple(found)


def serving_nodes(topology: Topology, is_defended: bool) -> list[int | None]:
    """A node for each model that is served. A defence makes even equal weights answer apart."""
    if topology.has_server or (len(topology.circles) == 1 and not is_defended):
        return [None]
    return list(range(topology.size))


def _vantages(
    observer: Observer, situation: Situation, topology: Topology, sizes: Ints
) -> list[AttackerPosition]:
    everybody = tuple(map(int, np.flatnonzero(sizes)))
    is_shared = len(topology.circles) == 1
    if observer == "server":
        return [AttackerPosition(None, everybody)]
    if observer == "outsider":
        # Where all serve the same weights, a holder's own answers stand for the others'.
        return [
            AttackerPosition(
                node, tuple(h for h in everybody if not is_shared or node in (None, h))
            )
            for node in serving_nodes(topology, bool(situation.defenses))
        ]
    if not is_shared:
        nodes = range(topology.size)
        return [AttackerPosition(node, tuple(h for h in everybody if h != node)) for node in nodes]
    # All receive the same models, and the largest can take the most out of them.
    largest, *others = map(int, np.argsort(-sizes, kind="stable"))
    rest = tuple(holder for holder in everybody if holder != largest)
    return [
        AttackerPosition(largest, rest),
        *(AttackerPosition(second, (largest,)) for second in others[:1]),
    ]


def _in_sight(
    vantage: AttackerPosition, observer: Observer, topology: Topology
) -> AttackerPosition:
    if observer == "server":
        return vantage
    seen = () if topology.has_server or vantage.node is None else topology.circle(vantage.node)
    return replace(vantage, holders=tuple(h for h in vantage.holders if h in seen))
