"""The `[membership]` table."""

from typing import Annotated

from pydantic import Field

from fedaudit.support.settings import MAX_RECORDS, Settings

FEWEST_UNITS = 10


class MembershipSettings(Settings):
    """Was this record, or this group, trained on?"""

    reference_models: Annotated[int, Field(ge=0, le=1024)] = 16
    """Federations that the attacker trains on coins of its own. They come in pairs."""
    candidates: Annotated[int, Field(ge=FEWEST_UNITS, le=MAX_RECORDS)] | None = None
    """Records tossed in or out; the others are always trained on. By default, all."""
    extra_attacks: list[str] = []
    """Your own attacks, each as `file.py:name`."""
    skip: list[str] = []
    """Attacks to leave out, for speed. Their observers can then not pass."""
