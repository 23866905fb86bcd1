"""The strongest that each observer achieved, and whether chance could explain it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from statistics import NormalDist
from typing import Literal

from fedaudit.audit.results import QUESTIONS, ArmResult, Finding, Part, Question, Verdict
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.report.words import MAIN_METRIC, METRICS
from fedaudit.stats.estimate import Estimate, corrected

Scope = Literal["all", "groups", "client", "class"]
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
    client: Reading | None
    """At the client that is worst off, if chance does not explain it."""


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


def strongest(among: Sequence[Reading]) -> Reading | None:
    """The highest figure, but first one that chance does not explain."""
    return max(
        among, key=lambda one: (one.beats_chance(len(among)), one.value, one.low), default=None
    )


def attacks_of(arm: ArmResult, question: Question, observer: Observer = "server") -> list[Finding]:
    able = OBSERVERS[: OBSERVERS.index(observer) + 1]
    return [
        finding
        for finding in arm.findings
        if finding.question == question and finding.observer in able and not finding.is_baseline
    ]


def leaks_of(arm: ArmResult) -> list[Leak]:
    verdicts: dict[tuple[Question, Observer], Verdict | None] = {
        (finding.question, finding.observer): None
        for finding in arm.findings
        if not finding.is_baseline
    }
    verdicts |= {(cell.question, cell.observer): cell.verdict for cell in arm.cells}
    return [
        _leak(arm, question, observer, verdicts[question, observer])
        for question in QUESTIONS
        for observer in OBSERVERS
        if (question, observer) in verdicts
    ]


def _leak(arm: ArmResult, question: Question, observer: Observer, verdict: Verdict | None) -> Leak:
    findings = attacks_of(arm, question, observer)
    mains = readings(findings, MAIN_METRIC[question], "all", "groups")
    rates = readings(findings, RATE, "all", "groups") if question == "membership" else []
    clients = readings(findings, MAIN_METRIC[question], "client")
    main, rate, client = strongest(mains), strongest(rates), strongest(clients)
    if client and not client.beats_chance(len(clients)):
        client = None
    overall = mains + rates
    if client or any(one.beats_chance(len(overall)) for one in overall):
        level = Level.FOUND
    elif main is None:
        level = Level.NOT_TESTED
    elif verdict == "fail" or any(one.beats_chance() for one in (main, rate) if one):
        level = Level.POSSIBLE
    elif main.high > main.chance + _TELLING_MARGIN[main.metric] or _lacks_rate(question, rate):
        level = Level.UNCLEAR
    elif _is_partial(findings, observer):
        level = Level.PARTLY_TESTED
    else:
        level = Level.NOT_FOUND
    return Leak(question, observer, verdict, level, main, rate, client)


def _lacks_rate(question: Question, rate: Reading | None) -> bool:
    """An AUC near guessing can hide a few members who are fully exposed."""
    return question == "membership" and rate is None


def _is_partial(findings: Sequence[Finding], observer: Observer) -> bool:
    has_own = any(finding.observer == observer for finding in findings)
    return not has_own or any(finding.skipped for finding in findings)
