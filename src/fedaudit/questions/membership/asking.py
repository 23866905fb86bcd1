"""Letting the outsider's attacks ask a served model."""

from collections.abc import Callable, Sequence

import numpy as np

from fedaudit.attacks.membership.attack import QueryAttack
from fedaudit.attacks.membership.views import OutsiderView, Situation
from fedaudit.federation.defense import Query
from fedaudit.federation.records import Records
from fedaudit.questions.membership.positions import AttackAssignment, AttackerPosition
from fedaudit.questions.membership.signals import prefix
from fedaudit.support.arrays import Array, Ints
from fedaudit.support.seeding import stream


def ask(
    served: Callable[[int | None], Query],
    candidates: Records,
    holders: Ints,
    population: Records,
    watches: Sequence[AttackAssignment],
    situation: Situation,
) -> dict[str, Array]:
    """Every attack's signals. `served` gives the model that a node answers with."""
    views: dict[AttackerPosition, OutsiderView] = {}
    observed: dict[str, dict[str, Array]] = {}
    for watch in watches:
        assert isinstance(watch.attack, QueryAttack)
        for index, vantage in enumerate(watch.vantages):
            if (start := prefix(watch.attack, index)) in observed:
                continue
            if vantage not in views:
                own = candidates.take(vantage.positions(holders))
                query, rng = served(vantage.node), np.random.default_rng(0)
                views[vantage] = OutsiderView(query, own, population, situation, rng, candidates)
            view = views[vantage]
            # An attack's draws must not depend on which attacks ran before it.
            view.rng.bit_generator.state = stream(0, start).bit_generator.state
            signals = watch.attack.observe(view)
            observed[start] = {start + name: np.asarray(signals[name]) for name in signals}
    return {name: array for signals in observed.values() for name, array in signals.items()}
