"""What is proved, and what was not tested, so that nobody takes silence for an answer."""

from dataclasses import dataclass

from fedaudit.federation.guarantee import HONEST, Guarantee
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import AuditResult
from fedaudit.report.content.arms import (
    Arms,
    ArmSummary,
    merged_lines,
    observers_shown,
    questions_asked,
)
from fedaudit.report.content.proofs import in_own_words
from fedaudit.report.formatting import asking, capitalised, joined, observer_name, sentence


@dataclass(frozen=True)
class Proved:
    """What is proved of an arm: never an ε without its δ, its unit and whom it holds against."""

    refutations: tuple[str, ...]
    statements: tuple[str, ...]
    assumptions: tuple[str, ...]


def guarantees(arms: Arms, group_name: str | None) -> dict[Proved, list[ArmSummary]]:
    """Group the arms by what is proven of them."""

    def described(held: Guarantee) -> str:
        free = [f"the {who}" for who in HONEST if who not in held.observers]
        stated = held.caveat or f"{held}. {held.in_plain_words}"
        return f"{stated} It does not hold against {joined(free, 'or')}." if free else stated

    sharing: dict[Proved, list[ArmSummary]] = {}
    for one in arms:
        arm, others = one.arm, one.arm.other_guarantees
        why_none = sentence(f"None. {capitalised(arm.no_guarantee or '')}".rstrip())
        first = described(arm.guarantee) if arm.guarantee else why_none
        every = (held for held in (arm.guarantee, *others) if held)
        assumptions = dict.fromkeys(sentence(line) for held in every for line in held.assumptions)
        statements = (first, *(f"Also {other}." for other in others))
        worded = ([in_own_words(x, group_name) for x in own] for own in (statements, assumptions))
        proved = Proved(tuple(arm.refutations), *map(tuple, worded))
        sharing.setdefault(proved, []).append(one)
    return sharing


def untested(result: AuditResult, arms: Arms) -> list[str]:
    """List what this audit left out, and another could cover."""
    asked = questions_asked(arms)
    lines = [
        f"{question.title} was not asked: “{asking(question, result.group_name)}”"
        for question in QUESTIONS.values()
        if question not in asked
    ]
    if "malicious-server" not in observers_shown(arms):
        lines.append("A server that alters the model that it sends was not tried.")
    federation = result.provenance.spec.get("federation")
    if result.source != "simulation" or not (
        isinstance(federation, dict) and federation.get("colluders")
    ):
        lines.append("Collusion was not tried: sites that pool what they know, or tell the server.")
    chosen, shown = (result.policy or {}).get("observers"), observers_shown(arms)
    if isinstance(chosen, list) and (free := [w for w in shown if w in HONEST and w not in chosen]):
        names = joined(map(observer_name, free), "or")
        lines.append(f"The policy sets no limit on what {names} learns.")
    lines += map(sentence, merged_lines(arms, _left_out))
    if result.group_name is None and any("{unit}" in question.wording for question in asked):
        lines.append(
            "Records were judged one by one. Someone with several records may be more exposed."
        )
    if result.source == "simulation":
        lines.append("A real run: this is a simulation, with the data and settings given below.")
    return lines


def _left_out(one: ArmSummary) -> list[str]:
    return (
        one.arm.gaps
        + one.arm.unfit
        + [
            f"{finding.attack} was skipped: {finding.skipped}"
            for finding in one.arm.findings
            if finding.skipped and not any(finding.skipped in gap for gap in one.arm.gaps)
        ]
    )
