"""How well scores rank members above non-members: AUC, TPR at a low FPR, and the ROC curve."""

import math
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from scipy.special import bdtr, bdtrc

from fedaudit.stats.delong import PartSummary, summaries
from fedaudit.stats.inputs import as_group_codes, scores_and_members
from fedaudit.stats.intervals import rate_interval, tail_of, unit_interval
from fedaudit.stats.roc import Roc
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate

# Keeps 0.01 * 300, say, from falling on the wrong side of a whole number.
_ROUNDING = 1e-9


class Ranking:
    """Scores and their truth. A higher score says "member"; infinities are fine.

    The independent unit is the group if there are groups, else the record. A group may hold both
    members and non-members, as when one record is judged under several models. No interval is
    narrower than if each group were a single record. `member_units` and `non_member_units` count
    the units that hold at least one member, or one non-member.

    Raises InputError for a NaN, unequal lengths, or a missing side.
    """

    def __init__(self, scores: object, members: object, groups: object = None) -> None:
        numbers, flags = scores_and_members(scores, members)
        codes = as_group_codes(groups, len(numbers))
        self._hold(numbers, flags, summaries(numbers, flags, codes, np.zeros_like(flags, int))[0])

    @classmethod
    def of_parts(
        cls, scores: Floats, members: Bools, groups: Ints | None, parts: Ints
    ) -> dict[int, Self]:
        """Rank each part on its own, far faster than one by one. No score may be NaN.

        Groups and parts are numbered from 0. A part that lacks one of the sides is left out.
        """
        if not len(parts):
            return {}
        order = np.argsort(parts, kind="stable")
        scores, members, parts = scores[order], members[order], parts[order]
        groups = None if groups is None else groups[order]
        starts, rankings = np.append(0, np.cumsum(np.bincount(parts))).tolist(), {}
        for part, summary in summaries(scores, members, groups, parts).items():
            own, rankings[part] = slice(starts[part], starts[part + 1]), cls.__new__(cls)
            rankings[part]._hold(scores[own], members[own], summary)
        return rankings

    def _hold(self, scores: Floats, members: Bools, summary: PartSummary) -> None:
        self._scores, self._members, self._summary = scores, members, summary
        self.member_units, self.non_member_units = summary.member_units, summary.non_member_units
        self._effective = summary.effective_members, summary.effective_non_members
        self._aucs: dict[float, Estimate] = {}

    @cached_property
    def _roc(self) -> Roc:
        return Roc.of(self._scores, self._members)

    def auc(self, confidence: float = 0.95) -> Estimate:
        """Return the chance that a member outscores a non-member, with a tie counting half.

        The interval takes DeLong's variance and allows for one more unit, unseen, on the smaller
        side. So it stays open at an AUC of 0 or 1 and for equal scores, and nears DeLong's as the
        sample grows. A value under 0.5 is returned as it is.
        """
        if confidence not in self._aucs:
            value, variance = self._summary.auc, self._summary.variance
            bounds = unit_interval(value, variance, min(self._effective), tail_of(confidence))
            self._aucs[confidence] = Estimate(value, *bounds)
        return self._aucs[confidence]

    def tpr_at(self, fpr: float, confidence: float = 0.95) -> Estimate:
        """Return the highest true positive rate at a false positive rate of at most `fpr`.

        The interval allows both for the draw of members and for that of the non-members which
        placed the threshold. The value splits no tie. The bounds let the attacker draw lots: the
        upper one within a tie, and the lower one to drop guesses, where the non-members are too
        few to vouch for any threshold. With fewer than 1 / fpr of their units there is no estimate.
        """
        if not 0 < fpr < 1:
            raise InputError.at("fpr", f"it is {fpr}", "Give a rate between 0 and 1")
        tail = tail_of(confidence)
        needs = math.ceil(1 / fpr - _ROUNDING)
        if self.non_member_units < needs:
            return Estimate(None, None, None, needs)
        roc = self._roc
        value = roc.tpr_before(math.floor(fpr * roc.non_members + _ROUNDING) + 1)

        units = max(1, math.floor(self._effective[1] + _ROUNDING))
        first, last = _ranks_around_quantile(units, fpr, tail)
        strictest = roc.tpr_before(max(first, 1) * roc.non_members / units)
        if first == 0:
            # Even the top non-member may let too many pass, so keep only a share of the guesses.
            strictest *= fpr / rate_interval(0, units, tail)[1]
        loosest = roc.tpr_drawing_lots(last * roc.non_members / units)

        # The two sources of error are independent, so their margins add in quadrature.
        below = max(t - rate_interval(t, self._effective[0], tail)[0] for t in (value, strictest))
        above = max(rate_interval(t, self._effective[0], tail)[1] - t for t in (value, loosest))
        low = value - math.hypot(below, value - strictest)
        high = value + math.hypot(above, loosest - value)
        return Estimate(value, max(low, 0.0), min(high, 1.0))

    def curve(self, points: int = 64) -> tuple[Floats, Floats]:
        """Return at most `points` corners (FPR, TPR) of the ROC curve, evenly spread in log FPR.

        The last is (1, 1). A corner at FPR 0 is left out, as a log axis cannot show it; a TPR may
        be 0.
        """
        roc = self._roc
        allowed = np.geomspace(roc.non_members, 1, points) + _ROUNDING
        corners = np.unique(np.searchsorted(roc.false_positives, allowed, side="right") - 1)
        first_visible = np.searchsorted(roc.false_positives, 1)
        corners = np.unique(np.maximum(corners, first_visible))
        fpr = np.divide(roc.false_positives[corners], roc.non_members)
        return fpr, np.divide(roc.true_positives[corners], roc.members)


@lru_cache(maxsize=1024)
def _ranks_around_quantile(units: int, fpr: float, tail: float) -> tuple[int, int]:
    """Return the ranks of two non-members that enclose the true threshold.

    Each of them misses with a chance of at most `tail`.

    The number of non-members above that threshold is binomial. Rank 0 lies above every score, and
    rank `units + 1` below.
    """
    # By Bernstein's inequality the count goes no further than this.
    surprise = -math.log(tail)
    reach = units * fpr + math.sqrt(2 * units * fpr * surprise) + surprise
    counts = np.arange(min(units, math.ceil(reach)) + 1)
    fewest = np.count_nonzero(bdtr(counts, units, fpr) <= tail)
    most = np.count_nonzero(bdtrc(counts, units, fpr) > tail)
    return int(fewest), int(most) + 1
