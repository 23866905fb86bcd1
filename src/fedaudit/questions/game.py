"""What a question adds to an audit: jobs to run, and a judgement of their outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from fedaudit.federation.guarantee import Observer
from fedaudit.jobs.job import Job, Outputs
from fedaudit.questions.results import Control, Finding, Question
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Exhibit

MetricId = Literal["auc", "tpr_at_1pct_fpr", "asr_over_prior"]


@dataclass(frozen=True)
class GatedMetric:
    """A figure that a policy limits. It counts for its observer and for every stronger one."""

    question: Question
    observer: Observer
    attack: str
    metric: MetricId
    interval: Callable[[float], Estimate]
    """The estimate at a given confidence, since a failure is corrected for the comparisons."""
    sample: int
    unit: str
    """What `sample` counts, in the plural and as the user would raise it: `trials`, `records`."""
    scope: str = ""
    """Whom it is about, if not everybody: `client 2`."""


@dataclass(frozen=True)
class CoverageGap:
    """Something that was not tested, which keeps this observer and stronger ones from a pass."""

    question: Question
    observer: Observer
    reason: str


@dataclass
class Judgement:
    findings: list[Finding] = field(default_factory=list)
    gauges: list[GatedMetric] = field(default_factory=list)
    gaps: list[CoverageGap] = field(default_factory=list)
    controls: list[Control] = field(default_factory=list)
    refutations: list[str] = field(default_factory=list)
    """Claims that an attack disproved. Each fails the audit, whatever the policy says."""
    warnings: list[str] = field(default_factory=list)
    exhibits: list[Exhibit] = field(default_factory=list)

    def extend(self, other: "Judgement") -> None:
        for name, items in vars(other).items():
            getattr(self, name).extend(items)


class Game(Protocol):
    """Made from an arm before anything trains. Making it raises `InputError` for a bad plan."""

    def jobs(self) -> Sequence[Job]:
        """The jobs whose outputs `judge` reads. What they need runs too."""

    def summary(self) -> Sequence[str]:
        """For `fedaudit check`: what will be played, and how narrow an interval it can give."""

    def warnings(self) -> Sequence[str]:
        """What is weak in the plan, such as too few trials to reach a pass."""

    def judge(self, outputs: Outputs) -> Judgement: ...
