"""A gain: how much more often a guess is right for members than for the other candidates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedaudit.jobs.job import Output
from fedaudit.sources.positions import AttackAssignment
from fedaudit.stats.rates import difference, proportion
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.estimate import Estimate


@dataclass(frozen=True, eq=False)
class Guesses:
    """An attack's guesses, with a row for each target and a column for each candidate."""

    is_right: Bools
    members: Bools
    judged: Bools
    units: Ints
    """Each candidate's unit. Its guesses count as one sample, however many targets there are."""

    def share(self, among: Bools, confidence: float = 0.95) -> Estimate:
        """Estimate the share that is right among some of the judged."""
        kept = self.judged & among
        units = np.broadcast_to(self.units, kept.shape)[kept]
        return (
            proportion(self.is_right[kept], units, confidence)
            if kept.any()
            else Estimate(None, None, None)
        )

    def gain(self, confidence: float = 0.95) -> Estimate:
        """Estimate the share that is right among members, less that among non-members."""
        return difference(*(self.share(side, confidence) for side in (self.members, ~self.members)))

    def count(self, among: Bools) -> int:
        """Return the number of units among some of the judged."""
        return len(np.unique(self.units[(self.judged & among).any(axis=0)]))


def gathered(
    assignment: AttackAssignment, outputs: Sequence[Output], name: str, holders: Ints, width: int
) -> Floats:
    """Return a signal as (federations, candidates, width), each from the nearest place that has it.

    It is NaN where no place has.
    """
    found = np.full((len(outputs), len(holders), width), np.nan)
    for signal, output in zip(found, outputs, strict=True):
        for index, position in enumerate(assignment.positions):
            if (key := assignment.prefix(index) + name) in output:
                at = position.select(holders)
                own = output[key].reshape(len(at), width)
                is_better = np.isnan(signal[at, 0]) | (holders[at] == position.node)
                signal[at[is_better]] = own[is_better]
    return found
