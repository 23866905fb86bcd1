"""The page that an officer signs: what was audited, who learns what, and what to do next.

No attack's id, key of the spec or term of art stands on it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import Observer
from fedaudit.questions.question import Question
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import AuditResult
from fedaudit.report.content.arms import (
    Arms,
    ArmSummary,
    deciding_arms,
    observers_shown,
    questions_asked,
    worst_leak,
)
from fedaudit.report.content.leaks import Leak, Level, limit_of
from fedaudit.report.content.overview import Overview
from fedaudit.report.content.statements import plain_facts
from fedaudit.report.content.tables import Entry, TextTable
from fedaudit.report.formatting import SEVERITY, asking, capitalised, observer_name

Tone = Literal["fail", "pass", "inconclusive", "untested", "unjudged"]


@dataclass(frozen=True)
class Answer:
    text: str
    tone: Tone


NOT_TESTED = Answer("Not tested", "untested")
_LEAKS = {
    "fail": Answer("Leaks beyond the limit", "fail"),
    "inconclusive": Answer("Leaks, perhaps beyond the limit", "inconclusive"),
    "pass": Answer("Leaks, within the limit", "pass"),
    None: Answer("Leaks, and no limit is set", "inconclusive"),
}


@dataclass(frozen=True)
class FirstScreen:
    audited: str
    observers: Sequence[Observer]
    grid: Mapping[str, Sequence[Answer]]
    """For each question in plain words, an answer for each observer."""
    worst: Sequence[str]
    next_steps: Sequence[str]
    untested: str

    @property
    def columns(self) -> list[str]:
        return [capitalised(observer_name(observer)) for observer in self.observers]

    @property
    def table(self) -> TextTable:
        rows = [
            [Entry(question), *(Entry(answer.text) for answer in answers)]
            for question, answers in self.grid.items()
        ]
        return TextTable("Who learns what", ["Question", *self.columns], rows)


def first_screen_of(result: AuditResult, arms: Arms, overview: Overview) -> FirstScreen:
    focus, observers = deciding_arms(arms), observers_shown(arms)
    if _table(result, "federation").get("topology", "server") != "server" and not any(
        leak.observer == "server" for one in focus for leak in one.leaks
    ):
        observers.remove("server")
    questions = {one.name: one for one in (*QUESTIONS.values(), *questions_asked(focus))}.values()
    cheating = "" if "malicious-server" in observers else "a server that cheats, "
    return FirstScreen(
        " ".join(_audited(result, overview)),
        observers,
        {
            asking(question, result.group_name): [_cell(focus, question, who) for who in observers]
            for question in questions
        },
        _worst(result, focus, overview),
        [*_next_steps(result, focus), *overview.advice],
        f"Not tested either: {cheating}sites that work together, and the security of the machines.",
    )


def _table(result: AuditResult, name: str) -> Mapping[str, Any]:
    table = result.provenance.spec.get(name)
    return table if isinstance(table, dict) else {}


def _audited(result: AuditResult, overview: Overview) -> Iterator[str]:
    facts = result.provenance
    simulated = ", in a simulation" * (result.source == "simulation")
    yield f"{overview.subject}{simulated}."
    if (model := _table(result, "model").get("name")) and (data := _table(result, "data")):
        count = f"{plural(facts.training_records, 'record')} of " if facts.training_records else ""
        sites = f", at {plural(facts.clients, 'site')}" if facts.clients else ""
        source = re.sub(r"^<.*>$", "data given in Python", str(data.get("source")))
        yield f"The model is {model}, and the data is {count}{source}{sites}."
    if rounds := _table(result, "recording").get("rounds"):
        yield f"The run had {plural(rounds, 'round')}."
    if facts.date:
        yield f"Audited on {facts.date}."


def _cell(focus: Arms, question: Question, observer: Observer) -> Answer:
    if (worst := worst_leak(focus, question, observer)) is None:
        return Answer("Knows already", "unjudged") if observer in question.known_to else NOT_TESTED
    leak, one = worst
    if leak.verdict == "fail" or leak.level is Level.LEAK_FOUND:
        return _LEAKS[leak.verdict]
    if _other_leaks(one, question):
        return _LEAKS[None]
    own = (c for c in one.arm.cells if (c.question, c.observer) == (question.name, observer))
    if any(cell.rests_on_proof for cell in own):
        return Answer("Within the limit, by proof", "pass")
    if leak.level is Level.NOT_TESTED:
        return NOT_TESTED
    if leak.level is Level.NO_LEAK_FOUND and leak.verdict != "inconclusive":
        return Answer("No leak found", leak.verdict or "unjudged")
    if leak.verdict == "pass":
        return Answer("Within the limit", "pass")
    if leak.level is Level.PARTLY_TESTED:
        return Answer("Partly tested", "untested")
    return Answer("Cannot tell", "inconclusive")


def _other_leaks(one: ArmSummary, question: Question) -> list[str]:
    return [line for line in one.arm.warnings if line.startswith(question.leak_warnings)]


def _worst(result: AuditResult, focus: Arms, overview: Overview) -> list[str]:
    """Of the gravest statement on each question, that of the graver question first."""

    def gravity(leak: Leak) -> tuple[bool, bool, int, float]:
        excess = leak.main.value - leak.main.chance if leak.main else 0
        return (
            leak.verdict == "fail",
            leak.level is Level.LEAK_FOUND,
            SEVERITY[leak.verdict],
            excess,
        )

    tops = [
        max(topic.statements, key=lambda one: gravity(one.leak))
        for topic in overview.topics
        if topic.statements
    ]
    tops.sort(key=lambda one: gravity(one.leak), reverse=True)
    label = _table(result, "data").get("label")
    label = label if isinstance(label, str) else None
    facts = [plain_facts(one.leak, result.group_name, label) for one in tops]
    others = (
        own[:1]
        for one, own in zip(tops[1:], facts[1:], strict=True)
        if one.leak.level is Level.LEAK_FOUND
    )
    lines = [line for own in (*facts[:1], *others) for line in own]
    if lines and len(focus) > 1:
        lines[0] += f" That is for {tops[0].summary.label}."
    asked = questions_asked(focus)
    warned = (line for one in focus for question in asked for line in _other_leaks(one, question))
    return [*lines, *list(warned)[:1]]


def _next_steps(result: AuditResult, focus: Arms) -> Iterator[str]:
    if result.recommendation:
        return
    if result.verdict is None:
        yield "Agree on what may leak, and audit again with those limits."
    elif result.verdict == "pass":
        yield "Decide whether the limits suit your data, and whether what was not tested matters."
    elif result.verdict == "fail":
        yield _AFTER_A_FAIL[result.source]
    else:
        yield f"Do not take this for a pass. {_way_to_settle(result, focus)}"


_AFTER_A_FAIL = {
    "simulation": "Do not train on real records in this way.",
    "recording": "Treat the models and updates of this run as you treat the records themselves.",
    "model": "Do not release this model. Share it only as you would the records themselves.",
}


def _way_to_settle(result: AuditResult, focus: Arms) -> str:
    doubtful = [leak for one in focus for leak in one.leaks if leak.verdict == "inconclusive"]
    if any(not control.held for one in focus for control in one.arm.controls):
        return "Ask whoever ran the audit to find out why its check failed, and to run it again."
    for leak in doubtful:
        figures = (*leak.strongest.values(), *filter(None, (leak.worst_client, leak.worst_class)))
        if any(one.value > (limit_of(result.policy, one.metric) or 1) for one in figures):
            question = asking(leak.question, result.group_name)
            return f"For “{question}” an estimate lies beyond the limit, so plan as for a fail."
    if not doubtful or any(one.arm.gaps for one in focus):
        return "Part of the audit could not be done. The details say which part, and why."
    return "The sample is too small. Audit more records, or use a defence that comes with a proof."
