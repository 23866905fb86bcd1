"""What a report shows of the participation game, beyond the findings."""

from collections.abc import Sequence

import numpy as np

from fedaudit.attacks.participation.discriminant import SIGNALS
from fedaudit.attacks.participation.losses import LossGap
from fedaudit.questions.participation.pairs import TargetPair
from fedaudit.questions.participation.sample import Played
from fedaudit.stats.rates import mean
from fedaudit.support.arrays import Floats
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Table


def game_table(pairs: Sequence[TargetPair], names: Sequence[str]) -> Table:
    return Table(
        id="participation-game",
        title="The participation game that was played",
        caption="A stand-in is as large as the target and is drawn like the other clients, so "
        "that the number of clients gives nothing away. Under removal, its place is empty.",
        columns=["Target", "Played", "Participant who asks"],
        rows=[[names[pair.target], pair.game, names[pair.attacker]] for pair in pairs],
    )


def loss_gap_table(games: Sequence[Played], names: Sequence[str]) -> Table:
    rows: list[list[str | int | float | Estimate | None]] = []
    for played in games:
        if isinstance(played.attack, LossGap):
            present, absent = np.split(np.array([own[SIGNALS][0] for own in played.judged]), 2)
            means = map(_finite_mean, (present, absent, present - absent))
            rows.append([names[played.pair.target], *means])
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
