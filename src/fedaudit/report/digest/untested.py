"""What the audit did not test, so that nobody takes its silence for an answer."""

from collections.abc import Sequence

from fedaudit.federation.guarantee import OBSERVERS
from fedaudit.questions.results import QUESTIONS, AuditResult
from fedaudit.report.digest.arm_tables import questions_asked
from fedaudit.report.digest.standing import Standing, said_of
from fedaudit.report.words import OBSERVER_NAMES, asking, joined, sentence

NEVER_TESTED = (
    "Reconstruction of records from gradients or from the model.",
    "A malicious server, or a malicious participant, that alters models to draw out more.",
    "Collusion between participants, or between a participant and the server.",
    "Inference of a record's hidden attributes, or of what a site's records have in common.",
    "The security of machines, networks and logs, and attacks that have yet to be invented.",
)


def untested(result: AuditResult, standings: Sequence[Standing]) -> list[str]:
    """What this audit left out, and another could cover."""
    asked = questions_asked(standings)
    lines = [
        f"{question.capitalize()} was not asked: “{asking(question, result.group_name)}”"
        for question in QUESTIONS
        if question not in asked
    ]
    chosen = (result.policy or {}).get("observers")
    if isinstance(chosen, list) and (free := [who for who in OBSERVERS if who not in chosen]):
        names = joined((OBSERVER_NAMES[observer] for observer in free), "or")
        lines.append(f"The policy sets no limit on what {names} learns.")
    lines += map(sentence, said_of(standings, _left_out))
    if "membership" in asked and result.group_name is None:
        lines.append(
            "Records were judged one by one. Someone with several records may be more exposed."
        )
    if result.source == "simulation":
        lines.append("A real run: this is a simulation, with the data and settings given below.")
    return lines


def _left_out(one: Standing) -> list[str]:
    skipped = [
        f"{finding.attack} was skipped: {finding.skipped}"
        for finding in one.arm.findings
        if finding.skipped and not any(finding.skipped in gap for gap in one.arm.gaps)
    ]
    return [*one.arm.gaps, *skipped]
