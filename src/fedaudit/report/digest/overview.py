"""The first screen: the verdict, what leaks to whom, and which defence to choose."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pydantic import JsonValue

from fedaudit.audit.results import AuditResult, Question, Verdict
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.report.digest.advice import advice, wreck_sentence
from fedaudit.report.digest.leaks import Leak, Level, Reading, leaks_of
from fedaudit.report.digest.sentences import leak_sentences, quoted
from fedaudit.report.digest.standing import Standing, defense_label, find_leak, in_focus
from fedaudit.report.figures import OF_100, number
from fedaudit.report.words import (
    METRICS,
    OBSERVER_NAMES,
    QUESTIONS,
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
class Statement:
    """What one observer learns, and any stronger ones who learn no more."""

    observers: tuple[Observer, ...]
    leak: Leak
    standing: Standing
    sentences: list[str]
    where: str
    """Which arm it is about, where the verdict rests on several."""

    @property
    def who(self) -> str:
        return capitalised(joined(OBSERVER_NAMES[observer] for observer in self.observers))

    @property
    def figure(self) -> Reading | None:
        return quoted(self.leak)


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
        found = [(leak, one) for one in focus if (leak := one.leak(question, observer))]
        if not found:
            continue
        leak, one = max(found, key=lambda pair: _gravity(pair[0]))
        last = statements[-1] if statements else None
        if last and last.standing is one and replace(last.leak, observer=observer) == leak:
            statements[-1] = replace(last, observers=(*last.observers, observer))
            continue
        lines = leak_sentences(leak, one.arm, result.group_name)
        lines[1:1] = _without_defence(leak, one)
        where = one.label if len(focus) > 1 else ""
        statements.append(Statement((observer,), leak, one, lines, where))
    return statements


def _gravity(leak: Leak) -> tuple[int, Level, float]:
    return SEVERITY[leak.verdict], leak.level, leak.main.value if leak.main else 0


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


def _cautions(result: AuditResult, focus: Sequence[Standing]) -> Iterator[str]:
    yield from [wreck_sentence(one) for one in focus if one.is_wrecked][:1]
    sources: dict[str, list[str]] = {}
    for one in focus:
        broken = [
            f"The {control.kind} control on {control.question} did not hold: {control.detail}"
            for control in one.arm.controls
            if not control.held
        ]
        for warning in (*broken, *one.arm.warnings):
            sources.setdefault(warning, []).append(one.label)
    for warning, labels in sources.items():
        others = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
        yield warning if len(labels) >= len(focus) else f"For {labels[0]}{others}: {warning}"
    yield from result.warnings
