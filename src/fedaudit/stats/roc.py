"""The corners of a ROC curve: the counts at every threshold that splits no tie."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedaudit.support.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Roc:
    """A ROC curve, whose corner k accepts the k highest distinct scores."""

    levels: Floats
    """The distinct scores, from the highest down."""
    true_positives: Ints
    false_positives: Ints

    @classmethod
    def of(cls, scores: Floats, members: Bools) -> Self:
        order = np.argsort(scores)[::-1]
        ranked = scores[order]
        accepted = np.flatnonzero(np.concatenate(([True], ranked[1:] != ranked[:-1], [True])))
        true_positives = np.concatenate(([0], np.cumsum(members[order])))[accepted]
        return cls(ranked[accepted[:-1]], true_positives, accepted - true_positives)

    @property
    def members(self) -> int:
        return int(self.true_positives[-1])

    @property
    def non_members(self) -> int:
        return int(self.false_positives[-1])

    def threshold(self, corner: int) -> float:
        """Return a t for which `score >= t` gives this corner, midway between two scores."""
        if corner == 0:
            return np.inf
        if corner == len(self.levels):
            return -np.inf
        accepted, refused = float(self.levels[corner - 1]), float(self.levels[corner])
        midway = accepted / 2 + refused / 2
        return midway if midway > refused else accepted

    def tpr_before(self, rank: float) -> float:
        """Return the share of members that outscore the non-member of this rank, from 1 up."""
        corner = max(int(np.searchsorted(self.false_positives, rank)) - 1, 0)
        return int(self.true_positives[corner]) / self.members

    def tpr_drawing_lots(self, rank: float) -> float:
        """Return `tpr_before` for an attacker who draws lots among the records tied there."""
        if rank > self.non_members:
            return 1.0
        corner = int(np.searchsorted(self.false_positives, rank))
        edge = slice(corner - 1, corner + 1)
        found = np.interp(rank, self.false_positives[edge], self.true_positives[edge])
        return float(found) / self.members
