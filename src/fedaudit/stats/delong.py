"""DeLong's AUC and its variance, for all the parts of a sample in one pass."""

from typing import NamedTuple

import numpy as np

from fedaudit.support.arrays import Array, Bools, Floats, Ints


class PartSummary(NamedTuple):
    """One part's AUC, and the independent units that it rests on."""

    auc: float
    variance: float
    member_units: int
    non_member_units: int
    effective_members: float
    """The equal groups that are worth as much as the part's groups (Kish)."""
    effective_non_members: float


def summaries(
    scores: Floats, members: Bools, groups: Ints | None, parts: Ints
) -> dict[int, PartSummary]:
    """Return the summary of each part that has members and non-members.

    Args:
        scores: A number for each record. Higher says "member".
        members: The truth.
        groups: Each record's group, numbered from 0. A group counts anew in each part.
        parts: Each record's part, numbered from 0.
    """
    sides = np.array([np.bincount(parts, side) for side in (members, ~members)])
    placements = _placements(scores, members, parts)
    aucs = np.bincount(parts, placements * members) / np.maximum(sides.prod(axis=0), 1)
    own_side, other_side = np.where(members, sides[:, parts], sides[::-1, parts])
    errors, shares = placements / np.maximum(other_side, 1) - aucs[parts], 1 / own_side
    spreads = np.array([np.bincount(parts, errors**2 * shares * s) for s in (members, ~members)])
    units, effective, of_groups = sides, sides, np.zeros(len(aucs))
    if groups is not None:
        units, effective, of_groups = _by_group(members, groups, parts, errors * shares)
    # Large groups that stand out, or a group's two sides moving together, can cost more.
    variances = np.maximum((spreads / np.maximum(effective - 1, 1)).sum(axis=0), of_groups)
    kept = np.flatnonzero(sides.all(axis=0))
    columns = (aucs, variances, *units.astype(np.int64), *effective)
    rows = zip(*(column[kept].tolist() for column in columns), strict=True)
    return dict(zip(kept.tolist(), map(PartSummary._make, rows), strict=True))


def _placements(scores: Floats, members: Bools, parts: Ints) -> Floats:
    """Count the other side's records that each is rightly ranked against, a tie as half."""
    order = np.lexsort((scores, parts))
    ranked, part = scores[order], parts[order]
    is_new = np.append(True, (ranked[1:] != ranked[:-1]) | (part[1:] != part[:-1]))
    ties, part = np.empty_like(order), part[is_new]
    ties[order] = np.cumsum(is_new) - 1
    inside, outside = (np.bincount(ties, side) for side in (members, ~members))
    part_ends = np.cumsum(np.bincount(part, inside))
    members_above = part_ends[part] - np.cumsum(inside) + inside / 2
    part_starts = np.append(0, np.cumsum(np.bincount(part, outside)))
    others_below = np.cumsum(outside) - part_starts[part] - outside / 2
    return np.asarray(np.where(members, others_below[ties], members_above[ties]))


def _by_group(
    members: Bools, groups: Ints, parts: Ints, influence: Floats
) -> tuple[Array, Array, Array]:
    """Return each part's groups and effective groups on both sides, and its variance over them."""
    count = int(groups.max()) + 1
    pairs, numbers = np.unique(parts.astype(np.int64) * count + groups, return_inverse=True)
    part = pairs // count
    sizes = [np.bincount(numbers, side) for side in (members, ~members)]
    units = np.array([np.bincount(part, own > 0) for own in sizes])
    effective = np.array(
        [np.bincount(part, own) ** 2 / np.maximum(np.bincount(part, own**2), 1) for own in sizes]
    )
    # A group with records on both sides is still one sample, shared between them.
    effective *= np.minimum(1, np.bincount(part) / np.maximum(effective.sum(axis=0), 1))
    return units, effective, np.bincount(part, np.bincount(numbers, influence) ** 2)
