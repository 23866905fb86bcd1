"""The `[epsilon_audit]` table."""

from typing import Annotated

from pydantic import Field

from fedaudit.support.settings import MAX_RECORDS, Settings


class EpsilonAuditSettings(Settings):
    """Put each claimed ε to the test with a planted worst case.

    Without this table, a client's ε is tested if participation is asked, and a record's ε if
    membership is.
    """

    trials: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    """Runs on each side for the planted client: 1,000, or fewer beyond 10 rounds. 0 skips it."""
    records: Annotated[int, Field(ge=0, le=MAX_RECORDS)] = 1000
    """The most planted records, in place of those of one client. 0 skips them."""
