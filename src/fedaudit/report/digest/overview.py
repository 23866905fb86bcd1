"""The first screen: the verdict, what leaks to whom, and which defence to choose."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedaudit.data.naming import listing, plural
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.results import QUESTIONS, AuditResult, Question, Verdict
from fedaudit.report.digest.advice import advice, wreck_sentence
from fedaudit.report.digest.leaks import RATE, Leak, Level, limit_of, read, surest
from fedaudit.report.digest.sentences import higher_rate_sentence, leak_sentences
from fedaudit.report.digest.standing import Standing, defense_label, in_focus, said_of, worst_leak
from fedaudit.report.figures import number
from fedaudit.report.words import (
    AGAINST_POLICY,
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
# The unlearning game tells of this leak in a warning, as it is none of the question's figures.
_STILL_RECOGNISED = "The forgotten records can be recognised"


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
    meter: Meter | None
    where: str = ""
    """Which arm it is about, where the statements are about several."""

    @property
    def who(self) -> str:
        return capitalised(joined(OBSERVER_NAMES[observer] for observer in self.observers))

    @property
    def heading(self) -> str:
        verdict = f", {AGAINST_POLICY[self.leak.verdict]}" if self.leak.verdict else ""
        return f"{self.who}: {self.leak.level.words.lower()}{verdict}."

    @property
    def text(self) -> str:
        return " ".join([f"Worst for {self.where}."] * bool(self.where) + self.sentences)


@dataclass(frozen=True)
class Topic:
    question: Question
    asks: str
    statements: list[Statement]


@dataclass(frozen=True)
class Overview:
    verdict: Verdict | None
    headline: str
    alarms: list[str]
    """What undermines the verdict: a wrecked model, or a control that did not hold."""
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
    worst = {statement.standing for topic in topics for statement in topic.statements}
    subject = _subject(result, focus)
    if len(worst) > 1:
        topics = [
            replace(topic, statements=list(map(_placed, topic.statements))) for topic in topics
        ]
    elif worst and len(focus) > 1:
        subject += f". The worst is {worst.pop().label}"
    alarms = _alarms(focus)
    cautions = [*result.warnings, *said_of(focus, lambda one: one.arm.warnings)]
    cautions += said_of(focus, lambda one: _untold_gaps(result, one))
    return Overview(
        result.verdict,
        _headline(result, standings, focus),
        alarms,
        _scope(result, focus),
        [sentence(reason) for reason in result.reasons],
        subject,
        topics,
        [line for line in advice(result, standings) if line not in alarms],
        list(dict.fromkeys(map(sentence, cautions))),
    )


def first_few(lines: Sequence[str], shown: int, rest: str) -> list[str]:
    """`rest` says where to find those left out."""
    if len(lines) <= shown + 1:
        return list(lines)
    return [*lines[:shown], f"And {len(lines) - shown:,} more, {rest}."]


def _untold_gaps(result: AuditResult, one: Standing) -> list[str]:
    told = [*result.reasons, *result.warnings, *one.arm.warnings]
    return [gap for gap in one.arm.gaps if not any(gap in line for line in told)]


def _levels(standings: Sequence[Standing]) -> set[Level]:
    levels = {leak.level for one in standings for leak in one.leaks}
    if any(line.startswith(_STILL_RECOGNISED) for one in standings for line in one.arm.warnings):
        levels.add(Level.FOUND)
    return levels


def _headline(result: AuditResult, standings: Sequence[Standing], focus: Sequence[Standing]) -> str:
    levels = _levels(focus)
    if result.verdict == "fail":
        if any(leak.verdict == "fail" for one in focus for leak in one.leaks):
            return "It leaks more than the policy allows."
        return "The audit refutes what a defence claims."
    if result.verdict == "inconclusive":
        if Level.FOUND in levels:
            return "A leak was found, and this audit cannot tell whether the policy is met."
        return "This audit cannot tell whether the policy is met."
    if result.verdict == "pass":
        if any(one.damage for one in focus):
            return "The policy is met, but by a model that is of little use."
        if Level.FOUND in levels:
            return "The policy is met, although a leak was found."
        return "These attacks stayed within the policy."
    return _unjudged_headline(standings, focus)


def _unjudged_headline(standings: Sequence[Standing], focus: Sequence[Standing]) -> str:
    if not (levels := _levels(focus)):
        return "No question was asked, so only accuracy was measured."
    if Level.FOUND in levels:
        return "A leak was found."
    if leaking := [one.label for one in standings if Level.FOUND in _levels([one])]:
        return f"A leak was found, with {listing(leaking, 1)}."
    if _levels(standings) != {Level.NOT_FOUND} or any(map(_broken_controls, focus)):
        return "No leak was shown, and none was ruled out."
    if any(one.damage for one in focus):
        return "These attacks found no leak, but in a model that is of little use."
    return "These attacks found no leak."


def _scope(result: AuditResult, focus: Sequence[Standing]) -> str:
    if result.policy is None:
        return "No policy was set, so nothing was judged against a limit."
    questions = {leak.question for one in focus for leak in one.leaks}
    auc, rate, lead = (limit_of(result.policy, name) for name in ("auc", RATE, "asr_over_prior"))
    deeds = []
    if rate is not None and "membership" in questions:
        deeds.append(f"identify {number(100 * rate)} members in 100")
    if auc is not None and questions - {"unlearning"}:
        deeds.append(f"pick right {number(100 * auc)} times in 100 (AUC {number(auc)})")
    if lead is not None and "unlearning" in questions:
        deeds.append(f"beat guessing at forgotten labels by {number(100 * lead)} points")
    judged = {leak.observer for one in focus for leak in one.leaks if leak.verdict}
    names = [OBSERVER_NAMES[observer] for observer in OBSERVERS if observer in judged]
    who = "any observer" if len(names) == len(OBSERVERS) else joined(names, "or")
    return f"At most, the policy lets {who} {joined(deeds)}." if deeds and judged else ""


def _subject(result: AuditResult, focus: Sequence[Standing]) -> str:
    if result.source == "recording":
        counts = Counter(one.arm.verdict for one in focus)
        tally = [f"{counts[verdict]} {verdict}" for verdict in SEVERITY if verdict in counts]
        verdicts = "" if None in counts else f" ({', '.join(reversed(tally))})"
        return f"A recorded run, audited at {plural(len(focus), 'site')}{verdicts}"
    if len(focus) == 1:
        return f"The federation with {focus[0].label}"
    names = joined(dict.fromkeys(defense_label(one.arm) for one in focus))
    return f"The federation with {names}, in {len(focus)} settings"


def _statements(
    result: AuditResult, focus: Sequence[Standing], question: Question
) -> list[Statement]:
    statements: list[Statement] = []
    for observer in OBSERVERS:
        if (worst := worst_leak(focus, question, observer)) is None:
            continue
        leak, one = worst
        last = statements[-1] if statements else None
        elsewhere = _higher_rate(result, focus, leak)
        if (
            last
            and last.standing is one
            and replace(last.leak, observer=observer) == leak
            and _higher_rate(result, focus, last.leak) == elsewhere
        ):
            statements[-1] = replace(last, observers=(*last.observers, observer))
            continue
        lines = leak_sentences(leak, one, result.group_name) + elsewhere
        statements.append(Statement((observer,), leak, one, lines, _meter(result, leak)))
    return statements


def _higher_rate(result: AuditResult, focus: Sequence[Standing], shown: Leak) -> list[str]:
    """The arm with the highest AUC need not be the one that exposes the most members."""
    others = ((one, one.leak(shown.question, shown.observer)) for one in focus)
    rates = [(one, leak.rate) for one, leak in others if leak and leak.rate]
    rate = surest(rate for _, rate in rates)
    if rate is None or rate.low <= max(shown.rate.value if shown.rate else 0, rate.chance):
        return []
    where = next(one.label for one, own in rates if own is rate)
    return [higher_rate_sentence(rate, where, result.group_name)]


def _placed(statement: Statement) -> Statement:
    return replace(statement, where=statement.standing.label)


def _meter(result: AuditResult, leak: Leak) -> Meter | None:
    if (shown := leak.lead) is None:
        return None
    limit = limit_of(result.policy, shown.metric) if leak.verdict else None
    if (success := read(shown.finding, None, "asr")) is None:
        return Meter(shown.value, shown.low, shown.high, shown.chance, limit)
    prior = success.value - shown.value
    limit = None if limit is None else prior + limit
    return Meter(success.value, success.low, success.high, prior, limit)


def _alarms(focus: Sequence[Standing]) -> list[str]:
    wrecks = [wreck_sentence(one) for one in focus if one.is_wrecked]
    # One wreck among the settings of a sweep is part of the trade-off, and the advice names it.
    is_general = len(wrecks) == len(focus) or all(one.arm.verdict == "pass" for one in focus)
    broken = first_few(said_of(focus, _broken_controls), 1, "under Controls")
    return [*wrecks[:1], *broken] if is_general else broken


def _broken_controls(one: Standing) -> list[str]:
    return [
        f"The {control.kind} control for {control.question} did not hold."
        for control in one.arm.controls
        if not control.held
    ]
