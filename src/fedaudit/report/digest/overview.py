"""The first screen: the verdict, what leaks to whom, and which defence to choose."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pydantic import JsonValue

from fedaudit.audit.results import QUESTIONS, AuditResult, Question, Verdict
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.report.digest.advice import advice, wreck_sentence
from fedaudit.report.digest.leaks import Leak, Level, leaks_of, read
from fedaudit.report.digest.sentences import leak_sentences, quoted
from fedaudit.report.digest.standing import (
    Standing,
    defense_label,
    find_leak,
    in_focus,
    said_of,
    worst_leak,
)
from fedaudit.report.figures import OF_100, number
from fedaudit.report.words import (
    METRICS,
    OBSERVER_NAMES,
    SEVERITY,
    asking,
    capitalised,
    joined,
    sentence,
)

PASS_MEANS = (
    "A pass means only that these attacks stayed within the limits. It is no guarantee: "
    "another attack may do better."
)


@dataclass(frozen=True)
class Meter:
    """The figure in a statement's first sentence, on its scale from 0 to 1."""

    value: float
    low: float
    high: float
    guessing: float
    limit: float | None


@dataclass(frozen=True)
class Statement:
    """What one observer learns, and any stronger ones who learn no more."""

    observers: tuple[Observer, ...]
    leak: Leak
    standing: Standing
    sentences: list[str]
    where: str
    """Which arm it is about, where the verdict rests on several."""
    meter: Meter | None

    @property
    def who(self) -> str:
        return capitalised(joined(OBSERVER_NAMES[observer] for observer in self.observers))


@dataclass(frozen=True)
class Topic:
    question: Question
    asks: str
    statements: list[Statement]


@dataclass(frozen=True)
class Overview:
    verdict: Verdict | None
    headline: str
    scope: str
    """What was judged, and against which limits."""
    reasons: list[str]
    subject: str
    """Which arms the topics describe."""
    topics: list[Topic]
    advice: list[str]
    cautions: list[str]

    @property
    def title(self) -> str:
        return capitalised(self.verdict or "no verdict")


def overview_of(result: AuditResult, standings: Sequence[Standing]) -> Overview:
    focus = in_focus(standings)
    topics = [
        Topic(question, asking(question, result.group_name), statements)
        for question in QUESTIONS
        if (statements := _statements(result, focus, question))
    ]
    recommended = advice(result, standings)
    cautions = dict.fromkeys(map(sentence, _cautions(result, focus)))
    return Overview(
        result.verdict,
        _headline(result, focus, topics),
        _scope(result, focus),
        [sentence(reason) for reason in result.reasons],
        _subject(result, focus),
        topics,
        [line for line in recommended if line not in cautions],
        list(cautions),
    )


def limit_of(policy: Mapping[str, JsonValue] | None, metric: str) -> float | None:
    limit = (policy or {}).get(f"max_{metric}")
    return limit if isinstance(limit, int | float) and limit < 1 else None


def first_few(lines: Sequence[str], shown: int, rest: str) -> list[str]:
    """`rest` says where to find those left out."""
    if len(lines) <= shown + 1:
        return list(lines)
    return [*lines[:shown], f"And {len(lines) - shown:,} more, {rest}."]


def _headline(result: AuditResult, focus: Sequence[Standing], topics: Sequence[Topic]) -> str:
    levels = {statement.leak.level for topic in topics for statement in topic.statements}
    if result.verdict == "fail":
        return "It leaks more than the policy allows." if result.policy else "A claim is refuted."
    if result.verdict == "inconclusive":
        return "This audit cannot tell whether the policy is met."
    if result.verdict == "pass":
        if any(one.damage for one in focus):
            return "The policy is met, but by a model that is of little use."
        if Level.FOUND in levels:
            return "The policy is met, although a leak was found."
        return "These attacks stayed within the policy."
    if not levels:
        return "No question was asked, so only accuracy was measured."
    if Level.FOUND in levels:
        return "A leak was found."
    if levels == {Level.NOT_FOUND}:
        return "These attacks found no leak."
    return "No leak was shown, and none was ruled out."


def _scope(result: AuditResult, focus: Sequence[Standing]) -> str:
    if result.policy is None:
        return "No policy was set, so nothing was judged against a limit."
    questions = {leak.question for one in focus for leak in one.leaks}
    applies = {
        "auc": bool(questions - {"unlearning"}),
        "tpr_at_1pct_fpr": "membership" in questions,
        "asr_over_prior": "unlearning" in questions,
    }
    limits = [
        f"{METRICS[metric].title} up to "
        + (f"{number(100 * limit)}%" if metric.startswith("tpr") else number(limit))
        for metric, is_used in applies.items()
        if is_used and (limit := limit_of(result.policy, metric)) is not None
    ]
    judged = {leak.observer for one in focus for leak in one.leaks if leak.verdict}
    against = joined(OBSERVER_NAMES[observer] for observer in OBSERVERS if observer in judged)
    if not limits or not judged:
        return ""
    return f"The policy allows {joined(limits)}, for {against}."


def _subject(result: AuditResult, focus: Sequence[Standing]) -> str:
    if result.source == "recording":
        counts = Counter(one.arm.verdict for one in focus)
        tally = [f"{counts[verdict]} {verdict}" for verdict in SEVERITY if verdict in counts]
        verdicts = "" if None in counts else f" ({', '.join(reversed(tally))})"
        return f"A recorded run, audited at {plural(len(focus), 'site')}{verdicts}"
    if len(focus) == 1:
        return f"The federation with {focus[0].label}"
    names = joined(dict.fromkeys(defense_label(one.arm) for one in focus))
    return f"The federation with {names}, at the worst of {len(focus)} settings"


def _statements(
    result: AuditResult, focus: Sequence[Standing], question: Question
) -> list[Statement]:
    statements: list[Statement] = []
    for observer in OBSERVERS:
        if (worst := worst_leak(focus, question, observer)) is None:
            continue
        leak, one = worst
        last = statements[-1] if statements else None
        if last and last.standing is one and replace(last.leak, observer=observer) == leak:
            statements[-1] = replace(last, observers=(*last.observers, observer))
            continue
        lines = leak_sentences(leak, one.arm, result.group_name)
        lines[1:1] = _without_defence(leak, one)
        where = one.label if len(focus) > 1 else ""
        statements.append(Statement((observer,), leak, one, lines, where, _meter(result, leak)))
    return statements


def _meter(result: AuditResult, leak: Leak) -> Meter | None:
    if (shown := quoted(leak)) is None:
        return None
    limit = limit_of(result.policy, shown.metric) if leak.verdict else None
    if (success := read(shown.finding, None, "asr")) is None:
        return Meter(shown.value, shown.low, shown.high, shown.chance, limit)
    prior = success.value - shown.value
    limit = None if limit is None else prior + limit
    return Meter(success.value, success.low, success.high, prior, limit)


def _without_defence(leak: Leak, one: Standing) -> list[str]:
    shown = quoted(leak)
    if one.undefended is None or shown is None:
        return []
    before = find_leak(leaks_of(one.undefended), leak.question, leak.observer)
    reading = before and (before.rate if shown is leak.rate else before.main)
    if reading is None or (reading.part is None) != (shown.part is None):
        return []
    success = reading.finding.metrics.get("asr")
    return [f"With no defence it is {OF_100.value(success.value if success else reading.value)}."]


def _cautions(result: AuditResult, focus: Sequence[Standing]) -> list[str]:
    wrecks = [wreck_sentence(one) for one in focus if one.is_wrecked]
    return [*wrecks[:1], *said_of(focus, _warnings), *result.warnings]


def _warnings(one: Standing) -> list[str]:
    broken = [
        f"The {control.kind} control on {control.question} did not hold: {control.detail}"
        for control in one.arm.controls
        if not control.held
    ]
    return [*broken, *one.arm.warnings]
