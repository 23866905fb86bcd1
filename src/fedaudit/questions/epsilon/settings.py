"""The `[epsilon_audit]` table."""

from typing import Annotated

from pydantic import Field

from fedaudit.support.settings import MAX_RECORDS, Settings


class EpsilonAuditSettings(Settings):
    """Put each claimed ε to the test with a planted worst case.

    Without this table, every claim is tested if any question is asked.
    """

    trials: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    """Runs on each side for the planted client: up to 1,000 by default. 0 skips it."""
    records: Annotated[int, Field(ge=0, le=MAX_RECORDS)] = 1000
    """The most planted records, in place of those of one client. 0 skips them."""
    gradients: Annotated[int, Field(ge=0, le=1_000_000)] = 3000
    """The planted gradients for a record's or a group's ε, fewer in a long run. 0 skips them."""
