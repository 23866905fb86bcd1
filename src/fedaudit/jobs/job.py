"""The unit of work: a pure function of its fields, named by a digest of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedaudit.jobs.keys import content_key
from fedaudit.questions.recipe import Recipe
from fedaudit.support.arrays import Array

Output = Mapping[str, Array]
"""Named arrays of numbers, booleans or text. Never rounds, and never objects."""


@dataclass(frozen=True)
class Effort:
    """Roughly what a job costs, for progress and for the estimate of `fedaudit check`."""

    recipe: Recipe
    federations: float = 0.0
    """Trainings of the whole recipe, or the work of so many."""
    queries: float = 0.0
    """Records that are passed forward through the recipe's model, outside training."""
    seconds: float = 0.0
    """Other work, on one ordinary core."""


@dataclass(frozen=True, eq=False)
class Job(ABC):
    """A frozen dataclass whose fields decide its output, so that equal jobs run once.

    A field is a plain value, an array, a `Settings`, an object with a `fingerprint`, another job,
    or a dataclass, sequence or mapping of these.
    """

    def needs(self) -> Sequence["Job"]:
        """The jobs whose outputs `run` is given, in this order."""
        return ()

    @abstractmethod
    def run(self, inputs: Sequence[Output], device: str) -> Output: ...

    @abstractmethod
    def effort(self) -> Effort: ...

    @cached_property
    def key(self) -> str:
        return content_key(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Outputs = Mapping[Job, Output]
