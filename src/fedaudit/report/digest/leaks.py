"""The strongest that each observer achieved, and whether chance could explain it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from statistics import NormalDist
from typing import Literal

from pydantic import JsonValue

from fedaudit.audit.results import QUESTIONS, ArmResult, Finding, Part, Question, Verdict
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.report.words import MAIN_METRIC, METRICS
from fedaudit.stats.estimate import Estimate, corrected

Scope = Literal["all", "groups", "client", "class"]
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

    def beats_chance(self, comparisons: int = 1) -> bool:
        """Whether it does so with its interval widened for being the best of several."""
        quantile = NormalDist().inv_cdf
        widening = quantile((1 + corrected(0.95, comparisons)) / 2) / quantile(0.975)
        return self.value - self.chance > (self.value - self.low) * widening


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
    clients = readings(findings, MAIN_METRIC[question], "client")
    main, rate, client = strongest(mains), strongest(rates), surest(clients)
    if main is None:
        return Leak(question, observer, verdict, Level.NOT_TESTED, None, None, None, None)

    def is_over(reading: Reading) -> bool:
        return verdict is not None and reading.low > (limit_of(policy, reading.metric) or 1)

    is_evident = any(one.beats_chance(len(mains) + len(rates)) for one in (*mains, *rates))
    if client and not (
        client.beats_chance(len(clients))
        and (not is_evident or client.low > main.value or is_over(client) > is_over(main))
    ):
        client = None
    if is_evident or client:
        level = Level.FOUND
    elif verdict == "fail" or any(one.beats_chance() for one in (main, rate) if one):
        level = Level.POSSIBLE
    elif main.high > main.chance + _TELLING_MARGIN[main.metric] or _lacks_rate(question, rate):
        level = Level.UNCLEAR
    else:
        level = Level.PARTLY_TESTED if _is_partial(findings, observer) else Level.NOT_FOUND
    # The rate is the plainer figure, but to lead with it must not hide what the AUC shows.
    both = [rate, main] if rate else [main]
    lead = max(both, key=lambda one: (is_over(one), one.beats_chance(len(mains))))
    return Leak(question, observer, verdict, level, main, rate, lead, client)


def _lacks_rate(question: Question, rate: Reading | None) -> bool:
    """An AUC near guessing can hide a few members who are fully exposed."""
    return question == "membership" and rate is None


def _is_partial(findings: Sequence[Finding], observer: Observer) -> bool:
    has_own = any(finding.observer == observer for finding in findings)
    return not has_own or any(finding.skipped for finding in findings)
