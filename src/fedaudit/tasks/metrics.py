"""Figures for one yes-or-no label, quick enough to bootstrap. Each is NaN without both answers."""

import math
from collections.abc import Callable

import numpy as np

from fedaudit.support.arrays import Bools, Floats


def auroc(scores: Floats, truth: Bools) -> float:
    """Return the chance that a positive record scores above a negative one, with ties as a half."""
    positives, negatives = np.sort(scores[truth]), np.sort(scores[~truth])
    if not len(positives) or not len(negatives):
        return math.nan
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.mean() / (2 * len(negatives)))


def average_precision(scores: Floats, truth: Bools) -> float:
    """Return the mean precision with the threshold at each positive record's score."""
    positives = np.sort(scores[truth])
    if len(positives) in (0, len(scores)):
        return math.nan
    hits = len(positives) - positives.searchsorted(positives)
    return float(np.mean(hits / (len(scores) - np.sort(scores).searchsorted(positives))))


def f1(logits: Floats, truth: Bools) -> float:
    """Return the F1 score, taking a logit above 0 for "yes"."""
    said = logits > 0
    return (
        2 * int((said & truth).sum()) / int(said.sum() + truth.sum()) if truth.any() else math.nan
    )


def macro(figure: Callable[[Floats, Bools], float], scores: Floats, truths: Floats) -> float:
    """Return the mean over the columns that give the figure. A truth of NaN is left out."""
    figures = []
    for column, truth in zip(np.nan_to_num(scores).T, truths.T, strict=True):
        known = ~np.isnan(truth)
        figures.append(figure(column[known], truth[known] > 0))
    return math.nan if np.isnan(figures).all() else float(np.nanmean(figures))
