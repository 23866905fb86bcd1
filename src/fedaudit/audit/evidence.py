"""How evident a leak is to each observer, whatever the limits, and each cell's answer.

The driver stores both in the cells. They describe a verdict, and never change one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

from fedaudit.audit.measurements import (
    Limits,
    Measurement,
    Scope,
    attack_findings,
    gated_metrics,
    limit_of,
    measurements,
    questions_in,
    strongest,
    surest,
)
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.question import Question
from fedaudit.questions.results import (
    Answer,
    ArmResult,
    AuditResult,
    Cell,
    EvidenceLevel,
    Verdict,
)

LEVELS: tuple[EvidenceLevel, ...] = get_args(EvidenceLevel)
_LEAKS: dict[Verdict | None, Answer] = {
    "fail": "beyond-limit",
    "inconclusive": "leak-unsettled",
    "pass": "leak-within-limit",
    None: "leak-unjudged",
}


@dataclass(frozen=True)
class Leak:
    """One question for one observer, who can also run the attacks of every weaker one."""

    question: Question
    observer: Observer
    verdict: Verdict | None
    level: EvidenceLevel
    answer: Answer
    bounds: Mapping[str, float]
    """The most that any attack can score, by metric, if a guarantee covers the cell."""
    strongest: Mapping[str, Measurement]
    """The highest figure for records or whole groups, by the id of each limited metric."""
    leading: Measurement | None = None
    """The strongest figure that tells the reader most."""
    worst_client: Measurement | None = None
    """Set only if it shows what the figures for everyone do not."""
    worst_class: Measurement | None = None
    too_wide: Measurement | None = None
    """A figure whose interval keeps a leak from being ruled out."""

    @property
    def main(self) -> Measurement | None:
        return self.strongest.get(self.question.main_metric.id)


def with_answers(result: AuditResult) -> AuditResult:
    """Return the result with the evidence and the answer of each cell that lacks them."""
    questions = questions_in(result)

    def answered(arm: ArmResult) -> ArmResult:
        leaks = {(x.question.name, x.observer): x for x in leaks_of(arm, questions, result.policy)}
        cells = [
            cell.model_copy(update={"evidence": leak.level, "answer": leak.answer})
            for cell in arm.cells
            for leak in [leaks[cell.question, cell.observer]]
        ]
        return arm.model_copy(update={"cells": cells})

    return result.model_copy(update={"arms": list(map(answered, result.arms))})


def leaks_of(arm: ArmResult, questions: Iterable[Question], policy: Limits) -> list[Leak]:
    """Return each cell of an arm with the figures behind it. A stored answer stands as it is."""
    cells = {
        (one.question, one.observer): Cell(
            question=one.question, observer=one.observer, verdict=None
        )
        for one in arm.findings
        if not one.is_baseline
    }
    cells |= {(cell.question, cell.observer): cell for cell in arm.cells}
    return [
        _leak(arm, question, cells[question.name, observer], policy)
        for question in questions
        for observer in OBSERVERS
        if (question.name, observer) in cells
    ]


def unseen_leaks(arm: ArmResult) -> list[str]:
    """Return the messages on leaks that no limit measures."""
    return [c.message for c in arm.checks if c.kind == "unseen-leak" and c.outcome == "failed"]


def missed_planted_leak(arm: ArmResult, question: Question) -> bool:
    own = (control for control in arm.controls if control.question == question.name)
    return any(control.kind == "positive" and not control.held for control in own)


def _leak(arm: ArmResult, question: Question, cell: Cell, policy: Limits) -> Leak:
    observer, verdict = cell.observer, cell.verdict
    findings, metrics = attack_findings(arm, question, observer), gated_metrics(question)
    found = {metric.id: measurements(findings, metric, "all", "groups") for metric in metrics}
    best = {key: top for key, each in found.items() if (top := strongest(each))}
    if (main := best.get(question.main_metric.id)) is None:
        return Leak(
            question, observer, verdict, *_stored_or(arm, cell, "not-tested"), cell.bounds, {}
        )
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
    level: EvidenceLevel
    if is_evident or client or worst_class or (is_unrated and verdict == "fail"):
        level = "leak-found"
    elif verdict == "fail" or any(one.beats_chance() for one in best.values()):
        level = "possible-leak"
    elif missed_planted_leak(arm, question) or (
        main.score.chance >= 1 - margin and verdict != "pass"
    ):
        level = "not-tested"
    elif is_unrated:
        level = "no-chance-level-known"
    elif (wide := strongest(one for one in mains if one.high > one.chance + margin)) or any(
        metric.phrases.if_unresolved and metric.id not in best for metric in metrics
    ):
        level = "too-few-samples-to-tell"
    else:
        is_barred = any(
            c.outcome == "failed" and c.bars(cell.question, observer) for c in arm.checks
        )
        is_partial = any(one.skipped for one in findings) or (is_barred and verdict != "pass")
        level = "partly-tested" if is_partial else "no-leak-found"
    # The plainest figure leads, unless that would hide what another shows.
    leading = max(best.values(), key=lambda one: (is_over(one), one.beats_chance(len(mains))))
    told = _stored_or(arm, cell, level)
    return Leak(
        question, observer, verdict, *told, cell.bounds, best, leading, client, worst_class, wide
    )


def _stored_or(arm: ArmResult, cell: Cell, level: EvidenceLevel) -> tuple[EvidenceLevel, Answer]:
    return cell.evidence or level, cell.answer or _answer(arm, cell, level)


def _answer(arm: ArmResult, cell: Cell, level: EvidenceLevel) -> Answer:
    if cell.rests_on_proof:
        return "proven" if cell.is_bounded else "epsilon-accepted"
    if cell.verdict == "fail" or level == "leak-found":
        return _LEAKS[cell.verdict]
    unseen = (c for c in arm.checks if c.kind == "unseen-leak" and c.outcome == "failed")
    if any(check.bars(cell.question, cell.observer) for check in unseen):
        return "leak-unsettled" if cell.verdict == "inconclusive" else "leak-unjudged"
    if level == "not-tested":
        return "not-tested"
    if level == "no-leak-found" and cell.verdict != "inconclusive":
        return "not-broken"
    if cell.verdict == "pass":
        return "within-limit"
    return "partly-tested" if level == "partly-tested" else "cannot-tell"
