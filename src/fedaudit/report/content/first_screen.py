"""The page that an officer signs: what was audited, who learns what, and what to do next.

No attack's id, key of the spec or term of art stands on it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fedaudit.audit.evidence import Leak, unseen_leaks
from fedaudit.audit.measurements import limit_of
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import Observer
from fedaudit.questions.question import Question
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Answer, AuditResult
from fedaudit.report.content.arms import (
    Arms,
    deciding_arms,
    defense_label,
    failed_controls,
    is_proven,
    observers_shown,
    questions_asked,
    worst_leak,
)
from fedaudit.report.content.overview import Overview
from fedaudit.report.content.proofs import Proven, proven_of
from fedaudit.report.content.statements import plain_facts
from fedaudit.report.content.tables import Entry, TextTable
from fedaudit.report.formatting import SEVERITY, asking, capitalised, joined, observer_name

Tone = Literal["fail", "proven", "pass", "inconclusive", "untested", "unjudged"]


@dataclass(frozen=True)
class GridCell:
    text: str
    tone: Tone


ANSWERS: dict[Answer, GridCell] = {
    "beyond-limit": GridCell("Leaks beyond the limit", "fail"),
    "leak-unsettled": GridCell("Leaks, perhaps beyond the limit", "inconclusive"),
    "leak-within-limit": GridCell("Leaks, within the limit", "pass"),
    "leak-unjudged": GridCell("Leaks, and no limit is set", "inconclusive"),
    "proven": GridCell("Within the limit, by proof", "proven"),
    "epsilon-accepted": GridCell("Accepted by proof of its ε", "pass"),
    "not-broken": GridCell("No leak found", "pass"),
    "within-limit": GridCell("Within the limit", "pass"),
    "partly-tested": GridCell("Partly tested", "untested"),
    "cannot-tell": GridCell("Cannot tell", "inconclusive"),
    "not-tested": GridCell("Not tested", "untested"),
}


@dataclass(frozen=True)
class FirstScreen:
    audited: str
    observers: Sequence[Observer]
    grid: Mapping[str, Sequence[GridCell]]
    """For each question that was asked, in plain words, an answer for each observer."""
    unasked: Sequence[str]
    worst: Sequence[str]
    next_steps: Sequence[str]
    untested: str
    proven: Proven

    @property
    def columns(self) -> list[str]:
        return [capitalised(observer_name(observer)) for observer in self.observers]

    @property
    def table(self) -> TextTable:
        rows = [
            [Entry(question), *(Entry(answer.text) for answer in answers)]
            for question, answers in self.grid.items()
        ]
        caption = f"Not tested: {' '.join(self.unasked)}" if self.unasked else ""
        return TextTable("Who learns what", ["Question", *self.columns], rows, caption)


def first_screen_of(result: AuditResult, arms: Arms, overview: Overview) -> FirstScreen:
    focus, observers = deciding_arms(arms), observers_shown(arms)
    if _table(result, "federation").get("topology", "server") != "server" and not any(
        leak.observer == "server" for one in focus for leak in one.leaks
    ):
        observers.remove("server")
    questions = questions_asked(focus)
    return FirstScreen(
        " ".join(_audited(result, overview)),
        observers,
        {
            asking(question, result.group_name): [_cell(focus, question, who) for who in observers]
            for question in questions
        },
        [asking(one, result.group_name) for one in QUESTIONS.values() if one not in questions],
        _worst(result, focus, overview),
        [*_next_steps(result, focus), *overview.advice],
        _untested(result, observers),
        proven_of(result, focus),
    )


def _untested(result: AuditResult, observers: Sequence[Observer]) -> str:
    risks = [] if "malicious-server" in observers else ["a server that cheats"]
    colluders = _table(result, "federation").get("colluders")
    if result.source != "simulation" or not colluders:
        risks.append("sites that work together")
    return f"Not tested either: {joined([*risks, 'the security of the machines'])}."


def _table(result: AuditResult, name: str) -> Mapping[str, Any]:
    table = result.provenance.spec.get(name)
    return table if isinstance(table, dict) else {}


def _audited(result: AuditResult, overview: Overview) -> Iterator[str]:
    facts = result.provenance
    yield f"{overview.subject}{', in a simulation' if result.source == 'simulation' else ''}."
    model, data = _table(result, "model").get("name"), _table(result, "data")
    if model and "source" in data:
        count = f"{plural(facts.training_records, 'record')} of " if facts.training_records else ""
        sites = f", at {plural(facts.clients, 'site')}" if facts.clients else ""
        source = re.sub(r"^<.*>$", "data given in Python", str(data["source"]))
        yield f"The model is {model}, and the data is {count}{source}{sites}."
    elif model:
        kind = f", and the records are {facts.data_kind}" if facts.data_kind else ""
        yield f"The model is {model}{kind}."
    if rounds := _table(result, "recording").get("rounds"):
        defenses = dict.fromkeys(defense_label(arm) for arm in result.arms if arm.cells)
        used = f", with {joined(defenses, 'or')}" if defenses else ""
        yield f"The run had {plural(rounds, 'round')}{used}."
    if facts.date:
        yield f"Audited on {facts.date}."


def _cell(focus: Arms, question: Question, observer: Observer) -> GridCell:
    if (worst := worst_leak(focus, question, observer)) is None:
        knows = observer in question.known_to
        return GridCell("Knows already", "unjudged") if knows else ANSWERS["not-tested"]
    leak, _ = worst
    shown = ANSWERS[leak.answer]
    return replace(shown, tone="unjudged") if shown.tone == "pass" and not leak.verdict else shown


def _worst(result: AuditResult, focus: Arms, overview: Overview) -> list[str]:
    """Return each question's worst finding, the most serious first."""

    def gravity(leak: Leak) -> tuple[bool, bool, int, float]:
        excess = leak.main.value - leak.main.chance if leak.main else 0
        return (
            leak.verdict == "fail",
            leak.level == "leak-found",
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
        if one.leak.level == "leak-found"
    )
    lines = [line for own in (*facts[:1], *others) for line in own]
    if lines and len(focus) > 1:
        lines[0] += f" That is for {tops[0].summary.label}."
    if lines and is_proven(focus):
        lines.insert(0, "No attack disproved the guarantee.")
    warned = (line for one in focus for line in unseen_leaks(one.arm))
    return [*lines, *list(warned)[:1]]


def _next_steps(result: AuditResult, focus: Arms) -> Iterator[str]:
    if result.recommendation:
        return
    if result.verdict is None:
        yield "Agree on what may leak, and audit again with those limits."
    elif result.verdict == "pass":
        if not is_proven(focus):
            yield "Decide whether the limits suit your data, and whether the untested risks matter."
            return
        yield "Decide whether the limits suit your data, and whether the assumptions hold."
        if result.source == "simulation":
            yield "Then deploy the defence, and verify the real run at each site."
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
    if any(failed_controls(one.arm) for one in focus):
        return "Ask whoever ran the audit to find out why its check failed, and to run it again."
    for leak in doubtful:
        figures = (*leak.strongest.values(), *filter(None, (leak.worst_client, leak.worst_class)))
        if any(one.value > (limit_of(result.policy, one.metric) or 1) for one in figures):
            question = asking(leak.question, result.group_name)
            return f"For “{question}” an estimate lies beyond the limit, so plan as for a fail."
    obstacles = [c for one in focus for c in one.arm.checks if c.message in one.arm.gaps]
    if doubtful and obstacles and all(check.waivable for check in obstacles):
        return (
            "The attacks may be too weak here. Mend what the details name, or train with a proof."
        )
    if not doubtful or any(one.arm.gaps for one in focus):
        return "Part of the audit could not be done. The details say which part, and why."
    return "The sample is too small. Audit more records, or use a defence that comes with a proof."
