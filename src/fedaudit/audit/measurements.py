"""The figures in a result, by question, observer and part, with the larger leak as the higher."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import Literal

from pydantic import JsonValue

from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.question import Limit, Metric, Phrases, Question
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import ArmResult, AuditResult, Finding, Part
from fedaudit.support.estimate import Estimate, corrected
from fedaudit.support.settings import Settings

Scope = Literal["all", "groups", "client", "class", "repeat"]
Limits = Mapping[str, JsonValue] | None


@dataclass(frozen=True)
class Measurement:
    """One metric of one attack, reversed if need be so that higher always means a larger leak."""

    finding: Finding
    part: Part | None
    metric: Metric
    value: float
    low: float
    high: float
    is_reversed: bool = False

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.value, self.low, self.high)

    @property
    def chance(self) -> float:
        return self.metric.chance or 0.0

    @property
    def score(self) -> "Measurement":
        """The score behind a lead over guessing, with that guess as its chance level."""
        lead_of = self.metric.lead_of
        if not lead_of or not (score := measure(self.finding, self.part, Metric(lead_of, ""))):
            return self
        return replace(score, metric=replace(self.metric, chance=score.value - self.value))

    def widened(self, comparisons: int) -> tuple[float, float]:
        """Return the interval after a Bonferroni correction."""
        widening = _widening(comparisons)
        return (
            self.value - (self.value - self.low) * widening,
            self.value + (self.high - self.value) * widening,
        )

    def beats_chance(self, comparisons: int = 1) -> bool:
        return self.metric.chance is not None and self.widened(comparisons)[0] > self.chance


@cache
def _widening(comparisons: int) -> float:
    quantile = NormalDist().inv_cdf
    return quantile((1 + corrected(0.95, comparisons)) / 2) / quantile(0.975)


def questions_in(result: AuditResult) -> list[Question]:
    """Return the registered questions, and a placeholder for each other one in a stored report."""
    names = {finding.question for arm in result.arms for finding in arm.findings}
    names |= {cell.question for arm in result.arms for cell in arm.cells}
    unknown = sorted(names - QUESTIONS.keys())
    return [*QUESTIONS.values(), *(_placeholder(name, result) for name in unknown)]


def _placeholder(name: str, result: AuditResult) -> Question:
    findings = [one for arm in result.arms for one in arm.findings if one.question == name]
    ids = dict.fromkeys(key for finding in findings for key in finding.metrics) or ["figure"]
    metrics = []
    for key in ids:
        limit = Limit(f"max_{key}", "") if f"max_{key}" in (result.policy or {}) else None
        metrics.append(replace(metric_of(name, key), limit=limit, phrases=Phrases()))
    metrics.sort(key=lambda metric: (metric.limit is None, metric.chance is None))
    return Question(name, f"The question “{name}”", Settings, OBSERVERS, tuple(metrics), game="")


def metric_of(question: str, metric_id: str) -> Metric:
    """Return a metric as this question describes it, or else another, or else by its id alone."""
    owners = sorted(QUESTIONS.values(), key=lambda other: other.name != question)
    found = (metric for owner in owners for metric in owner.metrics if metric.id == metric_id)
    return next(found, None) or Metric(metric_id, metric_id)


def gated_metrics(question: Question) -> list[Metric]:
    """Return the metrics that a policy can limit. The main one, the least plain, comes last."""
    return [*(metric for metric in question.metrics[1:] if metric.limit), question.main_metric]


def limit_of(policy: Limits, metric: Metric) -> float | None:
    limit = (policy or {}).get(metric.limit.key) if metric.limit else None
    return limit if isinstance(limit, int | float) and limit < 1 else None


def scopes(finding: Finding, *wanted: Scope) -> Iterator[tuple[Scope, Part | None]]:
    """List what a finding has figures for, by default all. The part is None for everybody."""
    parts: dict[Scope, Sequence[Part | None]] = {
        "all": [None],
        "groups": [finding.groups] if finding.groups else [],
        "client": finding.clients,
        "class": finding.classes,
        "repeat": finding.repeats,
    }
    return ((scope, part) for scope in wanted or parts for part in parts[scope])


def measure(finding: Finding, part: Part | None, metric: Metric) -> Measurement | None:
    found = (part or finding).metrics.get(metric.id)
    if found is None or found.value is None or found.low is None or found.high is None:
        return None
    if metric.is_two_sided and metric.chance is not None and found.value < metric.chance:
        mirrored = (2 * metric.chance - each for each in (found.value, found.high, found.low))
        value, low, high = mirrored
        return Measurement(finding, part, metric, value, low, high, is_reversed=True)
    return Measurement(finding, part, metric, found.value, found.low, found.high)


def measurements(findings: Iterable[Finding], metric: Metric, *wanted: Scope) -> list[Measurement]:
    return [
        found
        for finding in findings
        for _, part in scopes(finding, *wanted)
        if (found := measure(finding, part, metric))
    ]


def strongest(among: Iterable[Measurement]) -> Measurement | None:
    return max(among, key=lambda one: (one.value, one.low), default=None)


def surest(among: Iterable[Measurement]) -> Measurement | None:
    """Return the figure with the highest lower bound, since a small part is high by luck."""
    return max(among, key=lambda one: (one.low, one.value), default=None)


def attack_findings(
    arm: ArmResult, question: Question, observer: Observer = OBSERVERS[-1]
) -> list[Finding]:
    """Return the findings of the attacks that this observer can run, without the baselines."""
    able = OBSERVERS[: OBSERVERS.index(observer) + 1]
    return [
        one
        for one in arm.findings
        if one.question == question.name and one.observer in able and not one.is_baseline
    ]
