"""Whether the proof that a site offers holds."""

from fedaudit.checks.check import Check
from fedaudit.checks.recording import NOT_RECORDED, on_recording
from fedaudit.sources.recorded.run import RecordedRun


def _unproven(run: RecordedRun) -> list[str]:
    return run.proof.reasons if run.proof and run.proof.is_from_ledger else []


CHECKS = (
    Check(
        "ledger-borne-out",
        "not-what-ran",
        "If the site names a ledger, it paid for every update, and nothing unlisted left the site.",
        before=on_recording(_unproven),
        not_for=NOT_RECORDED,
    ),
)
