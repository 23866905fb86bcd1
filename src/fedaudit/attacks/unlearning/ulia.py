"""The four steps of ULIA (Wang et al. 2025, arXiv 2508.06789), on plain tensors."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedaudit.support.arrays import Bools, Floats

PAPER_THRESHOLD = 0.9


def step_ratio(received: Tensor, sent: Tensor, aggregated: Tensor) -> float | None:
    """Return ‖local change‖ / ‖global change‖ in one round, or None if either stood still."""
    local, shared = float(torch.dist(sent, received)), float(torch.dist(aggregated, received))
    return local / shared if 0 < local < np.inf and 0 < shared < np.inf else None


def estimate_rate(ratios: Iterable[float | None]) -> float:
    """Estimate η from the earlier rounds (step 1). With none it is 1, which changes no ranking."""
    known = [ratio for ratio in ratios if ratio is not None]
    return sum(known) / len(known) if known else 1.0


def estimate_gradient(
    local_change: Tensor, global_change: Tensor, weight: float = 0.0, rate: float = 1.0
) -> Tensor:
    """Estimate G, the forgotten records' gradient (step 2).

    `weight` is the requester's share in the mean.
    """
    others = 1 - weight if weight < 1 else 1.0
    return (global_change - local_change) / (rate * others)


def label_scores(rows: Tensor) -> Floats:
    """Return the mean size of each label's row of the output layer (step 3).

    Scores that are all zero are no guess.
    """
    return rows.double().abs().mean(dim=1).numpy(force=True)


def z_scores(values: Floats, axis: int = -1) -> Floats:
    """Return how far each value stands out along the axis, or 0 if only rounding parts them."""
    centred = values - values.mean(axis, keepdims=True)
    spread = centred.std(axis, keepdims=True)
    differ = spread > 1e-9 * np.abs(values).max(axis, keepdims=True)
    scores: Floats = np.divide(centred, spread, out=np.zeros_like(centred), where=differ)
    return scores


def standing_out(scores: Floats, threshold: float) -> Bools:
    """Pick the labels whose z-score exceeds λ (step 4, for an unknown number of labels)."""
    return (z_scores(scores) > threshold) & scores.any(-1, keepdims=True)
