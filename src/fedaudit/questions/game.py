"""What a question adds to an audit: jobs to run, and a judgement of their outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from fedaudit.federation.guarantee import Observer, Relation
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.results import Control, Finding
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Exhibit

Interval = Callable[[float], Estimate]
"""A figure at any confidence, since a failure is corrected for the number of comparisons."""


@dataclass(frozen=True)
class GatedMetric:
    """A figure that a policy limits. It counts for its observer and for every stronger one."""

    question: str
    observer: Observer
    attack: str
    metric: str
    interval: Interval
    sample: int
    unit: str
    """What `sample` counts, in the plural and as the user would raise it: `trials`, `records`."""
    scope: str = ""
    """Whom it is about, if not everybody: `client 2`."""
    only_fails: bool = False
    """Whether it can fail an audit, and yet holds back no pass just by being small."""


@dataclass(frozen=True)
class CoverageGap:
    """Something that was not tested, which keeps this observer and stronger ones from a pass."""

    question: str
    observer: Observer
    reason: str
    yields_to_proof: bool = False
    """Whether it only doubts the attacks' strength, which a guarantee makes up for."""


@dataclass
class Judgement:
    """What a game found. The verdict reads `gated`, `gaps`, `controls` and `refutations`."""

    findings: list[Finding] = field(default_factory=list)
    gated: list[GatedMetric] = field(default_factory=list)
    gaps: list[CoverageGap] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    refutations: list[str] = field(default_factory=list)
    """Claims that an attack disproved. Each fails the audit, whatever the policy says."""
    warnings: list[str] = field(default_factory=list)
    exhibits: list[Exhibit] = field(default_factory=list)
    unfit: list[str] = field(default_factory=list)
    """Attacks that do not apply to this model, each with the reason. They hold back no pass."""
    relations: list[tuple[str, Sequence[Relation]]] = field(default_factory=list)
    """For each game of a question, those under which an ε speaks for it. By default, any does."""

    @classmethod
    def of(
        cls, finding: Finding, intervals: Mapping[str, Interval], sample: int, scope: str = ""
    ) -> Self:
        """One attack's finding, with the figures that a policy may limit, by metric."""
        return cls([finding], gated_metrics(finding, intervals, sample, scope))

    @classmethod
    def skipped(
        cls, question: str, observer: Observer, attack: str, reason: str, **about: Any
    ) -> Self:
        """An attack that did not finish, whose observer can thus not pass."""
        finding = Finding(
            question=question, observer=observer, attack=attack, skipped=reason, **about
        )
        gap = CoverageGap(question, observer, f"The attack {attack} did not finish: {reason}.")
        return cls([finding], gaps=[gap])

    def extend(self, other: "Judgement") -> None:
        for name, items in vars(other).items():
            getattr(self, name).extend(items)


def gated_metrics(
    finding: Finding, intervals: Mapping[str, Interval], sample: int, scope: str = ""
) -> list[GatedMetric]:
    """`sample` counts the finding's units; a baseline is never gated."""
    who = finding.question, finding.observer, finding.attack
    return [
        GatedMetric(*who, metric, interval, sample, f"{finding.unit}s", scope)
        for metric, interval in intervals.items()
        if not finding.is_baseline
    ]


class Tuning(Protocol):
    """A stage before the games, which settles a defence's keys."""

    def jobs(self) -> Sequence[Job]: ...

    def settle(self, outputs: Outputs) -> tuple[Arm, Judgement]:
        """The arm that plays the games, and what the report should show of the tuning."""


class Game(ABC):
    """Made from an arm before anything trains. Making it raises `InputError` for a bad plan."""

    @abstractmethod
    def jobs(self) -> Sequence[Job]:
        """The jobs whose outputs `judge` reads. What they need runs too."""

    @abstractmethod
    def judge(self, outputs: Outputs) -> Judgement: ...

    def summary(self) -> Sequence[str]:
        """For `fedaudit check`: what will be played, and how narrow an interval it can give."""
        return ()

    def warnings(self) -> Sequence[str]:
        """What is weak in the plan, such as too few trials to reach a pass."""
        return ()

    def tuning(self) -> Tuning | None:
        return None
