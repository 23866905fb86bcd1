"""How well scores rank members above non-members: AUC, TPR at a low FPR, and the ROC curve."""

import math
from functools import cached_property, lru_cache

import numpy as np
from scipy.special import bdtr, bdtrc

from fedaudit.stats.inputs import as_group_codes, scores_and_members
from fedaudit.stats.intervals import effective_count, rate_interval, tail_of, unit_interval
from fedaudit.stats.roc import Roc
from fedaudit.support.arrays import Floats
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate

# Keeps 0.01 * 300, say, from falling on the wrong side of a whole number.
_ROUNDING = 1e-9


class Ranking:
    """Scores and their truth, sorted once. A higher score says "member"; infinities are fine.

    The independent unit is the group if there are groups, else the record. A group may hold both
    members and non-members, as when one record is judged under several models. No interval is
    narrower than if each group were a single record. `member_units` and `non_member_units` count
    the units that hold at least one member, or one non-member.

    Raises InputError for a NaN, unequal lengths, or a missing side.
    """

    def __init__(self, scores: object, members: object, groups: object = None) -> None:
        numbers, self._members = scores_and_members(scores, members)
        self._groups = as_group_codes(groups, len(numbers))
        self._roc = Roc.of(numbers, self._members)
        self.member_units, self.non_member_units = self._roc.members, self._roc.non_members
        self._effective = (float(self.member_units), float(self.non_member_units))
        if self._groups is not None:
            sizes = np.bincount(self._groups)
            inside = np.bincount(self._groups, weights=self._members)
            outside = sizes - inside
            self.member_units = int(np.count_nonzero(inside))
            self.non_member_units = int(np.count_nonzero(outside))
            sides = effective_count(inside), effective_count(outside)
            # A group with records on both sides is still one sample, shared between them.
            share = min(1.0, len(sizes) / sum(sides))
            self._effective = (share * sides[0], share * sides[1])

    def auc(self, confidence: float = 0.95) -> Estimate:
        """Return the chance that a member outscores a non-member, with a tie counting half.

        The interval takes DeLong's variance and allows for one more unit, unseen, on the smaller
        side. So it stays open at an AUC of 0 or 1 and for equal scores, and nears DeLong's as the
        sample grows. A value under 0.5 is returned as it is.
        """
        value, variance = self._auc_and_variance
        low, high = unit_interval(value, variance, min(self._effective), tail_of(confidence))
        return Estimate(value, low, high)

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

    @cached_property
    def _auc_and_variance(self) -> tuple[float, float]:
        roc = self._roc
        members_at, others_at = np.diff(roc.true_positives), np.diff(roc.false_positives)
        # DeLong's placements: the share of the other side that a record is rightly ranked against.
        others_beaten = roc.non_members - roc.false_positives[1:] + others_at / 2
        value = float(members_at @ others_beaten) / (roc.members * roc.non_members)
        member_errors = others_beaten / roc.non_members - value
        other_errors = (roc.true_positives[1:] - members_at / 2) / roc.members - value
        spreads = (
            float(members_at @ member_errors**2) / roc.members,
            float(others_at @ other_errors**2) / roc.non_members,
        )
        variance = sum(s / max(n - 1, 1) for s, n in zip(spreads, self._effective, strict=True))
        if self._groups is not None:
            # Large groups that stand out, or a group's two sides moving together, can cost more.
            ties = members_at + others_at
            influence = np.where(
                self._members[roc.order],
                np.repeat(member_errors / roc.members, ties),
                np.repeat(other_errors / roc.non_members, ties),
            )
            by_group = np.bincount(self._groups[roc.order], weights=influence)
            variance = max(variance, float(by_group @ by_group))
        return value, variance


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
