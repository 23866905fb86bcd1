"""Whether the proof that a site offers holds."""

from fedaudit.checks.check import Check
from fedaudit.checks.recording import NOT_RECORDED, on_recording
from fedaudit.sources.recorded.run import RecordedRun

_NOT_OVER = (
    "The ε covers only the rounds so far, and nothing shows that the run is over. Audit again once "
    "it has ended. If it has, add its final model to the recording with `fedaudit finish`."
)


def _unproven(run: RecordedRun) -> list[str]:
    proof = run.proof
    if not (proof and proof.is_from_ledger):
        return []
    return proof.reasons or ([] if proof.is_over else [_NOT_OVER])


CHECKS = (
    Check(
        "ledger-borne-out",
        "not-what-ran",
        "If the site names a ledger, it paid for every update, and nothing unlisted left the site.",
        before=on_recording(_unproven),
        not_for=NOT_RECORDED,
    ),
)
