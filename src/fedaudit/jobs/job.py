"""The unit of work: a pure function of its fields, named by a digest of them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from fedaudit.jobs.keys import content_key
from fedaudit.support.arrays import Array

Output = Mapping[str, Array]
"""Named arrays of numbers, booleans or text. Objects are refused, as they would need pickle."""


_OVERHEAD_SECONDS = 0.01


@dataclass(frozen=True)
class Rates:
    """The seconds that the two units of an `Effort` take."""

    training: float
    query: float


class Cost(Protocol):
    """What scheduling has to know of a workload."""

    @property
    def kind(self) -> Hashable:
        """Workloads of one kind miss their rough rates by about the same factor."""

    @property
    def peak_bytes(self) -> int:
        """The memory that one job needs, beyond an idle worker and the data."""

    @property
    def rough_rates(self) -> Rates:
        """The rates that follow from the workload's size, with no trial."""

    def timed_rates(self, device: str, budget: float) -> Rates:
        """Measure the rates in a trial that takes a few times `budget` seconds."""


class Workload(Protocol):
    """What a job trains or queries: a hashable dataclass that a job could have as a field."""

    @property
    def cost(self) -> Cost: ...


@dataclass(frozen=True)
class Effort:
    """Roughly what a job costs, for progress and for the estimate of `fedaudit check`."""

    workload: Workload
    federations: float = 0.0
    """Whole trainings of the workload, or the work of so many."""
    queries: float = 0.0
    """Records that are passed forward through its model, outside training."""
    seconds: float = 0.0
    """Other work, on one ordinary core."""
    further_bytes: int = 0
    """Memory beside that of the workload's training."""

    def duration(self, rates: Rates) -> float:
        work = self.federations * rates.training + self.queries * rates.query + self.seconds
        return _OVERHEAD_SECONDS + work


@dataclass(frozen=True, eq=False)
class Job(ABC):
    """A frozen dataclass whose fields decide its output, so that equal jobs run once.

    A field is a plain value, an array, a `Settings`, an object with a `fingerprint`, another job,
    or a dataclass, sequence or mapping of these.
    """

    def needs(self) -> Sequence["Job"]:
        """Return the jobs whose outputs `run` is given, in this order."""
        return ()

    @abstractmethod
    def run(self, inputs: Sequence[Output], device: str) -> Output:
        """Return the named arrays that follow from the outputs of `needs`, using this device."""

    @abstractmethod
    def effort(self) -> Effort:
        """Return roughly what `run` costs."""

    @cached_property
    def key(self) -> str:
        return content_key(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Outputs = Mapping[Job, Output]
