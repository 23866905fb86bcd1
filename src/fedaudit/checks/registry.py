"""Every check, and running those that apply to an arm."""

from collections.abc import Iterator

from fedaudit.checks import (
    attacks,
    leaks,
    notes,
    proof,
    recording,
    records,
    references,
    side_channels,
    training,
)
from fedaudit.checks.check import Check
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Flag, Judgement

_TOPICS = (training, records, recording, proof, attacks, references, leaks, side_channels, notes)

CHECKS: dict[str, Check] = {check.id: check for topic in _TOPICS for check in topic.CHECKS}


def flags_before(arm: Arm) -> list[Flag]:
    """Run the checks that need no attack's result."""
    return [flag for c in _applying(arm) if c.before for flag in c.flags(c.before(arm))]


def flags_after(arm: Arm, judgement: Judgement) -> list[Flag]:
    """Run the checks that read what the games found."""
    return [flag for c in _applying(arm) if c.after for flag in c.flags(c.after(arm, judgement))]


def why_not_applicable(check: Check, arm: Arm) -> str | None:
    """Say why a check does not apply to an arm, or return None if it does."""
    if reason := check.not_for.get(arm.source.kind):
        return reason
    if check.about != "all" and not any(map(check.concerns, arm.questions)):
        return "No question that it concerns is asked."
    return None


def _applying(arm: Arm) -> Iterator[Check]:
    return (check for check in CHECKS.values() if not why_not_applicable(check, arm))
