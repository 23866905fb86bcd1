"""Bringing a result that an earlier release stored up to today's fields."""

from fedaudit.audit.evidence import with_answers
from fedaudit.federation.guarantee import OBSERVERS
from fedaudit.questions.results import ArmResult, AuditResult, CheckKind, CheckResult

_UNSEEN_LEAKS = {
    "A planted secret can be extracted": ("secrets-kept", "membership"),
    "The forgotten records can be recognised": ("records-forgotten", "unlearning"),
}
_NO_RESULT = "The site sent no result."


def upgraded(result: AuditResult) -> AuditResult:
    """Return the result with checks and answers. Before 0.3, arms had only sentences for them."""
    arms = [arm if arm.checks else _with_checks(arm) for arm in result.arms]
    return with_answers(result.model_copy(update={"arms": arms}))


def _with_checks(arm: ArmResult) -> ArmResult:
    questions = [cell.question for cell in arm.cells] + [one.question for one in arm.findings]
    skips = [finding.skipped for finding in arm.findings if finding.skipped]
    checks = [
        _failed("site-result" if gap == _NO_RESULT else "unnamed", "weak-attacks", gap, questions)
        for gap in arm.gaps
        if not any(skip in gap for skip in skips)
    ]
    checks += [
        _failed(check, "unseen-leak", warning, [question])
        for warning in arm.warnings
        for start, (check, question) in _UNSEEN_LEAKS.items()
        if warning.startswith(start)
    ]
    return arm.model_copy(update={"checks": checks})


def _failed(check: str, kind: CheckKind, message: str, questions: list[str]) -> CheckResult:
    return CheckResult(
        id=check,
        kind=kind,
        outcome="failed",
        message=message,
        questions=list(dict.fromkeys(questions)),
        observers=list(OBSERVERS),
    )
