"""The officer's table: each test that the regulator names, with what was run and what it showed."""

from fedaudit.audit.evidence import LEVELS, Leak
from fedaudit.audit.measurements import attack_findings, measurements, strongest
from fedaudit.data.naming import listing, plural
from fedaudit.questions.opinion import (
    EXFILTRATION,
    EXFILTRATION_CHECKS,
    OPINION,
    OPINION_TESTS,
    OpinionTest,
)
from fedaudit.questions.results import AuditResult, Finding
from fedaudit.report.content.arms import Arms, merged_lines, questions_asked, worst_leak
from fedaudit.report.content.first_screen import ANSWERS
from fedaudit.report.content.statements import statement_of
from fedaudit.report.content.tables import Entry, TextTable
from fedaudit.report.formatting import (
    SEVERITY,
    first_few,
    joined,
    observer_name,
    person_noun,
)

_NOT_RUN = Entry("Not run")
_CAPTION = (
    f"These are the tests named in {OPINION}. A test is evidence against its own attacks only. "
    "This table is no legal assessment, and makes no claim of compliance."
)


def officer_table(result: AuditResult, arms: Arms) -> TextTable:
    """Return a row for each test, in the Opinion's order, about the worst of these arms."""
    person = person_noun(result.group_name)
    rows = [
        [Entry(test.name, note=test.meaning.format(unit=person)), *_outcome(result, arms, test)]
        for test in OPINION_TESTS
    ]
    name, meaning = EXFILTRATION
    rows.insert(2, [Entry(name, note=meaning), *_what_left(result, arms)])
    return TextTable(
        "The tests that a regulator expects", ["Test", "What was run", "Result"], rows, _CAPTION
    )


def _outcome(result: AuditResult, arms: Arms, test: OpinionTest) -> list[Entry]:
    question = next((one for one in questions_asked(arms) if one.name == test.question), None)
    if question is None:
        return [_NOT_RUN, Entry(f"It was not asked. Add [{test.question}] to the spec.")]
    findings = [
        finding
        for one in arms
        for finding in attack_findings(one.arm, question)
        if finding.observer in test.observers and test.metric in finding.metrics
    ]
    leaks = [found[0] for who in test.observers if (found := worst_leak(arms, question, who))]
    leak = max(leaks, key=_gravity, default=None)
    if leak is None or not findings:
        return [_NOT_RUN, _why_not(arms, test, is_proven=bool(leak and leak.answer == "proven"))]
    metric = next(one for one in question.metrics if one.id == test.metric)
    best = strongest(measurements(findings, metric, "all", "groups"))
    figure = statement_of(best, result.group_name) if best else ""
    return [_attacks(findings), Entry(ANSWERS[leak.answer].text, note=figure, verdict=leak.verdict)]


def _gravity(leak: Leak) -> tuple[bool, bool, int, bool, int]:
    """Rank a leak that the policy does not judge above any pass."""
    is_open = leak.answer in ("leak-unsettled", "leak-unjudged")
    is_unproven, level = leak.answer != "proven", LEVELS.index(leak.level)
    return leak.verdict == "fail", is_open, SEVERITY[leak.verdict], is_unproven, level


def _attacks(findings: list[Finding]) -> Entry:
    names = list(dict.fromkeys(finding.attack for finding in findings))
    observers = dict.fromkeys(observer_name(finding.observer) for finding in findings)
    return Entry(f"{plural(len(names), 'attack')}, by {joined(observers)}", note=listing(names, 6))


def _why_not(arms: Arms, test: OpinionTest, *, is_proven: bool) -> Entry:
    obstacles = [
        check.message
        for one in arms
        for check in one.arm.checks
        if check.id in ("question-testable", "attacks-finished")
        and any(check.bars(test.question, who) for who in test.observers)
    ]
    if not obstacles:
        return Entry(test.if_unmeasured)
    return Entry(obstacles[0], note="The guarantee bounds it all the same." if is_proven else "")


def _what_left(result: AuditResult, arms: Arms) -> list[Entry]:
    if result.source != "recording":
        reason = "Only the recording of a real run shows what left each site."
        return [_NOT_RUN, Entry(f"{reason} Record the run, and audit it with “fedaudit site”.")]
    too_much, _ = EXFILTRATION_CHECKS
    faults = merged_lines(
        arms,
        lambda one: [
            check.message
            for check in one.arm.checks
            if check.id in EXFILTRATION_CHECKS and check.outcome == "failed"
        ],
    )
    known = [one for one in arms if one.arm.sent_beside is not None]
    if not known:
        return [_NOT_RUN, Entry(" ".join(faults[:1]) or "No site's result says what else it sent.")]
    ran = Entry(f"The name and size of everything that {plural(len(known), 'site')} sent")
    sent = merged_lines(known, lambda one: [f"{x}." for x in one.arm.sent_beside or ()])
    if any(one.arm.failed(too_much) for one in arms):
        return [
            ran,
            Entry(alarm="More than a few numbers left a site", note=" ".join(first_few(faults, 2))),
        ]
    if faults or len(known) < len(arms):
        return [ran, Entry("Not known for every site", note=" ".join(faults[:1]))]
    if sent:
        return [ran, Entry("Only models and a few numbers left", note=" ".join(first_few(sent)))]
    return [ran, Entry("Only models left the sites")]
