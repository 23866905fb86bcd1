"""Which jobs are left to run, in which order, and how much of the work is done."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from fedaudit.jobs.job import Job


def unfinished(jobs: Iterable[Job], is_cached: Callable[[str], bool]) -> tuple[list[Job], int]:
    """Return the distinct jobs to run, each after its needs, and how many are in the cache."""
    pending: list[Job] = []
    seen: set[Job] = set()

    def visit(job: Job) -> None:
        if job not in seen:
            seen.add(job)
            if not is_cached(job.key):
                for need in job.needs():
                    visit(need)
                pending.append(job)

    for job in jobs:
        visit(job)
    return pending, len(seen) - len(pending)


class JobQueue:
    """Hands out the job with the longest chain of work behind it, so that workers end together.

    One job of each kind goes first, with what it needs, to learn early how long that kind takes.
    """

    def __init__(self, costs: Mapping[Job, float], kinds: Mapping[Job, Hashable]) -> None:
        """Queue the jobs of `costs`, which lists each after the jobs that it needs."""
        self._awaited = {job: {need for need in job.needs() if need in costs} for job in costs}
        self._followers: dict[Job, list[Job]] = {job: [] for job in costs}
        for job, needs in self._awaited.items():
            for need in needs:
                self._followers[need].append(job)
        self._chains: dict[Job, float] = {}
        for job in reversed(list(costs)):
            after = (self._chains[follower] for follower in self._followers[job])
            self._chains[job] = costs[job] + max(after, default=0.0)
        # The longest of each kind, in which the cost of starting up counts least.
        longest = {kinds[job]: job for job in sorted(costs, key=costs.__getitem__)}
        self._samples = set(longest.values())
        for job in reversed(list(costs)):
            if job in self._samples:
                self._samples |= self._awaited[job]
        self._ready: list[tuple[bool, float, str, Job]] = []
        for job, needs in self._awaited.items():
            if not needs:
                self._release(job)

    def __len__(self) -> int:
        return len(self._awaited)

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def take(self) -> Job:
        return heapq.heappop(self._ready)[-1]

    def finish(self, job: Job) -> None:
        del self._awaited[job]
        for follower in self._followers[job]:
            self._awaited[follower].remove(job)
            if not self._awaited[follower]:
                self._release(follower)

    def _release(self, job: Job) -> None:
        heapq.heappush(self._ready, (job not in self._samples, -self._chains[job], job.key, job))


class ProgressEstimator:
    """Corrects the rough costs of each kind of job by the time that its finished jobs took."""

    def __init__(self, costs: Mapping[Job, float], kinds: Mapping[Job, Hashable]) -> None:
        self._costs, self._kinds = costs, kinds
        self._left: defaultdict[Hashable, float] = defaultdict(float)
        for job, cost in costs.items():
            self._left[kinds[job]] += cost
        self._done: defaultdict[Hashable, float] = defaultdict(float)
        self._spent: defaultdict[Hashable, float] = defaultdict(float)

    def share_after(self, job: Job, seconds: float) -> float:
        """Return the share of the work that is done, now that this job has taken so long."""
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
