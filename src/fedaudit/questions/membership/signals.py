"""How the signals of many attacks and vantages share the output of one job."""

from collections.abc import Sequence

import numpy as np

from fedaudit.attacks.membership.attack import MembershipAttack, QueryAttack, Signals
from fedaudit.support.arrays import Array


def prefix(attack: MembershipAttack, vantage: int) -> str:
    return f"{attack.signal_set if isinstance(attack, QueryAttack) else attack.name}/{vantage}/"


def stacked(outputs: Sequence[Signals], start: str) -> dict[str, Array]:
    """The signals under one prefix, a row for each federation; NaN where one lacks a signal."""
    own = [
        {name.removeprefix(start): output[name] for name in output if name.startswith(start)}
        for output in outputs
    ]
    shapes = {name: array.shape for signals in own for name, array in signals.items()}
    return {
        name: np.stack([s[name] if name in s else np.full(shape, np.nan) for s in own])
        for name, shape in shapes.items()
    }
