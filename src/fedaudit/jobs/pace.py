"""How much of a run is done, learning from finished jobs what the others will take."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from fedaudit.jobs.job import Job


class Pace:
    """Rough costs know nothing of a defence's price, so each kind of job has its own rate."""

    def __init__(self, costs: Mapping[Job, float], kinds: Mapping[Job, Hashable]) -> None:
        self._costs, self._kinds = costs, kinds
        self._left: defaultdict[Hashable, float] = defaultdict(float)
        for job, cost in costs.items():
            self._left[kinds[job]] += cost
        self._done: defaultdict[Hashable, float] = defaultdict(float)
        self._spent: defaultdict[Hashable, float] = defaultdict(float)

    def share_after(self, job: Job, seconds: float) -> float:
        kind = self._kinds[job]
        self._left[kind] -= self._costs[job]
        self._done[kind] += self._costs[job]
        self._spent[kind] += max(seconds, 1e-9)
        spent = sum(self._spent.values())
        usual = spent / sum(self._done.values())
        left = sum(
            cost * (self._spent[kind] / self._done[kind] if kind in self._done else usual)
            for kind, cost in self._left.items()
        )
        return spent / (spent + max(left, 0.0))
