"""A site's own Opacus loop, run again under watch from each model that the site received."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedaudit.data.naming import listing
from fedaudit.federation.records import Records
from fedaudit.federation.training import ClientFit
from fedaudit.jobs.job import Effort, Job, Output
from fedaudit.privacy.opacus_rehearsal import WatchedLoop
from fedaudit.sources.recipe import Recipe
from fedaudit.sources.recorded.noise_checks import DEVIATIONS, NoiseHistory
from fedaudit.sources.recorded.rounds import SiteRounds
from fedaudit.support.seeding import derive_seed

_SLACK = 0.1
_WIDEST_MARGIN = 0.8
_USE_A_LEDGER = "Train inside fedaudit.opacus_round, and give its ledger as site.ledger"


@dataclass(frozen=True, eq=False)
class WatchedRounds(Job):
    """Gives what `WatchedLoop` saw, and for each round the recorded noise's `share` of the loop's.

    Two draws of the loop differ by their noise alone. Seen from the recorded update, what their
    differences have in common is that update's own noise.
    """

    recipe: Recipe
    source: SiteRounds
    seed: int

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        network, source = self.recipe.network(self.seed, device), self.source
        records = Records.of(self.recipe.dataset, self.recipe.dataset.train)
        loop, history, training = WatchedLoop(), NoiseHistory(), self.recipe.setup.training()
        states: list[dict[str, Any]] = [{}, {}]
        shared, numbers, shares = source.model.shared_places(), [], []
        for played in source.recording.rounds(source.model.pack, source.site):
            if loop.breaches or not played.senders:
                continue
            start, number = (
                played.before[0].to(device),
                played.number - source.recording.initial.round,
            )
            fits = [
                ClientFit(draw, start, records, seed, number, state)
                for draw, state in enumerate(states)
                for seed in [derive_seed(self.seed, "watched", number, draw)]
            ]
            one, other = (loop.train(network, training, fits).cpu() - played.sent[0])[:, shared]
            numbers.append(played.number)
            shares.append(float(2 * one @ other / (one - other).square().sum()))
            history.add(one + other)
        found = {"numbers": numbers, "shares": shares, "repeats": history.repeats}
        found["weights"] = len(network.initial[shared])
        return loop.arrays() | {name: np.array(value) for name, value in found.items()}

    def effort(self) -> Effort:
        return Effort(self.recipe, federations=2.0)


def disagreements(seen: Output) -> Iterator[str]:
    """Yield each way in which the recorded updates do not bear out the watched loop."""
    shares, error = seen["shares"], 2 / math.sqrt(seen["weights"])
    if (margin := _SLACK + DEVIATIONS * error) > _WIDEST_MARGIN:
        yield f"the model is too small for its updates to show their noise. {_USE_A_LEDGER}"
        return
    is_unlike = ~(np.abs(shares - 1) <= margin)
    if abs(shares.mean() - 1) > _SLACK + DEVIATIONS * error / math.sqrt(len(shares)):
        is_unlike |= not is_unlike.any()
    if is_unlike.any():
        rounds = listing([f"round {number}" for number in seen["numbers"][is_unlike]], 5)
        yield (
            f"the updates of {rounds} do not hold the noise that federation.train adds. Name the "
            "function that really trained"
        )
    if seen["repeats"]:
        yield f"the same noise is in the updates of two rounds. {_USE_A_LEDGER}"
