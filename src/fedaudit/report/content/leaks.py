"""The strongest result of each observer on each question, and whether chance could explain it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from statistics import NormalDist
from typing import Literal

from pydantic import JsonValue

from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.question import Limit, Metric, Phrases, Question
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import ArmResult, AuditResult, Finding, Part, Verdict
from fedaudit.support.estimate import Estimate, corrected
from fedaudit.support.settings import Settings

Scope = Literal["all", "groups", "client", "class", "repeat"]
Limits = Mapping[str, JsonValue] | None


class Level(IntEnum):
    """How much evidence there is of a leak, from the least worrying to the most."""

    NO_LEAK_FOUND = 0
    PARTLY_TESTED = 1
    NOT_TESTED = 2
    NO_CHANCE_LEVEL_KNOWN = 3
    TOO_FEW_SAMPLES_TO_TELL = 4
    POSSIBLE_LEAK = 5
    LEAK_FOUND = 6

    @property
    def words(self) -> str:
        return self.name.replace("_", " ").capitalize()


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
        """For a lead over guessing, the score behind it, with that guess as its chance level."""
        lead_of = self.metric.lead_of
        if not lead_of or not (score := measure(self.finding, self.part, Metric(lead_of, ""))):
            return self
        return replace(score, metric=replace(self.metric, chance=score.value - self.value))

    def widened(self, comparisons: int) -> tuple[float, float]:
        """The interval after a Bonferroni correction."""
        quantile = NormalDist().inv_cdf
        widening = quantile((1 + corrected(0.95, comparisons)) / 2) / quantile(0.975)
        return (
            self.value - (self.value - self.low) * widening,
            self.value + (self.high - self.value) * widening,
        )

    def beats_chance(self, comparisons: int = 1) -> bool:
        return self.metric.chance is not None and self.widened(comparisons)[0] > self.chance


@dataclass(frozen=True)
class Leak:
    """One question for one observer, who can also run the attacks of every weaker one."""

    question: Question
    observer: Observer
    verdict: Verdict | None
    level: Level
    strongest: Mapping[str, Measurement]
    """By the id of each gated metric, for records or for whole groups."""
    leading: Measurement | None = None
    """The one of those that tells the reader most."""
    worst_client: Measurement | None = None
    """Set only if it shows what the figures for everyone do not."""
    worst_class: Measurement | None = None
    too_wide: Measurement | None = None
    """A figure whose interval keeps a leak from being ruled out."""

    @property
    def main(self) -> Measurement | None:
        return self.strongest.get(self.question.main_metric.id)


def questions_of(result: AuditResult) -> list[Question]:
    """The registered questions, and then a stand-in for each other one in a stored report."""
    names = {finding.question for arm in result.arms for finding in arm.findings}
    names |= {cell.question for arm in result.arms for cell in arm.cells}
    unknown = sorted(names - QUESTIONS.keys())
    return [*QUESTIONS.values(), *(_stand_in(name, result) for name in unknown)]


def _stand_in(name: str, result: AuditResult) -> Question:
    findings = [one for arm in result.arms for one in arm.findings if one.question == name]
    ids = dict.fromkeys(key for finding in findings for key in finding.metrics) or ["figure"]
    metrics = []
    for key in ids:
        limit = Limit(f"max_{key}", "") if f"max_{key}" in (result.policy or {}) else None
        metrics.append(replace(metric_of(name, key), limit=limit, phrases=Phrases()))
    metrics.sort(key=lambda metric: (metric.limit is None, metric.chance is None))
    return Question(name, f"The question “{name}”", Settings, OBSERVERS, tuple(metrics), game="")


def metric_of(question: str, metric_id: str) -> Metric:
    """As this question describes it, or else another. An own attack may report an unknown one."""
    owners = sorted(QUESTIONS.values(), key=lambda other: other.name != question)
    found = (metric for owner in owners for metric in owner.metrics if metric.id == metric_id)
    return next(found, None) or Metric(metric_id, metric_id)


def gated_metrics(question: Question) -> list[Metric]:
    """Those that a policy can limit, and last the main one, which is the least plain to read."""
    return [*(metric for metric in question.metrics[1:] if metric.limit), question.main_metric]


def limit_of(policy: Limits, metric: Metric) -> float | None:
    limit = (policy or {}).get(metric.limit.key) if metric.limit else None
    return limit if isinstance(limit, int | float) and limit < 1 else None


def scopes(finding: Finding) -> Iterator[tuple[Scope, Part | None]]:
    """Everything that a finding has figures for. The part is None for all the candidates."""
    yield "all", None
    if finding.groups:
        yield "groups", finding.groups
    yield from (("client", part) for part in finding.clients)
    yield from (("class", part) for part in finding.classes)
    yield from (("repeat", part) for part in finding.repeats)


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
        for scope, part in scopes(finding)
        if scope in wanted and (found := measure(finding, part, metric))
    ]


def strongest(among: Iterable[Measurement]) -> Measurement | None:
    return max(among, key=lambda one: (one.value, one.low), default=None)


def surest(among: Iterable[Measurement]) -> Measurement | None:
    """By the lower bound: of many sites or classes, the smallest has the highest value by luck."""
    return max(among, key=lambda one: (one.low, one.value), default=None)


def attacks_of(
    arm: ArmResult, question: Question, observer: Observer = OBSERVERS[-1]
) -> list[Finding]:
    able = OBSERVERS[: OBSERVERS.index(observer) + 1]
    return [
        one
        for one in arm.findings
        if one.question == question.name and one.observer in able and not one.is_baseline
    ]


def leaks_of(arm: ArmResult, questions: Iterable[Question], policy: Limits) -> list[Leak]:
    verdicts: dict[tuple[str, Observer], Verdict | None] = {
        (one.question, one.observer): None for one in arm.findings if not one.is_baseline
    }
    verdicts |= {(cell.question, cell.observer): cell.verdict for cell in arm.cells}
    return [
        _leak(arm, question, observer, verdicts[question.name, observer], policy)
        for question in questions
        for observer in OBSERVERS
        if (question.name, observer) in verdicts
    ]


def _leak(
    arm: ArmResult, question: Question, observer: Observer, verdict: Verdict | None, policy: Limits
) -> Leak:
    findings, metrics = attacks_of(arm, question, observer), gated_metrics(question)
    found = {metric.id: measurements(findings, metric, "all", "groups") for metric in metrics}
    best = {key: top for key, each in found.items() if (top := strongest(each))}
    if (main := best.get(question.main_metric.id)) is None:
        return Leak(question, observer, verdict, Level.NOT_TESTED, {})
    mains, every = found[main.metric.id], [one for each in found.values() for one in each]
    is_evident = any(one.beats_chance(len(every)) for one in every)

    def is_over(one: Measurement) -> bool:
        return verdict is not None and one.low > (limit_of(policy, one.metric) or 1)

    def standing_out(scope: Scope) -> Measurement | None:
        parts = measurements(findings, main.metric, scope)
        worst = surest(one for one in parts if one.beats_chance(len(parts)))
        if worst is None or not is_evident or worst.low > main.value:
            return worst
        return worst if scope == "client" and is_over(worst) > is_over(main) else None

    client, worst_class, wide = standing_out("client"), standing_out("class"), None
    margin, is_unrated = main.metric.margin, main.metric.chance is None
    if is_evident or client or worst_class or (is_unrated and verdict == "fail"):
        level = Level.LEAK_FOUND
    elif verdict == "fail" or any(one.beats_chance() for one in best.values()):
        level = Level.POSSIBLE_LEAK
    elif missed_planted_leak(arm, question) or (
        main.score.chance >= 1 - margin and verdict != "pass"
    ):
        level = Level.NOT_TESTED
    elif is_unrated:
        level = Level.NO_CHANCE_LEVEL_KNOWN
    elif (wide := strongest(one for one in mains if one.high > one.chance + margin)) or any(
        metric.phrases.if_unresolved and metric.id not in best for metric in metrics
    ):
        level = Level.TOO_FEW_SAMPLES_TO_TELL
    else:
        level = Level.PARTLY_TESTED if _is_partial(arm, findings, verdict) else Level.NO_LEAK_FOUND
    # The plainest figure leads, unless that would hide what another shows.
    leading = max(best.values(), key=lambda one: (is_over(one), one.beats_chance(len(mains))))
    return Leak(question, observer, verdict, level, best, leading, client, worst_class, wide)


def missed_planted_leak(arm: ArmResult, question: Question) -> bool:
    own = (control for control in arm.controls if control.question == question.name)
    return any(control.kind == "positive" and not control.held for control in own)


def _is_partial(arm: ArmResult, findings: Sequence[Finding], verdict: Verdict | None) -> bool:
    """A gap names no observer, so it counts for all who did not pass, unless it is a skip's."""
    skips = [finding.skipped for finding in arm.findings if finding.skipped]
    has_gap = any(not any(skip in gap for skip in skips) for gap in arm.gaps)
    return any(finding.skipped for finding in findings) or (has_gap and verdict != "pass")
