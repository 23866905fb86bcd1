"""What a report shows of the participation game, beyond the findings."""

from collections.abc import Sequence

import numpy as np

from fedaudit.arrays import Floats
from fedaudit.attacks.participation.loss_gap import LossGap
from fedaudit.audit.participation.sample import Played
from fedaudit.audit.participation.seats import Seat
from fedaudit.exhibits import Table
from fedaudit.stats.estimate import Estimate
from fedaudit.stats.rates import mean


def game_table(seats: Sequence[Seat], names: Sequence[str]) -> Table:
    return Table(
        id="participation-game",
        title="The participation game that was played",
        caption="A stand-in is as large as the target and is drawn like the other clients, so "
        "that the number of clients gives nothing away. Under removal, its place is empty.",
        columns=["Target", "Played", "Participant who asks"],
        rows=[[names[seat.target], seat.game, names[seat.attacker]] for seat in seats],
    )


def loss_gap_table(games: Sequence[Played], names: Sequence[str]) -> Table:
    rows: list[list[str | int | float | Estimate | None]] = []
    for played in games:
        if isinstance(played.attack, LossGap):
            present, absent = np.split(played.signals[:, 0], 2)
            means = map(_finite_mean, (present, absent, present - absent))
            rows.append([names[played.seat.target], *means])
    return Table(
        id="loss-gap",
        title="The loss gap, with the target and without it",
        caption="The mean of 100 (shadow loss − test loss) / shadow loss. A large gap says only "
        "that the target's records are unusual. What tells of taking part is the difference.",
        columns=["Target", "With the target", "Without it", "Difference"],
        rows=rows,
    )


def _finite_mean(values: Floats) -> Estimate | None:
    finite = values[np.isfinite(values)]
    return mean(finite) if len(finite) else None
