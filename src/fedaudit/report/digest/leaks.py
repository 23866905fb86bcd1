"""The strongest that each observer achieved, and whether chance could explain it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from statistics import NormalDist
from typing import Literal

from pydantic import JsonValue

from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.results import QUESTIONS, ArmResult, Finding, Part, Question, Verdict
from fedaudit.report.words import MAIN_METRIC, METRICS
from fedaudit.support.estimate import Estimate, corrected

Scope = Literal["all", "groups", "client", "class", "repeat"]
Limits = Mapping[str, JsonValue] | None
RATE = "tpr_at_1pct_fpr"
# An interval that reaches this far past guessing does not rule out a leak that matters.
_TELLING_MARGIN = {"auc": 0.1, "asr_over_prior": 0.2}


class Level(IntEnum):
    """What the evidence amounts to, from the least worrying to the most."""

    NOT_FOUND = 0
    PARTLY_TESTED = 1
    NOT_TESTED = 2
    UNCLEAR = 3
    POSSIBLE = 4
    FOUND = 5

    @property
    def words(self) -> str:
        return (
            "No leak found",
            "Partly tested",
            "Not tested",
            "Too few samples to tell",
            "Possible leak",
            "Leak found",
        )[self]


@dataclass(frozen=True)
class Reading:
    """One figure of one attack, turned so that higher always means a larger leak."""

    finding: Finding
    part: Part | None
    metric: str
    value: float
    low: float
    high: float
    is_reversed: bool = False

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.value, self.low, self.high)

    @property
    def chance(self) -> float:
        return METRICS[self.metric].chance or 0.0

    @property
    def is_vague(self) -> bool:
        return self.high > self.chance + _TELLING_MARGIN[self.metric]

    @property
    def has_no_room(self) -> bool:
        """Whether guessing the forgotten labels does so well that no lead over it could show."""
        success = read(self.finding, None, "asr")
        return bool(success and success.value - self.value >= 1 - _TELLING_MARGIN[self.metric])

    def span(self, comparisons: int) -> tuple[float, float]:
        """The interval, widened for being one of several."""
        quantile = NormalDist().inv_cdf
        widening = quantile((1 + corrected(0.95, comparisons)) / 2) / quantile(0.975)
        return (
            self.value - (self.value - self.low) * widening,
            self.value + (self.high - self.value) * widening,
        )

    def beats_chance(self, comparisons: int = 1) -> bool:
        return self.span(comparisons)[0] > self.chance


@dataclass(frozen=True)
class Leak:
    """One question for one observer, who can also run the attacks of every weaker one."""

    question: Question
    observer: Observer
    verdict: Verdict | None
    level: Level
    main: Reading | None
    """By the question's main metric, for records or for whole groups."""
    rate: Reading | None
    """The members found at a false positive rate of 1%."""
    lead: Reading | None
    """Whichever of those two tells the reader more."""
    client: Reading | None
    """At the client that is worst off, if it tells what the figures for everyone do not."""
    worst_class: Reading | None = None
    """Likewise. No policy limits it."""
    vague: Reading | None = None
    """A figure whose interval keeps a leak from being ruled out."""


def limit_of(policy: Limits, metric: str) -> float | None:
    limit = (policy or {}).get(f"max_{metric}")
    return limit if isinstance(limit, int | float) and limit < 1 else None


def scopes(finding: Finding) -> Iterator[tuple[Scope, Part | None]]:
    """Everything that a finding has figures for. No part stands for all the candidates."""
    yield "all", None
    if finding.groups:
        yield "groups", finding.groups
    yield from (("client", part) for part in finding.clients)
    yield from (("class", part) for part in finding.classes)
    yield from (("repeat", part) for part in finding.repeats)


def read(finding: Finding, part: Part | None, metric: str) -> Reading | None:
    found = (part or finding).metrics.get(metric)
    if found is None or found.value is None or found.low is None or found.high is None:
        return None
    if metric == "auc" and found.value < 0.5:
        return Reading(finding, part, metric, 1 - found.value, 1 - found.high, 1 - found.low, True)
    return Reading(finding, part, metric, found.value, found.low, found.high)


def readings(findings: Iterable[Finding], metric: str, *wanted: Scope) -> list[Reading]:
    return [
        reading
        for finding in findings
        for scope, part in scopes(finding)
        if scope in wanted and (reading := read(finding, part, metric))
    ]


def strongest(among: Iterable[Reading]) -> Reading | None:
    return max(among, key=lambda one: (one.value, one.low), default=None)


def surest(among: Iterable[Reading]) -> Reading | None:
    """For sites and classes, among which the smallest would be the strongest by chance."""
    return max(among, key=lambda one: (one.low, one.value), default=None)


def attacks_of(arm: ArmResult, question: Question, observer: Observer = "server") -> list[Finding]:
    able = OBSERVERS[: OBSERVERS.index(observer) + 1]
    return [
        finding
        for finding in arm.findings
        if finding.question == question and finding.observer in able and not finding.is_baseline
    ]


def leaks_of(arm: ArmResult, policy: Limits) -> list[Leak]:
    verdicts: dict[tuple[Question, Observer], Verdict | None] = {
        (finding.question, finding.observer): None
        for finding in arm.findings
        if not finding.is_baseline
    }
    verdicts |= {(cell.question, cell.observer): cell.verdict for cell in arm.cells}
    return [
        _leak(arm, question, observer, verdicts[question, observer], policy)
        for question in QUESTIONS
        for observer in OBSERVERS
        if (question, observer) in verdicts
    ]


def _leak(
    arm: ArmResult, question: Question, observer: Observer, verdict: Verdict | None, policy: Limits
) -> Leak:
    findings = attacks_of(arm, question, observer)
    mains = readings(findings, MAIN_METRIC[question], "all", "groups")
    rates = readings(findings, RATE, "all", "groups") if question == "membership" else []
    main, rate = strongest(mains), strongest(rates)
    if main is None:
        return Leak(question, observer, verdict, Level.NOT_TESTED, None, None, None, None)

    def is_over(reading: Reading) -> bool:
        return verdict is not None and reading.low > (limit_of(policy, reading.metric) or 1)

    is_evident = any(one.beats_chance(len(mains) + len(rates)) for one in (*mains, *rates))

    def standing_out(scope: Scope) -> Reading | None:
        parts = readings(findings, main.metric, scope)
        worst = surest(one for one in parts if one.beats_chance(len(parts)))
        if worst is None or not is_evident or worst.low > main.value:
            return worst
        return worst if scope == "client" and is_over(worst) > is_over(main) else None

    client, worst_class, vague = standing_out("client"), standing_out("class"), None
    if is_evident or client or worst_class:
        level = Level.FOUND
    elif verdict == "fail" or any(one.beats_chance() for one in (main, rate) if one):
        level = Level.POSSIBLE
    elif missed_planted_leak(arm, question) or (main.has_no_room and verdict != "pass"):
        level = Level.NOT_TESTED
    elif (vague := strongest(one for one in mains if one.is_vague)) or _lacks_rate(question, rate):
        level = Level.UNCLEAR
    else:
        level = Level.PARTLY_TESTED if _is_partial(arm, findings, verdict) else Level.NOT_FOUND
    # The rate is the plainer figure, but to lead with it must not hide what the AUC shows.
    both = [rate, main] if rate else [main]
    lead = max(both, key=lambda one: (is_over(one), one.beats_chance(len(mains))))
    return Leak(question, observer, verdict, level, main, rate, lead, client, worst_class, vague)


def missed_planted_leak(arm: ArmResult, question: Question) -> bool:
    return any(
        (control.question, control.kind) == (question, "positive") and not control.held
        for control in arm.controls
    )


def _lacks_rate(question: Question, rate: Reading | None) -> bool:
    """An AUC near guessing can hide a few members who are fully exposed."""
    return question == "membership" and rate is None


def _is_partial(arm: ArmResult, findings: Sequence[Finding], verdict: Verdict | None) -> bool:
    """A gap does not say whom it concerns, unless it is a skipped attack's. A pass has none."""
    skips = [finding.skipped for finding in arm.findings if finding.skipped]
    has_gap = any(not any(skip in gap for skip in skips) for gap in arm.gaps)
    return any(finding.skipped for finding in findings) or (has_gap and verdict != "pass")
