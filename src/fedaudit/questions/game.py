"""What a question adds to an audit: jobs to run, and a judgement of their outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from fedaudit.federation.guarantee import Observer, Relation
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.arm import Arm
from fedaudit.questions.results import Control, Finding, UtilityFigure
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
    is_suppressed: bool = False
    """Whether it is about so few people that a report must not give its value."""


@dataclass(frozen=True)
class Flag:
    """A check that did not hold. `fedaudit.checks` says what that means for the verdict."""

    check: str
    """The check's id."""
    message: str
    """What is wrong, and the remedy."""
    question: str | None = None
    """The one question that it affects. By default, all that the check is about."""
    observer: Observer | None = None
    """The weakest observer that it affects. By default, the check's own."""


@dataclass
class Judgement:
    """What a game found. The verdict reads `gated`, `flags`, `controls` and `refutations`."""

    findings: list[Finding] = field(default_factory=list)
    gated: list[GatedMetric] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    refutations: list[str] = field(default_factory=list)
    """Claims that an attack disproved. Each fails the audit, whatever the policy says."""
    warnings: list[str] = field(default_factory=list)
    """Remarks for the reader that have no bearing on the verdict."""
    exhibits: list[Exhibit] = field(default_factory=list)
    unfit: list[str] = field(default_factory=list)
    """Attacks that do not apply to this model, each with the reason. They hold back no pass."""
    relations: list[tuple[str, Sequence[Relation]]] = field(default_factory=list)
    """For each game of a question, the relations under which an ε speaks for it. By default all."""
    utilities: list[UtilityFigure] = field(default_factory=list)
    """How good the model is. The figure that ranks defences comes first."""

    @classmethod
    def of(
        cls, finding: Finding, intervals: Mapping[str, Interval], sample: int, scope: str = ""
    ) -> Self:
        """Make the judgement of one attack that finished.

        Args:
            finding: What the attack achieved.
            intervals: For each metric that a policy may limit, its figure at any confidence.
            sample: The number of units that the figures rest on.
            scope: Whom the figures are about, if not everybody.
        """
        return cls([finding], gated_metrics(finding, intervals, sample, scope))

    @classmethod
    def skipped(
        cls, question: str, observer: Observer, attack: str, reason: str, **about: Any
    ) -> Self:
        """Make the judgement of an attack that did not finish, which bars a pass by measurement."""
        finding = Finding(
            question=question, observer=observer, attack=attack, skipped=reason, **about
        )
        message = f"The attack {attack} did not finish: {reason}."
        return cls([finding], flags=[Flag("attacks-finished", message, question, observer)])

    def extend(self, other: "Judgement") -> None:
        """Add all that another judgement holds to this one."""
        for name, items in vars(other).items():
            getattr(self, name).extend(items)

    def all_flags(self) -> list[Flag]:
        """Return each flag once, with one for each control that did not hold."""
        broken = (
            Flag(control.check, control.detail)
            if control.check
            else Flag(
                f"{control.kind}-control",
                f"The {control.kind} control for {control.question} did not hold. {control.detail}",
                control.question,
            )
            for control in self.controls
            if not control.held
        )
        return list(dict.fromkeys([*self.flags, *broken]))


def gated_metrics(
    finding: Finding, intervals: Mapping[str, Interval], sample: int, scope: str = ""
) -> list[GatedMetric]:
    """Return a finding's figures for the policy, as `Judgement.of` does. A baseline has none."""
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
        """Return the arm that plays the games, and what the report should show of the tuning."""


class Game(ABC):
    """One question's jobs and their judgement. Making one raises `InputError` for a bad plan."""

    @abstractmethod
    def jobs(self) -> Sequence[Job]:
        """Return the jobs whose outputs `judge` reads. The jobs that they need run too."""

    @abstractmethod
    def judge(self, outputs: Outputs) -> Judgement:
        """Turn the jobs' outputs into findings, controls and flags."""

    def summary(self) -> Sequence[str]:
        """Say, for `fedaudit check`, what will be played and how narrow an interval it can give."""
        return ()

    def flags(self) -> Sequence[Flag]:
        """Return the checks that are known not to hold before anything trains."""
        return ()

    def warnings(self) -> Sequence[str]:
        """Return remarks on the plan that have no bearing on the verdict."""
        return ()

    def tuning(self) -> Tuning | None:
        """Return the stage that settles a defence's keys before the games, if there is one."""
        return None
