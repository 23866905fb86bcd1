"""A defence of your own: the server keeps only the largest coordinates of each update."""

from pydantic import Field

import fedaudit


class TopK(fedaudit.Defense):
    name = "top-k"

    share: float = Field(0.1, gt=0, le=1)
    """Fields become keys in the spec, and can be swept."""

    def in_aggregation(self, setup, rng):
        """One new hook for each federation. `in_training` and `at_query` are the other places."""
        return KeepLargest(self.share)


class KeepLargest(fedaudit.AggregationHook):
    def __init__(self, share):
        self.share = share

    def before(self, updates):
        deltas = updates.deltas  # A row for each client.
        count = max(1, round(self.share * deltas.shape[1]))
        smallest_kept = deltas.abs().topk(count, dim=1).values[:, -1:]
        updates.notes["coordinates kept"] = count  # Shown in the report, round by round.
        return updates.with_deltas(deltas * (deltas.abs() >= smallest_kept))
