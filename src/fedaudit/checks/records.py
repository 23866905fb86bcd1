"""Whether the members and the non-members are what the audit takes them for."""

from collections.abc import Iterator

from fedaudit.checks.check import Check
from fedaudit.data.twins import twin_warning
from fedaudit.questions.arm import Arm
from fedaudit.support.seeding import stream


def _near_twins(arm: Arm) -> Iterator[str]:
    # In a simulation with groups, a coin decides each whole group, so no twin hides a member.
    if arm.real_run or arm.dataset.groups is None:
        yield from twin_warning(arm.dataset, stream(arm.spec.seed, "data", "twins"))


CHECKS = (
    Check(
        "no-near-twins",
        "weak-attacks",
        "Few held-out records have a near twin among the training records.",
        "proof",
        before=_near_twins,
        about="records",
        always_shown=True,
    ),
    Check(
        "random-split",
        "weak-attacks",
        "Without the audited model, members look like held-out records.",
        "ledger",
        about="records",
        not_for={"simulation": "Coins decide who is a member."},
        always_shown=True,
    ),
)
