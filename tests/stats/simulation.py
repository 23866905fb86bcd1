"""Samples whose true figures are known in closed form, and a count of the intervals that hit."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from fedaudit.support.seeding import stream


@dataclass(frozen=True)
class Normal:
    """Standard normal non-members, and normal members shifted so as to give this AUC."""

    auc: float
    member_sd: float = 1.0

    @property
    def shift(self):
        return ndtri(self.auc) * np.hypot(1, self.member_sd)

    def tpr(self, fpr):
        return ndtr((self.shift + ndtri(fpr)) / self.member_sd)

    def scores(self, noise, members, rng):
        return np.where(members, self.shift + self.member_sd * noise, noise)


@dataclass(frozen=True)
class Exposed:
    """A share of the members scores above everybody, and the rest like non-members."""

    share: float

    @property
    def auc(self):
        return (1 + self.share) / 2

    def tpr(self, fpr):
        return self.share + (1 - self.share) * fpr

    def scores(self, noise, members, rng):
        return noise + 100 * (members & (rng.random(len(noise)) < self.share))


@dataclass(frozen=True)
class Binary:
    """Scores of 0 and 1 only, with 1 at these rates."""

    member_rate: float
    non_member_rate: float

    @property
    def auc(self):
        return (1 + self.member_rate - self.non_member_rate) / 2

    def scores(self, noise, members, rng):
        return ndtr(noise) < np.where(members, self.member_rate, self.non_member_rate)


def independent(law, members, non_members):
    truth = np.arange(members + non_members) < members
    return lambda rng: (law.scores(rng.normal(size=len(truth)), truth, rng), truth, None)


def correlated_noise(groups, correlation, rng):
    shared = rng.normal(size=groups.max() + 1)[groups]
    return np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * rng.normal(size=len(groups))


def grouped(law, sizes, correlation):
    """Groups of these sizes on each side."""
    groups = np.repeat(np.arange(2 * len(sizes)), np.tile(sizes, 2))
    truth = groups < len(sizes)
    return lambda rng: (
        law.scores(correlated_noise(groups, correlation, rng), truth, rng),
        truth,
        groups,
    )


def repeated(law, records, models, correlation):
    """Each record is judged under several models, with a new coin for each."""
    groups = np.repeat(np.arange(records), models)

    def draw(rng):
        truth = rng.random(len(groups)) < 0.5
        return law.scores(correlated_noise(groups, correlation, rng), truth, rng), truth, groups

    return draw


def coverage(estimate, truth, samples):
    """The share of seeded samples in which `estimate(rng)` holds the truth."""
    rng = stream(0, "coverage")
    intervals = (estimate(rng) for _ in range(samples))
    return np.mean([interval.low <= truth <= interval.high for interval in intervals])


def delong_width(scores, members):
    """The width of DeLong's 95% interval, from the table of all pairs."""
    wins = (np.sign(scores[members, None] - scores[None, ~members]) + 1) / 2
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    return 2 * ndtri(0.975) * np.sqrt(variance)
