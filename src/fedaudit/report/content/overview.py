"""The verdict in words, what leaks to whom, and which defence to choose."""

from collections import Counter
from dataclasses import dataclass, replace

from fedaudit.audit.evidence import unseen_leaks
from fedaudit.audit.measurements import gated_metrics, limit_of
from fedaudit.data.naming import listing, plural
from fedaudit.questions.results import AuditResult, EvidenceLevel, Verdict
from fedaudit.report.content.advice import advice, wreck_sentence
from fedaudit.report.content.arms import (
    Arms,
    ArmSummary,
    deciding_arms,
    defense_label,
    failed_controls,
    is_proven,
    merged_lines,
    observers_shown,
    questions_asked,
)
from fedaudit.report.content.statements import Statement, statements_of
from fedaudit.report.formatting import (
    SEVERITY,
    asking,
    capitalised,
    first_few,
    group_noun,
    joined,
    number,
    observer_name,
    sentence,
)

PASS_MEANS = (
    "A pass means only that these attacks stayed within the limits. It is no guarantee: "
    "another attack may do better."
)
_PROOF_MEANS = (
    "This pass is proven. It holds against any attack, tried or not, as long as the assumptions "
    "of the guarantee hold."
)
_BROKEN = {
    "negative": "A check of the audit itself failed: it found a leak where there can be none.",
    "positive": "A check of the audit itself failed: it missed a leak that was planted.",
    "fit": "A check of the audit itself failed: the run does not fit its description.",
}


@dataclass(frozen=True)
class Topic:
    """One question, in plain words, with its answers."""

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
    worth: str
    """What a pass is worth here."""

    @property
    def title(self) -> str:
        return capitalised(self.verdict or "no verdict")


def overview_of(result: AuditResult, arms: Arms) -> Overview:
    focus = deciding_arms(arms)
    topics = [
        Topic(asking(question, result.group_name), statements_of(result, focus, question))
        for question in questions_asked(focus)
    ]
    worst = {statement.summary for topic in topics for statement in topic.statements}
    subject = _subject(result, focus)
    if len(worst) > 1:
        for topic in topics:
            topic.statements[:] = [
                replace(one, where=one.summary.label) for one in topic.statements
            ]
    elif worst and sum(bool(one.arm.findings) for one in focus) > 1:
        subject += f". The worst is {worst.pop().label}"
    alarms = _alarms(focus)
    cautions = [*result.warnings, *merged_lines(focus, lambda one: one.arm.warnings)]
    cautions += merged_lines(focus, lambda one: _untold_gaps(result, one))
    return Overview(
        result.verdict,
        _headline(result, focus) + _left_out(result, focus)
        if result.verdict
        else _unjudged_headline(arms, focus),
        alarms,
        _scope(result, focus),
        [sentence(reason) for reason in result.reasons],
        subject,
        topics,
        [line for line in advice(result, arms) if line not in alarms],
        list(dict.fromkeys(map(sentence, cautions))),
        _worth(focus) if result.verdict == "pass" else PASS_MEANS,
    )


def _worth(focus: Arms) -> str:
    if is_proven(focus):
        return _PROOF_MEANS
    if any(cell.rests_on_proof for one in focus for cell in one.arm.cells):
        return (
            "Only the cells marked “by proof” rest on a guarantee. Elsewhere a pass means that "
            "these attacks stayed within the limits, and another attack may do better."
        )
    return PASS_MEANS


def _untold_gaps(result: AuditResult, one: ArmSummary) -> list[str]:
    told = [*result.reasons, *result.warnings, *one.arm.warnings]
    return [gap for gap in one.arm.gaps if not any(gap in line for line in told)]


def _levels(arms: Arms) -> set[EvidenceLevel]:
    levels = {leak.level for one in arms for leak in one.leaks}
    return levels | {"leak-found"} if _warns_of_a_leak(arms) else levels


def _warns_of_a_leak(arms: Arms) -> bool:
    return any(unseen_leaks(one.arm) for one in arms)


def _headline(result: AuditResult, focus: Arms) -> str:
    is_leaking = "leak-found" in _levels(focus)
    if result.verdict == "fail":
        if any(leak.verdict == "fail" for one in focus for leak in one.leaks):
            return "It leaks more than the policy allows."
        return "The audit refutes what a defence claims."
    if result.verdict == "inconclusive":
        opening = "A leak was found, and this" if is_leaking else "This"
        return f"{opening} audit cannot tell whether the policy is met."
    if all(one.damage for one in focus) or any(one.is_wrecked for one in focus):
        return "The policy is met, but by a model that is of little use."
    if is_proven(focus) and _is_all_judged(focus):
        return "No attack can exceed the limits of the policy."
    if is_leaking:
        return (
            "What leaks stays within the limits of the policy."
            if _is_all_judged(focus)
            else "The policy is met, and it sets no limit on a leak that was found."
        )
    return "These attacks stayed within the policy."


def _left_out(result: AuditResult, focus: Arms) -> str:
    if not any(one.arm.failed("shared-people") for one in focus):
        return ""
    person = group_noun(result.group_name) if result.group_name else "person"
    return f" That does not cover any {person} who has records at several sites."


def _is_all_judged(focus: Arms) -> bool:
    leaks = (leak for one in focus for leak in one.leaks if leak.level == "leak-found")
    return all(leak.verdict for leak in leaks) and not _warns_of_a_leak(focus)


def _unjudged_headline(arms: Arms, focus: Arms) -> str:
    if not (levels := _levels(focus)):
        measured = joined(dict.fromkeys(one.utility.name for one in arms))
        return f"No question was asked, so only {measured} was measured."
    if "leak-found" in levels:
        return "A leak was found."
    if leaking := [one.label for one in arms if "leak-found" in _levels([one])]:
        return f"A leak was found, with {listing(leaking, 1)}."
    if _levels(arms) != {"no-leak-found"} or any(map(_broken_controls, focus)):
        return "No leak was shown, and none was ruled out."
    if any(one.damage for one in focus):
        return "These attacks found no leak, but in a model that is of little use."
    return "These attacks found no leak."


def _scope(result: AuditResult, focus: Arms) -> str:
    if result.policy is None:
        return "No policy was set, so nothing was judged against a limit."
    measured = {key for one in focus for finding in one.arm.findings for key in finding.metrics}
    allowed = dict.fromkeys(
        metric.phrases.allowed.format(
            title=metric.title, limit=number(limit), limit_count=number(100 * limit)
        )
        for question in questions_asked(focus)
        for metric in gated_metrics(question)
        if metric.id in measured or metric is question.main_metric
        if (limit := limit_of(result.policy, metric)) is not None
    )
    judged = {leak.observer for one in focus for leak in one.leaks if leak.verdict}
    shown = observers_shown(focus)
    names = [observer_name(observer) for observer in shown if observer in judged]
    who = "any observer" if len(names) == len(shown) else joined(names, "or")
    return f"At most, the policy lets {who} {joined(allowed)}." if allowed and judged else ""


def _subject(result: AuditResult, focus: Arms) -> str:
    if result.source == "recording":
        absent = [one.label for one in focus if one.arm.failed("site-result")]
        counts = Counter(one.arm.verdict for one in focus if not one.arm.failed("site-result"))
        tally = [f"{counts[verdict]} {verdict}" for verdict in SEVERITY if verdict in counts]
        verdicts = "" if None in counts else f" ({', '.join(reversed(tally))})"
        sites = f"{plural(len(focus), 'site')}{verdicts}"
        if absent:
            sites = (
                f"{len(focus) - len(absent)} of {sites}, with no result from {listing(absent, 4)}"
            )
        return f"A recorded run, audited at {sites}"
    if result.source == "model":
        return "A finished model"
    if (advised := result.recommendation) and (advised.federation or advised.defense):
        return "The federation after the change that is recommended here"
    if len(focus) == 1:
        return f"The federation with {focus[0].label}"
    names = joined(dict.fromkeys(defense_label(one.arm) for one in focus))
    return f"The federation with {names}, in {len(focus)} settings"


def _alarms(focus: Arms) -> list[str]:
    wrecks = [wreck_sentence(one) for one in focus if one.is_wrecked]
    # One wreck among the settings of a sweep is part of the trade-off, and the advice names it.
    is_general = len(wrecks) == len(focus) or all(one.arm.verdict == "pass" for one in focus)
    broken = first_few(merged_lines(focus, _broken_controls), 1, "under Controls")
    return [*wrecks[:1], *broken] if is_general else broken


def _broken_controls(one: ArmSummary) -> list[str]:
    return [_BROKEN[control.kind] for control in failed_controls(one.arm)]
